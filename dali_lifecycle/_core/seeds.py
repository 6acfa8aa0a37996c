"""Seeds derived from seeds. Saved states depend on these values, so they never change."""

import hashlib
from collections.abc import Iterable


def derive(*parts: int | str | None) -> int:
    """A seed that depends on every part, in 31 bits so that any library takes it."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


class KeptSeeds:
    """Makes a rebuild reuse the earlier build's seeds, which a factory may take from a clock."""

    def __init__(self, earlier: Iterable[int] = ()) -> None:
        self.used: list[int] = []
        self._earlier = iter(earlier)

    def keep(self, seed: int) -> int:
        """Return the earlier build's next seed, or `seed` if it had no more."""
        self.used.append(next(self._earlier, seed))
        return self.used[-1]
