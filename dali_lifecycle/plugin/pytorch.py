"""DALI's torch iterators, which here give their memory back while another one runs.

A script runs under `dali-lifecycle run`, or changes only its import:

    from dali_lifecycle.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

Batches, `len`, `size`, `reset()` and `checkpoints()` are DALI's own. When one iterator is asked
for a batch, the others on its GPU are torn down, and later go on where they were.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from nvidia.dali import Pipeline
from nvidia.dali.plugin import pytorch as _plugin
from nvidia.dali.plugin.pytorch import LastBatchPolicy, feed_ndarray
from nvidia.dali.plugin.pytorch import TorchPythonFunction as TorchPythonFunction
from nvidia.dali.plugin.pytorch import to_torch_type as to_torch_type

from .._dali.private.video_operators import watch_operators
from ..manager import PipelineManager
from ._turns import Turns

__all__ = [
    "DALIClassificationIterator",
    "DALIGenericIterator",
    "DALIRaggedIterator",
    "LastBatchPolicy",
    "feed_ndarray",
]

# After `install()`, that module's attributes are the classes below. Its globals are still DALI's.
dali: Any = SimpleNamespace(**vars(_plugin))
watch_operators()

Pipelines: TypeAlias = (
    Pipeline | Callable[..., Pipeline] | Sequence[Pipeline | Callable[..., Pipeline]]
)
Self = TypeVar("Self", bound="_TakingTurns")


class _TakingTurns:
    """What the iterators add to DALI's. Its state is one attribute, out of a subclass's way."""

    _lifecycle: Turns

    @cached_property
    def name(self) -> str:
        """Its name in `manager.live`, in reports and in messages."""
        return self._lifecycle.name

    @cached_property
    def manager(self) -> PipelineManager:
        """The manager that it shares: of the first device, if its pipelines are on several."""
        return self._lifecycle.handles[0].manager

    def __next__(self) -> list[dict[str, Any]]:
        """The next batch, as one dict for each pipeline."""
        batch: list[dict[str, Any]] = self._lifecycle.next()
        return batch

    def reset(self) -> None:
        """Start the next epoch. As in DALI, a call in mid-epoch is ignored."""
        self._lifecycle.reset()

    def checkpoints(self) -> list[bytes]:
        """Save where the pipelines and the iterator stand, live or not.

        In a signal handler that interrupted `next()`, it is where they stood before that call.

        Returns:
            For each pipeline, what its `checkpoint=` takes. DALI's own iterator reads them too.

        Raises:
            ValueError: The pipelines were made without `enable_checkpointing=True`.
            UsageError: A signal handler called it while a pipeline is replayed to its place.
        """
        return list(self._lifecycle.checkpoints())

    def peek_sample(self) -> list[dict[str, Any]]:
        """Look at the next batch without consuming it. What was live before is live after.

        Returns:
            A copy of its first sample, as one dict for each pipeline.

        Raises:
            UsageError: There is no next batch.
        """
        return list(self._lifecycle.peek_sample())

    def teardown(self) -> None:
        """Give everything back. The next batch rebuilds the pipelines where they were."""
        for handle in self._lifecycle.handles:
            handle.teardown()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()


class DALIGenericIterator(_TakingTurns, dali.DALIGenericIterator):  # type: ignore[misc]
    """DALI's iterator over named outputs, which holds GPU memory only during its turn.

    Args:
        pipelines: A pipeline, built or not, a factory that returns a new one, or a list of
            those. A pipeline with Python callbacks needs a factory to leave the GPU.
        output_map: A name for each of a pipeline's outputs.
        size: Samples in an epoch, where there is no `reader_name`. -1 reads until the pipeline
            stops.
        reader_name: The reader that defines an epoch.
        auto_reset: Start the next epoch at an epoch's end, without a call of `reset()`.
        fill_last_batch: Deprecated by DALI in favour of `last_batch_policy`.
        dynamic_shape: Ignored, as by DALI.
        last_batch_padded: Whether the reader pads its last batch, where there is no `reader_name`.
        last_batch_policy: Whether a short last batch is filled, dropped or delivered.
        prepare_first_batch: As in DALI, but the batch is prepared at the first use.
        manager: The `PipelineManager` whose turns, budget, reports and callbacks it shares. By
            default, the iterators on one device share one.

    Raises:
        ConfigurationError: `pipelines` or `manager` is not of the right kind.
        DeviceError: A pipeline is on another device than `manager`, or the GPU is missing.
        PipelineError: A pipeline could not be built.
    """

    def __init__(
        self,
        pipelines: Pipelines,
        output_map: list[str],
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: str | bool | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        *,
        manager: PipelineManager | None = None,
    ) -> None:
        base = dali.DALIGenericIterator
        self._lifecycle = Turns(self, base, pipelines, manager, prepare_first_batch)
        ending = auto_reset, fill_last_batch, dynamic_shape, last_batch_padded, last_batch_policy
        self._lifecycle.start(output_map, size, reader_name, *ending)


class DALIClassificationIterator(DALIGenericIterator, dali.DALIClassificationIterator):  # type: ignore[misc]
    """A `DALIGenericIterator` whose two outputs are named "data" and "label".

    Args:
        pipelines: A pipeline, built or not, a factory that returns a new one, or a list of
            those. A pipeline with Python callbacks needs a factory to leave the GPU.
        size: Samples in an epoch, where there is no `reader_name`. -1 reads until the pipeline
            stops.
        reader_name: The reader that defines an epoch.
        auto_reset: Start the next epoch at an epoch's end, without a call of `reset()`.
        fill_last_batch: Deprecated by DALI in favour of `last_batch_policy`.
        dynamic_shape: Ignored, as by DALI.
        last_batch_padded: Whether the reader pads its last batch, where there is no `reader_name`.
        last_batch_policy: Whether a short last batch is filled, dropped or delivered.
        prepare_first_batch: As in DALI, but the batch is prepared at the first use.
        manager: The `PipelineManager` whose turns, budget, reports and callbacks it shares. By
            default, the iterators on one device share one.

    Raises:
        ConfigurationError: `pipelines` or `manager` is not of the right kind.
        DeviceError: A pipeline is on another device than `manager`, or the GPU is missing.
        PipelineError: A pipeline could not be built.
    """

    def __init__(
        self,
        pipelines: Pipelines,
        size: int = -1,
        reader_name: str | None = None,
        auto_reset: str | bool | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        *,
        manager: PipelineManager | None = None,
    ) -> None:
        ending = auto_reset, fill_last_batch, dynamic_shape, last_batch_padded, last_batch_policy
        arguments = ["data", "label"], size, reader_name, *ending, prepare_first_batch
        super().__init__(pipelines, *arguments, manager=manager)


class DALIRaggedIterator(_TakingTurns, dali.DALIRaggedIterator):  # type: ignore[misc]
    """DALI's iterator for samples that differ in shape, which holds memory only during its turn.

    Args:
        pipelines: A pipeline, built or not, a factory that returns a new one, or a list of
            those. A pipeline with Python callbacks needs a factory to leave the GPU.
        output_map: A name for each of a pipeline's outputs.
        size: Samples in an epoch, where there is no `reader_name`. -1 reads until the pipeline
            stops.
        reader_name: The reader that defines an epoch.
        output_types: For each output, `DENSE_TAG`, `SPARSE_LIST_TAG` or `SPARSE_COO_TAG`.
        auto_reset: Start the next epoch at an epoch's end, without a call of `reset()`.
        fill_last_batch: Deprecated by DALI in favour of `last_batch_policy`.
        dynamic_shape: Ignored, as by DALI.
        last_batch_padded: Whether the reader pads its last batch, where there is no `reader_name`.
        last_batch_policy: Whether a short last batch is filled, dropped or delivered.
        prepare_first_batch: As in DALI, but the batch is prepared at the first use.
        manager: The `PipelineManager` whose turns, budget, reports and callbacks it shares. By
            default, the iterators on one device share one.

    Raises:
        ConfigurationError: `pipelines` or `manager` is not of the right kind.
        DeviceError: A pipeline is on another device than `manager`, or the GPU is missing.
        PipelineError: A pipeline could not be built.
    """

    def __init__(
        self,
        pipelines: Pipelines,
        output_map: list[str],
        size: int = -1,
        reader_name: str | None = None,
        output_types: list[str] | None = None,
        auto_reset: str | bool | None = False,
        fill_last_batch: bool | None = None,
        dynamic_shape: bool | None = False,
        last_batch_padded: bool = False,
        last_batch_policy: LastBatchPolicy = LastBatchPolicy.FILL,
        prepare_first_batch: bool = True,
        *,
        manager: PipelineManager | None = None,
    ) -> None:
        base = dali.DALIRaggedIterator
        self._lifecycle = Turns(self, base, pipelines, manager, prepare_first_batch)
        self._lifecycle.driver.copies_unordered = True
        ending = auto_reset, fill_last_batch, dynamic_shape, last_batch_padded, last_batch_policy
        self._lifecycle.start(output_map, size, reader_name, output_types, *ending)
