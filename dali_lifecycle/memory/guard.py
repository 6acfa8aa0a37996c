"""A cap on the memory that libraries keep idle."""

from .._core.sizes import parse_size
from .pools import loaded_pools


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
