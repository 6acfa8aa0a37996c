"""Wrappers that end an `external_source` exactly where its epoch ends.

DALI drops a per-sample source's short last batch, and prefetches past the end of any source.
These fill the last batch with its last sample, for the stream to trim, and then stop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nvidia.dali.types import SampleInfo

from .._core.epochs import EpochSize
from .._dali.private.graph import ExternalSource


def end_with_epoch(external: ExternalSource, size: EpochSize) -> None:
    if external.takes_argument:
        external.wrap(lambda callback: _Indexed(callback, size))
    elif not external.parallel:
        external.wrap(lambda callback: _Counted(callback, size, external.per_sample))


@dataclass
class _Indexed:
    """For a callback that is told which sample or batch to make. Workers unpickle it."""

    callback: Callable[[Any], Any]
    size: EpochSize

    def __call__(self, info: Any) -> Any:
        if getattr(info, "iteration", info) >= self.size.batches:
            raise StopIteration
        last = self.size.samples - 1
        if isinstance(info, SampleInfo) and (excess := info.idx_in_epoch - last) > 0:
            info = SampleInfo(last, info.idx_in_batch - excess, info.iteration, info.epoch_idx)
        return self.callback(info)


class _Counted:
    """For a source that just gives its next item."""

    def __init__(self, callback: Callable[[], Any], size: EpochSize, per_sample: bool) -> None:
        self._callback = callback
        self._real = size.samples if per_sample else size.batches
        self._padded = size.batches * (size.batch_size if per_sample else 1)
        self._calls = 0
        self._last: Any = None

    def __call__(self) -> Any:
        self._calls += 1
        if self._calls > self._padded:
            self._last = None
            raise StopIteration
        if self._calls > self._real:
            return self._last
        item = self._callback()
        if self._calls == self._real < self._padded:
            self._last = item
        return item
