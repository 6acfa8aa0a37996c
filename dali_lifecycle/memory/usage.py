"""Who has this process's GPU memory, and getting back what is idle."""

import gc
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from .._core.sizes import format_size
from ..errors import OutOfMemoryError
from . import nvml
from .pools import Usage, loaded_pools, release_dali, running_torch

DLPACK_DELAY_SECONDS = 0.05
"""DALI frees what it lent by DLPack on a background thread, about 10 ms after the last use."""

KEEPERS: set[Callable[[], None]] = set()
"""Each of these closes the idle video decoders that a higher layer keeps."""

_NOTE_TITLE = "GPU memory when this was raised:"


@dataclass(frozen=True)
class MemoryUsage:
    """GPU memory by owner, in bytes.

    Attributes:
        torch: torch's `in_use`, `idle` and `total`.
        cupy: The same for CuPy's default pool.
        cvcuda: The same for CV-CUDA's cache.
        other: DALI, video decoders, the CUDA context and loaded code. None without NVML.
        total: What `nvidia-smi` shows. None without NVML.
    """

    torch: Usage
    cupy: Usage
    cvcuda: Usage
    other: int | None
    total: int | None

    @property
    def idle(self) -> int:
        """What the three pools keep without using it."""
        return self.torch.idle + self.cupy.idle + self.cvcuda.idle

    def __str__(self) -> str:
        rows = [("owner", "in use", "idle")]
        for owner, usage in (("torch", self.torch), ("CuPy", self.cupy), ("CV-CUDA", self.cvcuda)):
            rows.append((owner, format_size(usage.in_use), format_size(usage.idle)))
        rows.append(("DALI and the rest", format_size(self.other), ""))
        rows.append(("total", format_size(self.total), ""))
        return "\n".join(f"{owner:<18}{used:>11}{idle:>11}".rstrip() for owner, used, idle in rows)


@dataclass(frozen=True)
class Released:
    """The bytes that each library gave back.

    Attributes:
        dali: From DALI's pool. None without NVML.
        torch: From torch's cache.
        cupy: From CuPy's default pool.
        cvcuda: From CV-CUDA's cache.
        decoders: From the video decoders that `Clip.read` kept. 0 without NVML.
    """

    dali: int | None = 0
    torch: int = 0
    cupy: int = 0
    cvcuda: int = 0
    decoders: int = 0

    @property
    def total(self) -> int:
        """Their sum."""
        return (self.dali or 0) + self.torch + self.cupy + self.cvcuda + self.decoders

    def __str__(self) -> str:
        return (
            f"released {format_size(self.total)}: DALI {format_size(self.dali)}, "
            f"torch {format_size(self.torch)}, CuPy {format_size(self.cupy)}, "
            f"CV-CUDA {format_size(self.cvcuda)}"
        ) + f", video decoders {format_size(self.decoders)}" * bool(self.decoders)


def process_bytes() -> int | None:
    """This process's memory on the current device, without starting CUDA."""
    torch = running_torch()
    return nvml.used_bytes(nvml.card_id(torch.device("cuda")) if torch else None)


def memory_usage() -> MemoryUsage:
    """Tell who has this process's memory on the current device.

    Returns:
        The bytes by owner. Printed, they are a table.
    """
    usages = dict.fromkeys(("torch", "cupy", "cvcuda"), Usage())
    usages |= {owner: pool.usage() for owner, pool in loaded_pools().items()}
    total = process_bytes()
    pooled = sum(usage.total for usage in usages.values())
    return MemoryUsage(
        other=None if total is None else max(0, total - pooled), total=total, **usages
    )


def release_memory() -> Released:
    """Collect cycles, then empty the idle pools of DALI, torch, CuPy and CV-CUDA.

    It also closes the video decoders that `Clip.read` keeps.

    Returns:
        The bytes that each gave back.
    """
    # A dead cycle may hold one library's memory through another's tensor, so this comes first.
    gc.collect()
    if (torch := running_torch()) is not None:
        torch.cuda.synchronize()
    released = {"decoders": sum(_freed_by(close) or 0 for close in list(KEEPERS))}
    pools = loaded_pools()
    # CV-CUDA's cache can hold wrappers of the others' arrays.
    for owner in sorted(pools, key=lambda owner: owner != "cvcuda"):
        before = pools[owner].usage().total
        pools[owner].empty()
        released[owner] = before - pools[owner].usage().total
    if "nvidia.dali.backend" not in sys.modules:
        return Released(**released)
    return Released(_freed_by(_release_dali_when_due), **released)


def _release_dali_when_due() -> None:
    time.sleep(DLPACK_DELAY_SECONDS)
    release_dali()


def _freed_by(release: Callable[[], None]) -> int | None:
    before = process_bytes()
    release()
    after = process_bytes()
    return None if before is None or after is None else max(0, before - after)


def explain_out_of_memory(error: BaseException) -> None:
    """Add the usage by owner to an out-of-memory error of DALI, torch or CuPy, once."""
    named = any(kind.__name__ == OutOfMemoryError.__name__ for kind in type(error).__mro__)
    if not named and not (isinstance(error, RuntimeError) and "out of memory" in str(error)):
        return
    if any(_NOTE_TITLE in text for text in (str(error), *getattr(error, "__notes__", ()))):
        return
    # The user needs the original error more than this note.
    with suppress(Exception):
        note = f"{_NOTE_TITLE}\n{memory_usage()}\ndali_lifecycle.find_holders() names what pins it."
        if sys.version_info >= (3, 11):
            error.add_note(note)
        elif len(error.args) == 1:
            error.args = (f"{error.args[0]}\n{note}",)
