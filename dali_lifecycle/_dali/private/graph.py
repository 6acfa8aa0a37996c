"""A pipeline between the definition of its operators and its build."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nvidia.dali import Pipeline, backend, pickling

from ..._core.patching import require
from .blueprint import outline_of
from .checks import check_operators
from .feeding import wirings_of
from .seeds import is_seed

_FILE_LISTS = ("files", "filenames", "paths", "path")


class ExternalSource:
    """An `external_source` that has a `source`."""

    def __init__(self, group: Any) -> None:
        require(group, "source_desc", "callback", "batch", "parallel")
        require(group.source_desc, "source", "kind", "has_inputs")
        self._group = group
        self.source = group.source_desc.source
        self.is_function = group.source_desc.kind.name == "CALLABLE"
        self.takes_argument = self.is_function and group.source_desc.has_inputs
        self.per_sample = not group.batch
        self.parallel = group.parallel

    def wrap(self, wrapper: Callable[[Any], Any]) -> None:
        self._group.callback = wrapper(self._group.callback)
        if self.parallel:
            # Workers get the source from its description.
            self._group.source_desc.source = self._group.callback


class Graph:
    """A pipeline whose operators are defined, and which can still be adjusted before its build."""

    def __init__(self, pipeline: Pipeline, reseeded: Sequence[Any] = ()) -> None:
        """`reseeded` is what `rewritten_seeds` gives."""
        pipeline._enable_checkpointing = False
        pipeline._build_graph()
        check_operators(pipeline)
        self.pipeline, self._reseeded = pipeline, reseeded
        self.outline = outline_of(pipeline)
        self.external_sources = list(map(ExternalSource, pipeline._input_callbacks or ()))

    @property
    def supports_checkpoints(self) -> bool:
        """Whether a checkpoint would hold all state. The build tells if an operator has none."""
        pipeline = self.pipeline
        return (
            not pipeline.exec_separated
            and getattr(pipeline.iter_setup, "__func__", None) is Pipeline.iter_setup
            and all(external.takes_argument for external in self.external_sources)
            and all(operator.pipeline is pipeline for operator in pipeline._ops)
        )

    @property
    def has_fixed_seeds(self) -> bool:
        """Whether an operator got its seed before `rewritten_seeds` could catch it."""
        return any(
            is_seed(_arguments(operator).get("seed"))
            and not any(operator._op.spec is spec for spec in self._reseeded)
            for operator in self.pipeline._ops
        )

    @property
    def shuffles_after_epoch(self) -> bool:
        return any(_arguments(op).get("shuffle_after_epoch") for op in self.pipeline._ops)

    def listed_files(self) -> list[Sequence[Any]]:
        """The lists of files that readers were given as arguments."""
        given = (_arguments(op).get(name) for op in self.pipeline._ops for name in _FILE_LISTS)
        ours = [wiring.reader.files for wiring in wirings_of(self.pipeline)]
        return [*(files for files in given if isinstance(files, list | tuple)), *ours]

    @property
    def has_dali_video_reader(self) -> bool:
        kinds = "readers__Video", "VideoReader"
        return any(name.startswith(kinds) for name in self.outline.schemas)

    def set_epoch(self, epoch: int, shuffle_seed: int) -> None:
        """Make the pipeline's first epoch behave as epoch `epoch`."""
        pipeline = self.pipeline
        pipeline._split_seed = shuffle_seed  # For our own readers.
        pipeline._epoch_idx = pipeline._consumer_epoch_idx = epoch
        for operator in pipeline._ops:
            given = _arguments(operator)
            if given.get("shuffle_after_epoch") and given.get("shuffle_after_epoch_seed") is None:
                operator.spec.AddArg("shuffle_after_epoch_seed", shuffle_seed)

    def set_checkpoint(self, enabled: bool, checkpoint: bytes | None) -> None:
        self.pipeline._enable_checkpointing = enabled
        self.pipeline._checkpoint = checkpoint

    def set_seed(self, seed: int) -> None:
        self.pipeline._seed = seed

    def set_device(self, index: int | None) -> None:
        self.pipeline._device_id = index

    def watch_inputs(self, observe: Callable[[str, Any], None]) -> None:
        """Show `observe` the name and the batch whenever an input is fed, by whatever means."""
        pipeline = weakref.ref(self.pipeline)
        feed = type(self.pipeline)._feed_input

        def observed(name: str, data: Any, *arguments: Any, **keywords: Any) -> None:
            feed(pipeline(), name, data, *arguments, **keywords)
            observe(name, data)

        self.pipeline._feed_input = observed


def avoid_fork_after_cuda(pipeline: Pipeline) -> None:
    """Spawn a pipeline's workers if DALI would refuse to fork them, as it does once CUDA runs."""
    if pipeline._py_start_method == "fork" and backend.IsDriverInitialized():
        require(pickling, "_DaliPickle")
        pipeline._py_start_method = "spawn"
        pipeline._py_callback_pickler = pickling._DaliPickle


def _arguments(operator: Any) -> dict[str, Any]:
    # An external_source need not have them. `check_operators` has seen to the others.
    return getattr(operator._op, "_init_args", {})
