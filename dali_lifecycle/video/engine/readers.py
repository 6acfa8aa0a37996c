"""The threads that read clips: as few as keep up, since more would only queue for the GIL."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from .workers import Workers

MOST_READERS = 32
_GIL_SHARE = 1 / 3
"""Readers that wait for a slow disk are added until they would together hold the GIL so much."""
_HEAVY_SECONDS = 0.002
"""A clip that takes more CPU time is being demuxed or scanned, largely without the GIL."""
_MOST_HEAVY_READERS = 8
_LEAST_CPU_SECONDS = 0.0001
_MEMORY = 0.9

T = TypeVar("T")


def readers_for(seconds: float, cpu_seconds: float) -> int:
    """From what a clip has lately taken.

    Where readers only wait for one another, `seconds` is their number times `cpu_seconds`, and so
    the result falls back to one.
    """
    waiting = _GIL_SHARE * seconds / max(cpu_seconds, _LEAST_CPU_SECONDS)
    working = min(cpu_seconds / _HEAVY_SECONDS, _MOST_HEAVY_READERS)
    return int(min(max(1, waiting, working), MOST_READERS))


class Readers:
    """Shares the clips that are submitted out among its threads."""

    def __init__(self) -> None:
        self._lanes = [Workers("read", 1) for _ in range(MOST_READERS)]
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._seconds = self._cpu_seconds = 0.0
        self.busy_seconds = 0.0
        """Of a thread that was in use, on average."""

    def submit(self, read: Callable[[list[T]], None], clips: Sequence[T]) -> None:
        count = readers_for(self._seconds, self._cpu_seconds)
        for first in range(min(count, len(clips))):
            lane = self._lanes[next(self._turns) % count]
            lane.submit(partial(self._timed, read, list(clips[first::count]), count))

    def stop(self) -> None:
        for lane in self._lanes:
            lane.stop()

    def join(self, deadline: float) -> None:
        for lane in self._lanes:
            lane.join(deadline)

    def _timed(self, read: Callable[[list[T]], None], clips: list[T], count: int) -> None:
        started, used = time.perf_counter(), time.thread_time()
        read(clips)
        seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - used
        weight = 1 - _MEMORY ** len(clips)
        with self._lock:
            self.busy_seconds += seconds / count
            self._seconds += weight * (seconds / len(clips) - self._seconds)
            self._cpu_seconds += weight * (cpu_seconds / len(clips) - self._cpu_seconds)
