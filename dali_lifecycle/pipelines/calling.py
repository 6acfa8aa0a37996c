"""Getting a new pipeline from a user's factory."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nvidia.dali import Pipeline

from .._core.arguments import call_with, required_parameters
from .._dali import private
from .._dali.failures import translated
from ..errors import ConfigurationError

_returned: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


@dataclass(frozen=True)
class BuildContext:
    """What a factory with one required parameter is given.

    Attributes:
        device_id: The GPU's number. None on the CPU, as DALI expects.
        seed: New each epoch and equal across ranks, so it must not be used to split data.
        shard_id: This rank's shard, for a reader's argument of that name.
        num_shards: The number of shards, likewise.
        epoch: The epoch that the pipeline is built for, for schedules such as growing crops.
    """

    device_id: int | None
    seed: int
    shard_id: int
    num_shards: int
    epoch: int = 0


def takes_context(factory: Callable[..., Any]) -> bool:
    return len(required_parameters(factory)) == 1


def call_factory(name: str, factory: Callable[..., Any], context: BuildContext) -> Pipeline:
    """The new, unbuilt pipeline that the factory of loader `name` returns."""
    with_context = takes_context(factory)
    given = "a BuildContext" if with_context else "no arguments"
    advice = f"It was called with {given}; bind what else it needs with functools.partial."
    with translated(name, "has a factory that raised", advice):
        pipeline = call_with(factory, context) if with_context else factory()
    if not isinstance(pipeline, Pipeline):
        raise ConfigurationError(
            f'The factory of loader "{name}" returned {type(pipeline).__name__}, not a DALI '
            "pipeline. Return what calling a @pipeline_def function or a Pipeline class gives."
        )
    private.check_compatible(pipeline)
    if pipeline in _returned:
        raise ConfigurationError(
            f'The factory of loader "{name}" returned the same pipeline twice. A pipeline does '
            "not survive its teardown, so make a new one inside the factory."
        )
    if not private.is_fresh(pipeline):
        raise ConfigurationError(
            f'The factory of loader "{name}" returned a pipeline that is already built, so its '
            "seeds cannot be set. Remove build(), run() and start_py_workers()."
        )
    _returned.add(pipeline)
    return pipeline


def require_settings(name: str, pipeline: Pipeline) -> None:
    if (pipeline.max_batch_size or 0) < 1 or (pipeline.num_threads or 0) < 1:
        raise ConfigurationError(
            f'The pipeline of loader "{name}" needs a batch_size and num_threads: '
            "partial(my_pipeline, batch_size=8, num_threads=4)."
        )


def factory_of(name: str, pipeline: Pipeline) -> private.Blueprint:
    """A factory that makes copies of a pipeline object. If the object is built, it is freed."""
    require_settings(name, pipeline)
    with translated(name, "could not be serialised", "Correct the pipeline, or pass a factory."):
        if part := private.python_part(pipeline):
            raise ConfigurationError(
                f'Loader "{name}" was given a pipeline with {part}, which cannot be built again '
                "after a teardown. Pass a factory that makes it: "
                "partial(my_pipeline, batch_size=8, ...)."
            )
        blueprint = private.Blueprint.of(pipeline)
        private.retire(pipeline, blueprint.graph)
    return blueprint
