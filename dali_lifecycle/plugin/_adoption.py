"""Taking over the pipelines and factories that a script gives to an iterator."""

from typing import Any

import torch
from nvidia.dali import Pipeline

from .._core.devices import on_device, resolve_device
from .._dali.failures import translated
from ..errors import ConfigurationError, DeviceError
from ..manager import PipelineManager
from ..memory.pools import release_dali
from ..pipelines.iterator_epochs import RestartablePipeline, adopt_factory, adopt_object
from ..pipelines.runner import BuildContext

_default_managers: dict[torch.device, PipelineManager] = {}


def adopt(name: str, given: Any, manager: PipelineManager | None) -> RestartablePipeline:
    """Build a pipeline to learn its readers, as DALI's iterator does, and free it again."""
    # Asking torch for the current device would start CUDA, after which DALI cannot fork workers.
    asked = (manager.device if manager else None) or torch.device("cpu")
    with on_device(asked), translated(name, "could not be built", "Correct the pipeline."):
        if isinstance(given, Pipeline):
            pipeline = adopt_object(name, given)
        elif callable(given):
            device = resolve_device(manager.device if manager else None)
            rank, ranks = (manager or default_manager(device)).data_rank
            seed = manager.residency.seed if manager else 0
            pipeline = adopt_factory(name, given, BuildContext(device.index, seed, rank, ranks))
        else:
            raise ConfigurationError(
                "pipelines must be a DALI pipeline, a factory that returns one, or a list of "
                f"those, not {type(given).__name__}. A video source goes to PipelineManager.add."
            )
    release_dali()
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
            f'A pipeline of "{pipeline.runner.name}" has device_id={index}, but its manager is on '
            f"{device}. Pass a manager of that device, or none."
        )
    return manager


def default_manager(device: torch.device) -> PipelineManager:
    manager = _default_managers.get(device)
    if manager is None or manager.residency.gate.closed or manager.residency.gate.forked:
        manager = _default_managers[device] = PipelineManager(device)
    return manager
