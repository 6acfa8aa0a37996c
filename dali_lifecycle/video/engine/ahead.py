"""Fetching clips from servers long before their batches are begun, to hide the latency.

A batch that is begun takes memory on the GPU. A clip that is only fetched takes its packets.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ..planning.requests import DecodeRequest
from ..reading.packets import Block, PacketReader
from ..sampling.plans import BatchPlan, ClipPlan
from ..storage import Range, is_url, read_together
from .context import Context

FETCHERS = 64
CLIPS_AHEAD = 256
MOST_BYTES = 256 * 2**20
_FETCHES_TOGETHER = 8
_PLANS_A_STEP = 4
"""So many batches are planned for each that is begun, until they are far enough ahead."""

Planned = tuple[BatchPlan, int]


@dataclass(eq=False)
class Fetch:
    """The packets that one batch needs of one video."""

    clips: list[ClipPlan]
    after: int | None
    """In order, the last frame that the batch before it needs of the same video."""
    blocks: list[Block] = field(default_factory=list)
    nbytes: int = 0
    future: Future[None] = field(init=False)

    @property
    def is_on_the_way(self) -> bool:
        return self.nbytes > 0 and not self.future.done()


class ReadAhead:
    """It decides speed alone. What it fails to fetch is read, and reported, in its own turn."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.threads = context.threads("fetch", FETCHERS)
        self._fetches: dict[int, Fetch] = {}
        """By the identity of their first clips."""
        self._last_frames: dict[str, int] = {}
        self._lock = threading.Lock()
        self._bytes = 0

    def over(self, plans: Iterator[Planned]) -> Iterator[Planned]:
        """The same plans. It lets the first batches pass, so a peek fetches nothing in vain."""
        remote = False
        for number, plan in enumerate(plans, 1):
            remote = remote or any(is_url(clip.video.path) for clip in _clips(plan))
            yield plan
            if remote and number > self._context.config.ahead:
                yield from self._running_ahead(plans)

    def fetches_of(self, request: DecodeRequest) -> list[Fetch]:
        found = (self._fetches.get(id(each.clip)) for each in request.destinations)
        return [fetch for fetch in found if fetch is not None]

    def take(self, request: DecodeRequest) -> list[Block]:
        """Wait for its fetches."""
        blocks = []
        for each in request.destinations:
            if fetch := self._fetches.pop(id(each.clip), None):
                fetch.future.result()
                with self._lock:
                    self._bytes -= fetch.nbytes
                blocks += fetch.blocks
        return blocks

    def clear(self) -> None:
        self._fetches.clear()

    def _running_ahead(self, plans: Iterator[Planned]) -> Iterator[Planned]:
        waiting: deque[Planned] = deque()
        clips, error = 0, None
        while True:
            room = clips < CLIPS_AHEAD and self._bytes < MOST_BYTES // 2
            count = 0 if error else _PLANS_A_STEP if room else int(not waiting)
            try:
                for plan in itertools.islice(plans, count):
                    waiting.append(plan)
                    clips += self._start(plan)
                    if clips >= CLIPS_AHEAD:
                        break
            except Exception as caught:
                error = caught  # The batches before it are good.
            if not waiting:
                if error:
                    raise error
                return
            clips -= sum(1 for _ in _clips(waiting[0]))
            yield waiting.popleft()

    def _start(self, plan: Planned) -> int:
        """Returns the number of its clips."""
        by_path: dict[str, list[ClipPlan]] = {}
        for clip in _clips(plan):
            by_path.setdefault(clip.video.path, []).append(clip)
        remote = [clips for path, clips in by_path.items() if is_url(path)]
        self._context.files.expect(clips[0].video for clips in remote)
        wanted = [Fetch(clips, self._last_frames.get(clips[0].video.path)) for clips in remote]
        if self._context.config.in_order:
            self._last_frames = {path: max(clips[-1].frames) for path, clips in by_path.items()}
        for first in range(0, len(wanted), _FETCHES_TOGETHER):
            some = wanted[first : first + _FETCHES_TOGETHER]
            fetches = [fetch for fetch in some if id(fetch.clips[0]) not in self._fetches]
            with suppress(RuntimeError):  # The system refuses a thread.
                future = self.threads.submit(self._fetch, fetches)
                for fetch in fetches:
                    fetch.future, self._fetches[id(fetch.clips[0])] = future, fetch
        return sum(map(len, by_path.values()))

    def _fetch(self, fetches: list[Fetch]) -> None:
        wanted: dict[Fetch, list[Range]] = {}
        for fetch in fetches:
            with suppress(Exception):
                reserve = partial(self._reserve, fetch)
                wanted[fetch] = self._context.files.use(fetch.clips[0].video, reserve)
        with suppress(Exception):
            found = iter(read_together([*itertools.chain(*wanted.values())]))
            for fetch, ranges in wanted.items():
                blocks = [Block(each.start, next(found)) for each in ranges]
                if all(block.data for block in blocks):
                    fetch.blocks = blocks

    def _reserve(self, fetch: Fetch, reader: PacketReader) -> list[Range]:
        """The ranges of a fetch, if there is room for them."""
        frames = sorted(set().union(*(clip.frames for clip in fetch.clips)))
        spans = reader.spans(frames, fetch.after)
        nbytes = sum(end - start for start, end in spans)
        with self._lock:
            if self._bytes + nbytes > MOST_BYTES:
                return []
            self._bytes += nbytes
            fetch.nbytes += nbytes
        return [Range(reader.file, *span) for span in spans]


def _clips(plan: Planned) -> Iterator[ClipPlan]:
    return (clip for stack in plan[0].stacks for clip in stack.clips)
