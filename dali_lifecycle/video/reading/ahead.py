"""Fetching clips from servers long before their batches are begun, to hide the latency.

A batch that is begun takes memory on the GPU. A clip that is only fetched takes its packets.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ..planning.requests import DecodeRequest
from ..sampling.plans import BatchPlan, ClipPlan
from ..storage import Range, interruptible, is_url, read_together
from .files import VideoFiles
from .packets import Block, PacketReader

CLIPS_AHEAD = 256
MOST_BYTES = 256 * 2**20
_FETCHES_TOGETHER = 8
_PLANS_A_STEP = 4
"""So many batches are planned for each that is begun, until they are far enough ahead."""

Planned = tuple[BatchPlan, int]


class Fetch:
    """The packets that one batch needs of one video."""

    def __init__(self, clips: list[ClipPlan], done: threading.Event) -> None:
        self.clips = clips
        self.blocks: list[Block] = []
        self.nbytes = 0
        self.done = done

    @property
    def is_on_the_way(self) -> bool:
        return self.nbytes > 0 and not self.done.is_set()


class ReadAhead:
    """It decides speed alone. What it fails to fetch is read, and reported, in its own turn."""

    def __init__(self, files: VideoFiles, submit: Callable[[Callable[[], None]], None]) -> None:
        self._files = files
        self._submit = submit
        self._stopped = False
        self._fetches: dict[int, Fetch] = {}
        """By the identity of their first clips."""
        self._lock = threading.Lock()
        self._bytes = 0

    def over(self, plans: Iterator[Planned], wait: int) -> Iterator[Planned]:
        """The same plans. It starts after the first `wait`, so a peek fetches nothing in vain."""
        remote = False
        for number, plan in enumerate(plans, 1):
            remote = remote or any(is_url(clip.video.path) for clip in _clips(plan))
            yield plan
            if remote and number >= wait:
                yield from self._running_ahead(plans)

    def take(self, request: DecodeRequest) -> list[Fetch]:
        if not self._fetches:
            return []
        found = (self._fetches.pop(id(each.clip), None) for each in request.destinations)
        return [fetch for fetch in found if fetch is not None]

    def blocks_of(self, fetches: list[Fetch]) -> list[Block]:
        """Wait for what `take` gave."""
        blocks = []
        for fetch in fetches:
            while not (fetch.done.wait(0.05) or self._stopped):
                pass
            with self._lock:
                self._bytes -= fetch.nbytes
            blocks += fetch.blocks
        return blocks

    def stop(self) -> None:
        self._stopped = True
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
        self._files.expect(clips[0].video for clips in remote)
        for first in range(0, len(remote), _FETCHES_TOGETHER):
            done = threading.Event()
            new = (Fetch(clips, done) for clips in remote[first : first + _FETCHES_TOGETHER])
            fetches = [f for f in new if self._fetches.setdefault(id(f.clips[0]), f) is f]
            try:
                self._submit(partial(self._fetch, fetches, done))
            except RuntimeError:  # The system refuses a thread.
                done.set()
        return sum(map(len, by_path.values()))

    def _fetch(self, fetches: list[Fetch], done: threading.Event) -> None:
        wanted: dict[Fetch, list[Range]] = {}
        for fetch in fetches:
            with suppress(Exception):
                wanted[fetch] = self._files.use(fetch.clips[0].video, partial(self._reserve, fetch))
        with suppress(Exception), interruptible(self._files.check_stop):
            found = iter(read_together([*itertools.chain(*wanted.values())]))
            for fetch, ranges in wanted.items():
                blocks = [Block(each.start, next(found)) for each in ranges]
                if all(block.data for block in blocks):
                    fetch.blocks = blocks
        done.set()

    def _reserve(self, fetch: Fetch, reader: PacketReader) -> list[Range]:
        """The ranges of a fetch, if there is room for them."""
        spans = reader.spans(sorted(set().union(*(clip.frames for clip in fetch.clips))))
        nbytes = sum(end - start for start, end in spans)
        with self._lock:
            if self._bytes + nbytes > MOST_BYTES:
                return []
            self._bytes += nbytes
            fetch.nbytes += nbytes
        return [Range(reader.file, *span) for span in spans]


def _clips(plan: Planned) -> Iterator[ClipPlan]:
    return (clip for stack in plan[0].stacks for clip in stack.clips)
