"""A seal is the place and the checksum of some bytes. Seals are joined as texts are.

They are texts since a collection can have millions, and tuples would take thrice the memory.
"""

import struct
import zlib

_SEAL = struct.Struct("<QQI")


def seal(start: int, data: bytes) -> str:
    return _SEAL.pack(start, start + len(data), zlib.crc32(data)).hex()


def opened(seals: str) -> list[tuple[int, int, int]]:
    """The start, the end and the checksum of each."""
    return list(_SEAL.iter_unpack(bytes.fromhex(seals)))
