"""Fetching clips from servers long before their batches are begun, to hide the latency.

A batch that is begun takes memory on the GPU. A clip that is only fetched takes its packets.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ..index.video import Video
from ..planning.requests import DecodeRequest
from ..sampling.plans import BatchPlan, ClipPlan
from ..storage import is_url
from .files import VideoFiles
from .packets import Block, PacketReader

CLIPS_AHEAD = 256
MOST_BYTES = 256 * 2**20
_PLANS_A_STEP = 4
"""So many batches are planned for each that is begun, until they are far enough ahead."""

Planned = tuple[BatchPlan, int]


class Fetch:
    """The packets that one batch needs of one video."""

    def __init__(self, clips: list[ClipPlan]) -> None:
        self.clips = clips
        self.blocks: list[Block] = []
        self.nbytes = 0
        self.done = threading.Event()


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
        for clips in remote:
            fetch = Fetch(clips)
            if self._fetches.setdefault(id(clips[0]), fetch) is fetch:
                try:
                    self._submit(partial(self._fetch, clips[0].video, fetch))
                except RuntimeError:  # The system refuses a thread.
                    fetch.done.set()
        return sum(map(len, by_path.values()))

    def _fetch(self, video: Video, fetch: Fetch) -> None:
        def read(reader: PacketReader) -> None:
            spans = reader.spans(sorted(set().union(*(clip.frames for clip in fetch.clips))))
            nbytes = sum(end - start for start, end in spans)
            with self._lock:
                if self._bytes + nbytes > MOST_BYTES:
                    return
                self._bytes += nbytes
                fetch.nbytes += nbytes
            reader.fetch(spans)
            fetch.blocks = reader.blocks

        with suppress(Exception):
            self._files.use(video, read)
        fetch.done.set()


def _clips(plan: Planned) -> Iterator[ClipPlan]:
    return (clip for stack in plan[0].stacks for clip in stack.clips)
