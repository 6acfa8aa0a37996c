"""Plans that take a user's Python. The stream's thread only picks them up, and never waits."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..sampling.custom import Planner
from ..sampling.plans import Draw
from ..scanning.info import VideoInfo, count_kinds
from ..workers import ThreadPool, check_cancelled
from .ahead import Planned, ReadAhead

BATCHES_A_WORKER = 2
CLIPS_COMPARED = 128
"""The kinds of so many clips at a time are compared with those that the decoders were made for."""


class Supply:
    """Without workers, plans are made inside the consumer's calls, so no model draws meanwhile.

    Attributes:
        made: How many can be taken, counted from the first. It is infinite once all are there.
    """

    def __init__(
        self,
        planner: Planner,
        batches: Iterable[tuple[int, Sequence[Draw], int]],
        ahead: ReadAhead,
        thread: ThreadPool,
        wake: Callable[[], None],
    ) -> None:
        """`batches` gives each one's epoch and draws, and the seed for its `augment`."""
        self.planner = planner
        self.made: float = 0
        self.busy_seconds = 0.0
        self._thread, self._wake = thread, wake
        self._coming = _with_error(ahead.over(_planned(planner, batches)))
        self._plans: deque[Planned | Exception] = deque()
        self._seen: deque[VideoInfo] = deque()

    def fill(self, asked: int, ahead: int, is_waiting: Callable[[], bool]) -> None:
        """The consumer has asked for so many batches, and so many more may be begun."""
        if self.planner.count:
            # One more, so that a plan is at hand as soon as there is room to begin it.
            self._thread.post(self._make, asked + ahead + 1)
            return
        # The lead is built up step by step, or while there is nothing else to do.
        self._make(min(asked + ahead, 2 * asked or 1))
        while self.made < asked + ahead and is_waiting():
            self._make(self.made + 1)

    def plans(self) -> Iterator[Planned]:
        """No more may be taken than are `made`."""
        while self._plans:
            if isinstance(planned := self._plans.popleft(), Exception):
                raise planned
            yield planned

    def recent_kinds(self) -> Counter[VideoInfo]:
        """Those of the clips since the last answer, or none while these are few."""
        if len(self._seen) < CLIPS_COMPARED:
            return Counter()
        return count_kinds(self._seen.popleft() for _ in range(len(self._seen)))

    def close(self) -> None:
        """Once its thread has ended."""
        self.planner.close()
        self._coming = iter(())
        self._plans.clear()

    def _make(self, count: float) -> None:
        while self.made < count:
            check_cancelled()
            started = time.perf_counter()
            if (planned := next(self._coming, None)) is not None:
                self._plans.append(planned)
            if isinstance(planned, tuple):
                self._seen += [c.video.info for stack in planned[0].stacks for c in stack.clips]
            self.busy_seconds += time.perf_counter() - started
            self.made += 1 if isinstance(planned, tuple) else math.inf
            self._wake()


def _planned(
    planner: Planner, batches: Iterable[tuple[int, Sequence[Draw], int]]
) -> Iterator[Planned]:
    seeds: deque[int] = deque()
    for epoch, draws, seed in batches:
        planner.submit(epoch, draws)
        seeds.append(seed)
        if len(seeds) >= BATCHES_A_WORKER * planner.count:
            yield planner.result(), seeds.popleft()
    while seeds:
        yield planner.result(), seeds.popleft()


def _with_error(plans: Iterator[Planned]) -> Iterator[Planned | Exception]:
    """Caught in a generator, an error does not refer to its callers' frames and their batches."""
    try:
        yield from plans
    except Exception as error:
        yield error
