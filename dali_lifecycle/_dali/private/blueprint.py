"""A user's pipeline object as plain data, from which it can be built any number of times."""

import copy
import inspect
from dataclasses import dataclass, replace
from typing import Any

from nvidia.dali import Pipeline

from ...errors import UsageError
from .. import serialized
from .checks import check_compatible, check_operators
from .feeding import Wiring, is_fed, watch_builds, wirings_of
from .running import calls_python, destroy

_PUBLIC_SETTINGS = (
    "num_threads", "device_id", "seed", "exec_pipelined", "exec_async", "exec_dynamic",
    "set_affinity", "enable_memory_stats", "stream_policy", "concurrency",
)  # fmt: skip
_HANDED_OVER = (
    "This pipeline object was handed to dali_lifecycle, which runs copies of it so that its memory "
    "can be freed. Take batches and checkpoints from the iterator or loader, or make another "
    "pipeline to run by hand."
)


def python_part(pipeline: Pipeline, inputs: int = 0) -> str | None:
    """Name what ties a pipeline to Python objects, so that its serialised form would not run.

    The caller feeds so many `inputs` by their names.
    """
    check_compatible(pipeline)
    if getattr(pipeline.iter_setup, "__func__", None) is not Pipeline.iter_setup:
        return "an iter_setup method"
    if not (pipeline._py_graph_built or pipeline._backend_prepared):
        pipeline._build_graph()
    check_operators(pipeline)
    if calls_python(pipeline):
        return "a python_function"
    names = outline_of(pipeline).schemas
    if sum("ExternalSource" in name or "inputs__" in name for name in names) > inputs:
        return "an external_source"
    return "a Numba function" if any("Numba" in name for name in names) else None


def outline_of(pipeline: Pipeline) -> serialized.Outline:
    """Of a pipeline whose operators are defined. The sources that our readers feed are left out."""
    if isinstance(pipeline, RestoredPipeline):
        return serialized.outline(pipeline._serialized)
    if pipeline._ops is None:  # It was made by Pipeline.deserialize.
        return serialized.outline(pipeline._pipe.SerializeToProtobuf())
    kinds = [operator._op for operator in pipeline._ops if not is_fed(operator)]
    schemas = tuple(getattr(kind, "schema_name", type(kind).__name__) for kind in kinds)
    parts = [*(operator._op for operator in pipeline._ops), *pipeline._graph_outputs]
    uses_gpu = any(part.device != "cpu" for part in parts)
    return serialized.Outline(schemas, len(pipeline._graph_outputs), uses_gpu)


@dataclass(frozen=True)
class Blueprint:
    """A serialised pipeline, the arguments of its constructor, and our readers in it."""

    graph: bytes
    settings: dict[str, Any]
    wirings: list[Wiring]

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Blueprint":
        """Describe a pipeline, built or not, that has no `python_part`."""
        settings = {name: getattr(pipeline, name) for name in _PUBLIC_SETTINGS}
        settings["batch_size"] = pipeline.max_batch_size
        settings["bytes_per_sample"] = pipeline._bytes_per_sample or 0
        # Separated queues have no checkpoints, and the depth of a queue changes no batch.
        settings["prefetch_queue_depth"] = pipeline.gpu_queue_size
        if pipeline.exec_separated:
            settings["exec_dynamic"] = False
        if pipeline._backend_prepared:
            return cls(pipeline._pipe.SerializeToProtobuf(), settings, wirings_of(pipeline))
        twin = copy.copy(pipeline)
        if not outline_of(pipeline).uses_gpu:
            twin._device_id = None
        try:
            # After `install()`, the method itself refuses our readers, which a blueprint can feed.
            return cls(inspect.unwrap(Pipeline.serialize)(twin), settings, wirings_of(pipeline))
        finally:
            twin._pipe = None

    def with_seeds(self, rewrite: serialized.Reseed) -> "Blueprint":
        return replace(self, graph=serialized.with_seeds(self.graph, rewrite))

    def __call__(self) -> "RestoredPipeline":
        """A new, unbuilt pipeline."""
        return RestoredPipeline(self)


class RestoredPipeline(Pipeline):  # type: ignore[misc]
    """A pipeline whose operators come from a `Blueprint`, and have no Python objects."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(**blueprint.settings)
        self._serialized = blueprint.graph
        self._wirings = blueprint.wirings
        if self._wirings:
            watch_builds()

    def _build_graph(self) -> None:
        self._ops: list[Any] = []

    def build(self) -> None:
        if not self._built:
            self.deserialize_and_build(self._serialized)


class _Retired:
    """Takes the place of a pipeline's native half, and answers the questions that need no run."""

    def __init__(self, native: Any, graph: bytes | None) -> None:
        self._readers = native.reader_meta()
        self._dtypes, self._ndims = native.output_dtype(), native.output_ndim()
        self._graph = graph
        self.successor: Any = None

    def reader_meta(self, name: str | None = None) -> Any:
        if name is not None and name not in self._readers:
            raise UsageError(
                f'The pipeline has no reader named "{name}"; it has {list(self._readers)}. '
                "Give the reader that name=."
            )
        return copy.deepcopy(self._readers if name is None else self._readers[name])

    def output_dtype(self) -> Any:
        return self._dtypes

    def output_ndim(self) -> Any:
        return self._ndims

    def SerializeToProtobuf(self) -> bytes | None:
        return self._graph

    def GetSerializedCheckpoint(self, context: Any) -> Any:
        if not (self.successor and self.successor.wants_checkpoints):
            raise UsageError(_HANDED_OVER)
        return self.successor._get_checkpoint()

    def requires_gpu(self) -> bool:
        return False

    def Shutdown(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(_HANDED_OVER)


def retire(pipeline: Pipeline, graph: bytes | None, successor: Any = None) -> None:
    """Free a built pipeline that the script still holds. `epoch_size` and the like still work.

    `successor` is what runs in its place, for `successor_of` to find.
    """
    if pipeline._built and not isinstance(pipeline._pipe, _Retired):
        retired = _Retired(pipeline._pipe, graph)
        destroy(pipeline)
        pipeline._pipe = retired
    if successor is not None:
        pipeline._pipe.successor = successor


def successor_of(pipeline: Pipeline) -> Any:
    return pipeline._pipe.successor if isinstance(pipeline._pipe, _Retired) else None
