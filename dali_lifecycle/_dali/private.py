"""The only code that touches DALI's private attributes."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import nvidia.dali
from nvidia.dali import Pipeline, backend, ops, pickling

from ..errors import PipelineError

TESTED_VERSION = "2.4"

_PIPELINE_ATTRIBUTES = (
    "_backend_prepared", "_build_graph", "_built", "_checkpoint", "_consumer_epoch_idx",
    "_device_id", "_enable_checkpointing", "_epoch_idx", "_graph_outputs", "_input_callbacks",
    "_ops", "_pipe", "_pipes", "_py_callback_pickler", "_py_graph_built", "_py_pool",
    "_py_start_method", "_seed", "_shutdown",
)  # fmt: skip
_SEED_ARGUMENTS = ("seed", "shuffle_after_epoch_seed")
_patching = threading.RLock()


def _require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise PipelineError(
            f"DALI {nvidia.dali.__version__} lacks the private {', '.join(missing)} that "
            "dali-lifecycle relies on. Upgrade dali-lifecycle, or install DALI "
            f"{TESTED_VERSION}, with which this release was tested."
        )


def check_compatible(pipeline: Pipeline) -> None:
    _require(pipeline, *_PIPELINE_ATTRIBUTES)


def is_fresh(pipeline: Pipeline) -> bool:
    return not (pipeline._built or pipeline._backend_prepared or pipeline._py_graph_built)


def holds_gpu(pipeline: Pipeline) -> bool:
    built = getattr(pipeline, "_pipe", None)
    return built is not None and bool(built.requires_gpu())


@contextmanager
def rewritten_seeds(rewrite: Callable[[str, int], int]) -> Iterator[list[Any]]:
    """Pass each seed that this thread writes into an operator through `rewrite(argument, seed)`.

    An operator's arguments can be neither read nor replaced afterwards, so they are caught on the
    way in. Gives the list of operator specifications that were changed.
    """
    _require(ops, "_process_arguments")
    thread = threading.get_ident()
    changed: list[Any] = []

    def process(schema: Any, spec: Any, arguments: dict[str, Any], *rest: Any) -> Any:
        if threading.get_ident() == thread:
            arguments = dict(arguments)
            for name in _SEED_ARGUMENTS:
                if _is_seed(arguments.get(name)):
                    arguments[name] = rewrite(name, int(arguments[name]))
                    changed.append(spec)
        return original(schema, spec, arguments, *rest)

    with _patching:
        original = ops._process_arguments
        ops._process_arguments = process
        try:
            yield changed
        finally:
            ops._process_arguments = original


def _is_seed(value: Any) -> bool:
    return hasattr(value, "__index__") and value >= 0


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
        for operator in pipeline._ops:
            _require(operator, "_op")

    @property
    def output_count(self) -> int:
        return len(self._pipeline._graph_outputs)

    @property
    def uses_gpu(self) -> bool:
        return any(operator._op.device != "cpu" for operator in self._pipeline._ops) or any(
            output.device != "cpu" for output in self._pipeline._graph_outputs
        )

    @property
    def supports_checkpoints(self) -> bool:
        """Whether DALI's checkpoint holds all of the pipeline's state."""
        pipeline = self._pipeline
        return (
            not pipeline.exec_separated
            and getattr(pipeline.iter_setup, "__func__", None) is Pipeline.iter_setup
            and all(external.takes_argument for external in self.external_sources())
            and all(operator.pipeline is pipeline for operator in pipeline._ops)
        )

    def external_sources(self) -> list[ExternalSource]:
        externals = []
        for group in self._pipeline._input_callbacks:
            _require(group, "source_desc", "callback", "batch", "parallel")
            found = group.source_desc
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
            _is_seed(_arguments(operator).get("seed"))
            and not any(operator._op.spec is spec for spec in changed)
            for operator in self._pipeline._ops
        )

    def set_epoch(self, epoch: int, seed: int, shuffle_seed: int) -> None:
        """Make the pipeline's first epoch behave as epoch `epoch`."""
        pipeline = self._pipeline
        pipeline._seed = seed
        pipeline._epoch_idx = pipeline._consumer_epoch_idx = epoch
        for operator in pipeline._ops:
            given = _arguments(operator)
            if given.get("shuffle_after_epoch") and given.get("shuffle_after_epoch_seed") is None:
                operator.spec.AddArg("shuffle_after_epoch_seed", shuffle_seed)

    def set_checkpoint(self, enabled: bool, checkpoint: bytes | None) -> None:
        self._pipeline._enable_checkpointing = enabled
        self._pipeline._checkpoint = checkpoint

    def keep_off_gpu(self) -> None:
        self._pipeline._device_id = None

    def avoid_fork_after_cuda(self) -> None:
        """DALI refuses to fork workers once CUDA has started, which a rebuild cannot avoid."""
        pipeline = self._pipeline
        if pipeline._py_start_method == "fork" and backend.IsDriverInitialized():
            _require(pickling, "_DaliPickle")
            pipeline._py_start_method = "spawn"
            pipeline._py_callback_pickler = pickling._DaliPickle


def _arguments(operator: Any) -> dict[str, Any]:
    # Operators written in Python, such as external_source, have none.
    return getattr(operator._op, "_init_args", {})


def destroy(pipeline: Pipeline) -> None:
    """Free a pipeline's memory, threads, workers and files while it is still referenced."""
    try:
        # The executor may be reading the workers' shared memory, so it stops first.
        pipeline._shutdown()
    finally:
        pipeline._pipe = None
        pool, pipeline._py_pool = pipeline._py_pool, None
        if pool is not None:
            pool.close()
            # DALI's finaliser holds the pool, and with it descriptors and shared memory.
            for reference in weakref.getweakrefs(pipeline):
                finaliser = getattr(reference, "__callback__", None)
                held = finaliser.peek() if isinstance(finaliser, weakref.finalize) else None
                if held and any(argument is pool for argument in held[2]):
                    finaliser()  # type: ignore[misc]


def abandon(pipeline: Pipeline) -> None:
    """Leak a pipeline that is stuck in native code: shutting it down would hang, at exit too."""
    Pipeline._pipes.discard(weakref.ref(pipeline))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
