"""Taking over the pipelines and factories that a script gives to an iterator."""

import warnings
from functools import partial
from typing import Any

import torch
from nvidia.dali import Pipeline

from .._core.devices import on_device, resolve_device
from .._core.interrupts import uninterrupted
from .._dali import private
from .._dali.failures import translated
from .._dali.private import iterator as internals
from .._dali.private.blueprint import successor_of
from ..errors import ConfigurationError, DeviceError, LifecycleWarning
from ..manager import PipelineManager
from ..memory.pools import release_dali
from ..pipelines.calling import BuildContext, call_factory, require_settings
from ._restartable import RestartablePipeline

_default_managers: dict[torch.device, PipelineManager] = {}


def adopt(name: str, given: Any, manager: PipelineManager | None) -> RestartablePipeline:
    """Build a pipeline to learn its readers, as DALI's iterator does, and free it again."""
    # Asking torch for the current device would start CUDA, after which DALI cannot fork workers.
    asked = (manager.device if manager else None) or torch.device("cpu")
    with on_device(asked), translated(name, "could not be built", "Correct the pipeline."):
        if isinstance(given, Pipeline):
            pipeline = successor_of(given) or _adopt_object(name, given)
        elif callable(given):
            device = resolve_device(manager.device if manager else None)
            rank, ranks = (manager or default_manager(device)).data_rank
            seed = manager.residency.seed if manager else 0
            pipeline = _adopt_factory(name, given, BuildContext(device.index, seed, rank, ranks))
        else:
            raise ConfigurationError(
                "pipelines must be a DALI pipeline, a factory that returns one, or a list of "
                f"those, not {type(given).__name__}. A video source goes to PipelineManager.add."
            )
    release_dali()
    pipeline.name = name
    return pipeline


def manager_for(pipeline: RestartablePipeline, manager: PipelineManager | None) -> PipelineManager:
    """The manager that was asked for, if the pipeline is on its device, or the device's own."""
    index = pipeline.device_id
    if manager is None:
        return default_manager(
            torch.device("cpu") if index is None else torch.device("cuda", index)
        )
    if index not in (None, (device := resolve_device(manager.device)).index):
        raise DeviceError(
            f'A pipeline of "{pipeline.name}" has device_id={index}, but its manager is on '
            f"{device}. Pass a manager of that device, or none."
        )
    return manager


def default_manager(device: torch.device) -> PipelineManager:
    manager = _default_managers.get(device)
    if manager is None or manager.residency.gate.closed or manager.residency.gate.forked:
        manager = _default_managers[device] = PipelineManager(device)
    return manager


def _adopt_object(name: str, original: Pipeline) -> RestartablePipeline:
    require_settings(name, original)
    part = private.python_part(original)
    private.avoid_fork_after_cuda(original)
    internals.build_for_iterator(original)
    if not part and internals.has_started(original):
        part = "batches under way"
    if part:
        warnings.warn(
            f'The pipeline of "{name}" has {part}, which DALI cannot serialise, so it stays on '
            "the GPU while others run, and its memory is not freed. Pass a factory in its place: "
            "partial(my_pipeline, batch_size=8, ...).",
            LifecycleWarning,
            stacklevel=5,
        )
        return RestartablePipeline(name, original, None, endless=False)
    blueprint = private.Blueprint.of(original)
    pipeline = RestartablePipeline(name, original, blueprint, endless=True)
    # A second iterator over the same object then goes on where the first stopped, as in DALI.
    private.retire(original, blueprint.graph, successor=pipeline)
    return pipeline


def _adopt_factory(name: str, factory: Any, context: BuildContext) -> RestartablePipeline:
    make = partial(call_factory, name, factory, context)
    original = make()
    try:
        require_settings(name, original)
        endless = private.python_part(original) is None
        private.avoid_fork_after_cuda(original)
        internals.build_for_iterator(original)
        pipeline = RestartablePipeline(name, original, make, endless=endless)
        private.retire(original, None)
    except BaseException:
        with uninterrupted():
            private.destroy(original)
        raise
    return pipeline
