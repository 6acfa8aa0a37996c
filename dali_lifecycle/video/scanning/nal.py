"""H.264 and HEVC packets, which are sequences of units with lengths or start codes."""

from collections.abc import Iterator

START_CODE = b"\0\0\0\1"


class Malformed(Exception):
    """A packet or a header does not follow its codec's rules."""


class Bits:
    """Reads the fields at the start of a header. Raises `Malformed` past the end."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def take(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise Malformed
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        """An Exp-Golomb code: some zeros, a one, and as many bits again."""
        zeros = 0
        while not self.take(1):
            zeros += 1
        return (1 << zeros) - 1 + self.take(zeros)

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def split_units(data: bytes | memoryview, length_bytes: int) -> list[bytes | memoryview]:
    if not length_bytes:
        units = (unit.rstrip(b"\0") for unit in bytes(data).split(START_CODE[1:])[1:])
        return [unit for unit in units if unit]
    found, at, size = [], 0, len(data)
    while at + length_bytes < size:
        start = at + length_bytes
        at = start + int.from_bytes(data[at:start], "big")
        if at == start:
            raise Malformed
        found.append(data[start:at])
    if at != size:
        raise Malformed
    return found


def read_configuration(codec: str, record: bytes) -> tuple[int, list[bytes]]:
    """From a stream's extra data: the size of its length fields, and its parameter sets."""
    if record[:1] != b"\1" or len(record) < (7 if codec == "h264" else 23):
        return 0, [bytes(unit) for unit in split_units(record, 0)]
    at = 5 if codec == "h264" else 23

    def number(size: int) -> int:
        nonlocal at
        at += size
        return int.from_bytes(record[at - size : at], "big")

    def units(count: int) -> Iterator[bytes]:
        for _ in range(count):
            if size := min(number(2), max(0, len(record) - at)):
                yield number(size).to_bytes(size, "big")

    if codec == "h264":
        return (record[4] & 3) + 1, [*units(number(1) & 0x1F), *units(number(1))]
    # Each array of units starts with a byte for their type, and two for their count.
    sets = [unit for _ in range(record[22]) for unit in units(number(3) & 0xFFFF)]
    return (record[21] & 3) + 1, sets
