"""The libraries that keep freed GPU memory for themselves, and a cap on what they keep.

None of them is imported here.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._core.sizes import parse_size


@dataclass(frozen=True)
class Usage:
    """One owner's bytes."""

    in_use: int = 0
    idle: int = 0

    @property
    def total(self) -> int:
        return self.in_use + self.idle


@dataclass(frozen=True)
class Pool:
    """A loaded library's pool on the current device."""

    usage: Callable[[], Usage]
    empty: Callable[[], None]


class MemoryGuard:
    """Call `step()` once in each step of a loop.

    Args:
        limit: The most idle memory to allow, as bytes or text such as "1GiB".

    Raises:
        ConfigurationError: `limit` is not a size.

    Attributes:
        limit: The most idle bytes that torch, CuPy and CV-CUDA may keep together.
        releases: How often `step()` has had to release.
    """

    def __init__(self, limit: int | str) -> None:
        self.limit = parse_size("limit", limit)
        self.releases = 0

    def step(self) -> int:
        """Empty pools, one by one, until the idle memory is within the limit.

        It collects no cycles, and waits for the GPU only when it empties a pool.

        Returns:
            The bytes released.
        """
        pools = list(loaded_pools().values())
        idle = [pool.usage().idle for pool in pools]
        before = left = sum(idle)
        for pool, own in zip(pools, idle, strict=True):
            if left > self.limit and own:
                pool.empty()
                left -= own - pool.usage().idle
        self.releases += left < before
        return before - left


def running_torch() -> Any:
    """torch, if it is loaded and has started CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def loaded_pools() -> dict[str, Pool]:
    """The pools by owner. torch's comes last, since a training step needs it again at once."""
    pools = {}
    if (cupy := sys.modules.get("cupy")) is not None:
        pools["cupy"] = Pool(lambda: _cupy_usage(cupy), lambda: _empty_cupy(cupy))
    cvcuda: Any = sys.modules.get("cvcuda")
    if hasattr(cvcuda, "current_cache_size_inbytes"):
        # CV-CUDA gives one figure for its cache, whether or not the script still holds an entry.
        cached = cvcuda.current_cache_size_inbytes
        pools["cvcuda"] = Pool(lambda: Usage(idle=cached()), cvcuda.clear_cache)
    if (torch := running_torch()) is not None:
        pools["torch"] = Pool(lambda: _torch_usage(torch), torch.cuda.empty_cache)
    return pools


def release_dali() -> None:
    """Return DALI's wholly free blocks, device and pinned. It offers no figures for them."""
    backend = sys.modules.get("nvidia.dali.backend")
    if backend is not None and backend.IsDriverInitialized():
        backend.ReleaseUnusedMemory()


def _torch_usage(torch: Any) -> Usage:
    statistics = torch.cuda.memory_stats_as_nested_dict()
    reserved, active, fragments = (
        statistics[key]["all"]["current"] if key in statistics else 0
        for key in ("reserved_bytes", "active_bytes", "inactive_split_bytes")
    )
    # The free part of a block in use cannot be returned, so it is not idle.
    return Usage(active + fragments, reserved - active - fragments)


def _cupy_usage(cupy: Any) -> Usage:
    try:
        pool = cupy.get_default_memory_pool()
        return Usage(pool.used_bytes(), pool.free_bytes())
    except RuntimeError:  # CuPy is loaded on a machine without a GPU.
        return Usage()


def _empty_cupy(cupy: Any) -> None:
    if _cupy_usage(cupy).idle:
        cupy.get_default_memory_pool().free_all_blocks()
