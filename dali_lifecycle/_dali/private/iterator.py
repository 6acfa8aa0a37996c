"""The private side of DALI's iterators: what they ask of a pipeline, and their counters."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nvidia.dali import Pipeline, types

from ..._core.patching import require
from ..serialized import with_iterator_data
from .graph import avoid_fork_after_cuda

_ITERATOR_ATTRIBUTES = (
    "_advance_and_check_drop_last", "_auto_reset", "_counter", "_ever_consumed", "_first_batch",
    "_reader_name", "_report_no_data_in_pipeline", "_size",
)  # fmt: skip
_STATE = (
    "_counter", "_counter_per_gpu", "_shard_sizes_per_gpu", "_shards_id", "_size",
    "_ever_consumed", "_first_batch", "_auto_reset",
)  # fmt: skip


class PipelineProxy:
    """Base of what DALI's iterator is given in place of a pipeline.

    What it does not define, such as `reader_meta`, is answered by the user's own pipeline.
    """

    exec_dynamic = False
    """The iterator then copies each batch into torch's memory, where it pins nothing of DALI's."""
    _first_iter = False

    def __init__(self, original: Pipeline) -> None:
        self.original = original
        self.wants_checkpoints = bool(original._enable_checkpointing)

    def current_checkpoint(self) -> bytes:
        raise NotImplementedError

    def schedule_run(self) -> None:
        """Nothing is left to do, since a proxy keeps the queue full by itself."""

    def empty(self) -> bool:
        return False

    def _get_checkpoint(self, iterator_data: str = "") -> bytes:
        return with_iterator_data(self.current_checkpoint(), iterator_data)

    def _check_api_type_scope(self, kind: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


def build_for_iterator(pipeline: Pipeline) -> None:
    """Build as DALI's iterator does, which refuses a pipeline that `run()` has driven."""
    avoid_fork_after_cuda(pipeline)
    with pipeline._check_api_type_scope(types.PipelineAPIType.ITERATOR):
        pipeline.build()
    pipeline.enable_api_check(False)


def has_started(pipeline: Pipeline) -> bool:
    return not pipeline._first_iter or not pipeline.empty()


def has_run_dry(pipeline: Pipeline) -> bool:
    """Whether a Python source has ended its epoch. Only then does `reset()` do anything."""
    return bool(pipeline._last_iter)


def checkpoint_of(pipeline: Pipeline) -> bytes:
    return bytes(pipeline._get_checkpoint())


class Counters:
    """Reads and restores where one of DALI's torch iterators stands."""

    def __init__(self, reference: Callable[[], Any]) -> None:
        self._iterator = reference

    def check_compatible(self) -> None:
        require(iterator := self._iterator(), *_ITERATOR_ATTRIBUTES)
        if iterator._reader_name:  # Without a reader, DALI keeps no count of shards.
            require(iterator, *_STATE)

    def save(self) -> dict[str, Any]:
        """The state. DALI replaces its arrays and never changes them, so they need no copy."""
        state = vars(self._iterator())
        return {name: state[name] for name in _STATE if name in state}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self._iterator()).update(state)

    def suspend_auto_reset(self) -> None:
        """Until the next `restore`, leave an epoch's end as it is."""
        self._iterator()._auto_reset = "no"

    @property
    def prepared_batch(self) -> Any:
        return self._iterator()._first_batch

    @property
    def size(self) -> int:
        """Samples in this epoch, or -1 where the pipeline ends the epoch."""
        return int(self._iterator()._size)

    @property
    def epoch_is_over(self) -> bool:
        """Whether the counters tell that no batch follows."""
        iterator = self._iterator()
        if iterator._first_batch is not None or iterator._size < 0:
            return False
        dropped = iterator._advance_and_check_drop_last(dry_run=True, end_iteration=False)
        return bool(dropped or iterator._counter >= iterator._size)

    def set_prepared_batch(self, batch: Any) -> None:
        """Keep a batch for the first `next`, as DALI's constructor would. None is no data."""
        iterator = self._iterator()
        if batch is None:
            iterator._report_no_data_in_pipeline()
        else:
            iterator._first_batch, iterator._ever_consumed = batch, False
