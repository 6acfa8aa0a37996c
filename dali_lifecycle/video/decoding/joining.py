"""Joining packets, since each call to a hardware decoder hands over the GIL."""

import itertools
from collections.abc import Iterable, Iterator

_WITH_START_CODES = ("h264", "hevc", "mpeg2video", "mpeg4")
_MOST_JOINED = 128
_MOST_IN_A_SUPERFRAME = 8
_FOUR_BYTE_SIZES = 0xD8


def most_joined(codec: str) -> int:
    if codec in _WITH_START_CODES:
        return _MOST_JOINED
    return _MOST_IN_A_SUPERFRAME if codec == "vp9" else 1


def joined(codec: str, packets: Iterable[bytes], most: int) -> Iterator[bytes]:
    """Each result holds up to `most` packets."""
    packets = iter(packets)
    if codec == "vp9" and most > 1:
        yield from _superframes(packets, most)
        return
    while group := list(itertools.islice(packets, most)):
        yield b"".join(group)


def _superframes(packets: Iterable[bytes], most: int) -> Iterator[bytes]:
    """VP9 has no start codes, but eight frames may share a packet that ends in their sizes."""
    waiting: list[bytes] = []
    for packet in packets:
        frames = _frames_of(packet)
        if waiting and len(waiting) + len(frames) > min(most, _MOST_IN_A_SUPERFRAME):
            yield _superframe(waiting)
            waiting = []
        waiting += frames
    if waiting:
        yield _superframe(waiting)


def _frames_of(packet: bytes) -> list[bytes]:
    marker = packet[-1]
    count, width = (marker & 7) + 1, (marker >> 3 & 3) + 1
    index = packet[-2 - count * width :]
    if marker >> 5 != 6 or index[0] != marker:
        return [packet]
    sizes = [int.from_bytes(index[1 + n * width :][:width], "little") for n in range(count)]
    ends = itertools.accumulate(sizes, initial=0)
    return [packet[start:end] for start, end in itertools.pairwise(ends)]


def _superframe(frames: list[bytes]) -> bytes:
    marker = bytes([_FOUR_BYTE_SIZES | len(frames) - 1])
    sizes = (len(frame).to_bytes(4, "little") for frame in frames)
    return b"".join([*frames, marker, *sizes, marker])
