"""GPU memory as `nvidia-smi` shows it. Where NVML is missing, the figures are None."""

import functools
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._core.warn import log

if TYPE_CHECKING:
    import torch


def card_id(device: "torch.device") -> str:
    """The UUID of a device. NVML's own numbering ignores CUDA_VISIBLE_DEVICES."""
    import torch

    return str(torch.cuda.get_device_properties(device).uuid)


def used_bytes(uuid: str | None) -> int | None:
    """This process's memory on a card, or the whole card's where a container hides the pid.

    Without a UUID, the sum over the cards that list this process.
    """
    if not (cards := _handles(uuid)):
        return None
    import pynvml

    processes = []
    for card in cards:
        with suppress(pynvml.NVMLError):
            processes += pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    own = [entry.usedGpuMemory for entry in processes if entry.pid == os.getpid()]
    if own and None not in own:
        return int(sum(own))
    with suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(cards[0]).used) if len(cards) == 1 else None
    return None


@functools.cache
def _handles(uuid: str | None) -> list[Any]:
    try:
        import pynvml

        pynvml.nvmlInit()
        if uuid is None:
            return list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        try:
            return [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")]
        except pynvml.NVMLError:
            return [pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")]
    except Exception as error:
        log.info("No GPU memory figures, because NVML is not available: %s", error)
        return []
