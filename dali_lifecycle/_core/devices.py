"""Which device and rank this process has."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..errors import ConfigurationError, DeviceError


def parse_device(device: Any) -> torch.device | None:
    """Check a user's `device` without starting CUDA."""
    if device is None:
        return None
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigurationError(
            f'device={device!r} is not a device. Pass "cpu", "cuda", "cuda:1" or None.'
        ) from error
    if parsed.type not in ("cpu", "cuda"):
        raise ConfigurationError(f'DALI does not run on {parsed}. Pass "cpu" or "cuda".')
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise DeviceError(
            f"device={device!r} asks for a GPU, but torch sees {count}. Check the driver and "
            "CUDA_VISIBLE_DEVICES with `dali-lifecycle doctor`, or pass device=None."
        )
    return parsed


def resolve_device(device: torch.device | None) -> torch.device:
    """The CPU, or a CUDA device with its index."""
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def process_group() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, once a process group has started."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


class DataGroup:
    """A user's `data_group`: None for all ranks, a process group, or a function that gives one."""

    def __init__(self, given: Any) -> None:
        if not (given is None or callable(given)):
            _place_in(given)
        self.given = given
        self._found: tuple[int, int] | None = None
        self._group: Any = None

    def place(self) -> tuple[int, int] | None:
        """The data rank and the number of data ranks, or None before a process group starts.

        A function is asked until it returns a group and never after, since making a group is a
        collective call.
        """
        everyone = process_group()
        if everyone is None:
            self._found = self._group = None
        elif self._found is None:
            self._group = self.given() if callable(self.given) else self.given
            self._found = None if self._group is None else _place_in(self._group)
        return self._found or everyone

    def agrees_on(self, number: int, device: torch.device | None) -> bool:
        """Whether all ranks have this number. Each must call it, after `place`, and waits there."""
        dist = torch.distributed
        if "cpu" in dist.get_backend_config(self._group):
            device = torch.device("cpu")
        elif device is None or device.type == "cpu":
            device = torch.device("cuda")
        extremes = torch.tensor([number, -number], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        return extremes.tolist() == [number, -number]

    def __reduce__(self) -> tuple[Any, ...]:
        return DataGroup, (self.given,)


def _place_in(group: Any) -> tuple[int, int]:
    if not (torch.distributed.is_available() and isinstance(group, torch.distributed.ProcessGroup)):
        raise ConfigurationError(
            "data_group must be a process group that this rank belongs to, or a function that "
            f'returns one, not {group!r}. From a device mesh, pass mesh.get_group("dp").'
        )
    return group.rank(), group.size()
