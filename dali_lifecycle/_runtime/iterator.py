"""What `iter(loader)` and `loader.sampler` return."""

from collections.abc import Callable
from typing import Any


class EpochIterator:
    """An iterator over one epoch. Unlike a generator, it can go on after an exception."""

    def __init__(self, next_batch: Callable[[], Any]) -> None:
        self._next_batch = next_batch
        self._exhausted = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        try:
            return self._next_batch()
        except StopIteration:
            self._exhausted = True
            raise


class Sampler:
    """Stands where a `DataLoader` has its sampler, for code that calls `set_epoch` there."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch)
