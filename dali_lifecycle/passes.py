"""The small objects through which loops and trainers drive a loader."""

from typing import Any, Protocol


class _Driven(Protocol):
    def set_epoch(self, epoch: int) -> None: ...

    def _next(self, number: int) -> Any: ...


class Pass:
    """An iterator over one epoch. Unlike a generator, it can go on after an exception."""

    def __init__(self, loader: _Driven, number: int) -> None:
        self._loader = loader
        self._number = number
        self._exhausted = False

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self._exhausted:
            raise StopIteration
        try:
            return self._loader._next(self._number)
        except StopIteration:
            self._exhausted = True
            raise


class Sampler:
    """Stands where a `DataLoader` has its sampler, for code that calls `set_epoch` there."""

    def __init__(self, loader: _Driven) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
