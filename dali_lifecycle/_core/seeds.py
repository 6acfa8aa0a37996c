"""Seeds derived from seeds. Saved states depend on these values, so they never change."""

import hashlib


def derive(*parts: int | str | None) -> int:
    """A seed that depends on every part, in 31 bits so that any library takes it."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1
