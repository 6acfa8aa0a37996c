"""A pipeline between the definition of its operators and its build."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nvidia.dali import Pipeline, backend, pickling

from ..._core.patching import require
from .blueprint import RestoredPipeline, graph_uses_gpu, operator_names
from .checks import check_operators
from .feeding import wirings_of
from .seeds import is_seed

_FILE_LISTS = ("files", "filenames", "paths", "path")


@dataclass(frozen=True)
class ExternalSource:
    """An `external_source` that has a `source`."""

    source: Any
    is_function: bool
    takes_argument: bool
    per_sample: bool
    parallel: bool
    group: Any

    def wrap(self, wrapper: Callable[[Any], Any]) -> None:
        self.group.callback = wrapper(self.group.callback)
        if self.parallel:
            # Workers get the source from its description.
            self.group.source_desc.source = self.group.callback


class Graph:
    """A pipeline whose operators are defined, and which can still be adjusted before its build."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        pipeline._enable_checkpointing = False
        pipeline._build_graph()
        check_operators(pipeline)

    @property
    def output_count(self) -> int:
        if isinstance(self._pipeline, RestoredPipeline):
            return self._pipeline.outline.output_count
        return len(self._pipeline._graph_outputs)

    @property
    def uses_gpu(self) -> bool:
        return graph_uses_gpu(self._pipeline)

    @property
    def supports_checkpoints(self) -> bool:
        """Whether a checkpoint would hold all state. The build tells if an operator has none."""
        pipeline = self._pipeline
        return (
            not pipeline.exec_separated
            and getattr(pipeline.iter_setup, "__func__", None) is Pipeline.iter_setup
            and all(external.takes_argument for external in self.external_sources())
            and all(operator.pipeline is pipeline for operator in pipeline._ops)
        )

    def external_sources(self) -> list[ExternalSource]:
        externals = []
        for group in self._pipeline._input_callbacks or ():
            require(group, "source_desc", "callback", "batch", "parallel")
            found = group.source_desc
            require(found, "source", "kind", "has_inputs")
            is_function = found.kind.name == "CALLABLE"
            takes_argument = is_function and found.has_inputs
            externals.append(
                ExternalSource(
                    found.source,
                    is_function,
                    takes_argument,
                    not group.batch,
                    group.parallel,
                    group,
                )
            )
        return externals

    def has_fixed_seeds(self, changed: list[Any]) -> bool:
        """Whether an operator got its seed before `rewritten_seeds` could catch it."""
        return any(
            is_seed(_arguments(operator).get("seed"))
            and not any(operator._op.spec is spec for spec in changed)
            for operator in self._pipeline._ops
        )

    @property
    def shuffles_after_epoch(self) -> bool:
        return any(_arguments(op).get("shuffle_after_epoch") for op in self._pipeline._ops)

    def listed_files(self) -> list[Sequence[Any]]:
        """The lists of files that readers were given as arguments."""
        given = (_arguments(op).get(name) for op in self._pipeline._ops for name in _FILE_LISTS)
        ours = [wiring.reader.files for wiring in wirings_of(self._pipeline)]
        return [*(files for files in given if isinstance(files, list | tuple)), *ours]

    @property
    def has_dali_video_reader(self) -> bool:
        pipeline = self._pipeline
        restored = isinstance(pipeline, RestoredPipeline)
        names = pipeline.outline.schemas if restored else operator_names(pipeline)
        return any(name.startswith(("readers__Video", "VideoReader")) for name in names)

    def set_epoch(self, epoch: int, seed: int, shuffle_seed: int) -> None:
        """Make the pipeline's first epoch behave as epoch `epoch`."""
        pipeline = self._pipeline
        pipeline._seed = seed
        pipeline._split_seed = shuffle_seed  # For our own readers.
        pipeline._epoch_idx = pipeline._consumer_epoch_idx = epoch
        for operator in pipeline._ops:
            given = _arguments(operator)
            if given.get("shuffle_after_epoch") and given.get("shuffle_after_epoch_seed") is None:
                operator.spec.AddArg("shuffle_after_epoch_seed", shuffle_seed)

    def set_checkpoint(self, enabled: bool, checkpoint: bytes | None) -> None:
        self._pipeline._enable_checkpointing = enabled
        self._pipeline._checkpoint = checkpoint

    def set_seed(self, seed: int) -> None:
        self._pipeline._seed = seed

    def set_device(self, index: int | None) -> None:
        self._pipeline._device_id = index

    def watch_inputs(self, observe: Callable[[str, Any], None]) -> None:
        """Show `observe` the name and the batch whenever an input is fed, by whatever means."""
        pipeline = weakref.ref(self._pipeline)
        feed = type(self._pipeline)._feed_input

        def observed(name: str, data: Any, *arguments: Any, **keywords: Any) -> None:
            feed(pipeline(), name, data, *arguments, **keywords)
            observe(name, data)

        self._pipeline._feed_input = observed


def avoid_fork_after_cuda(pipeline: Pipeline) -> None:
    """Spawn a pipeline's workers if DALI would refuse to fork them, as it does once CUDA runs."""
    if pipeline._py_start_method == "fork" and backend.IsDriverInitialized():
        require(pickling, "_DaliPickle")
        pipeline._py_start_method = "spawn"
        pipeline._py_callback_pickler = pickling._DaliPickle


def _arguments(operator: Any) -> dict[str, Any]:
    # An external_source need not have them. `check_operators` has seen to the others.
    return getattr(operator._op, "_init_args", {})
