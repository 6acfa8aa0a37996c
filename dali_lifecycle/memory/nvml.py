"""GPU memory as `nvidia-smi` shows it. Where NVML is missing, the figures are None."""

import ctypes
import functools
import logging
import os
from typing import TYPE_CHECKING, Any
from uuid import UUID

if TYPE_CHECKING:
    import torch

log = logging.getLogger("dali_lifecycle")


def card_id(device: "torch.device") -> str | None:
    """The UUID of a device, if it can be had. NVML's own numbering ignores CUDA_VISIBLE_DEVICES."""
    import torch

    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    if uuid is not None:
        return str(uuid)
    # torch has it from release 2.5 on.
    return _uuid_from_driver(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _uuid_from_driver(index: int) -> str | None:
    handle, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        failed = (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(handle), index)
            or driver.cuDeviceGetUuid_v2(uuid, handle)
        )
    except (OSError, AttributeError):
        return None
    return None if failed else str(UUID(bytes=uuid.raw))


@functools.cache
def _handle(uuid: str) -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
    except Exception as error:
        log.info("No GPU memory figures, because NVML is not available: %s", error)
        return None


def used_bytes(uuid: str | None) -> int | None:
    """This process's memory on a card, or the whole card's where a container hides the pid.

    Without a UUID, the sum over the cards that list this process.
    """
    if uuid is None:
        return _used_on_any_card()
    if (handle := _handle(uuid)) is None:
        return None
    import pynvml

    if (own := _own_bytes(handle)) is not None:
        return own
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    except pynvml.NVMLError:
        return None


def _own_bytes(handle: Any) -> int | None:
    import pynvml

    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return None
    return next((entry.usedGpuMemory for entry in processes if entry.pid == os.getpid()), None)


def _used_on_any_card() -> int | None:
    try:
        import pynvml

        pynvml.nvmlInit()
        handles = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        if own := [size for size in map(_own_bytes, handles) if size is not None]:
            return sum(own)
        return int(pynvml.nvmlDeviceGetMemoryInfo(handles[0]).used) if len(handles) == 1 else None
    except Exception:
        return None
