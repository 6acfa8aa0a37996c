"""The inspector of each codec. Those of H.264 and HEVC are in nal.py."""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .inspector import UNSURE, Bits, Inspector, Malformed
from .nal import H264, Hevc
from .packets import DROPPABLE, KEY

VOP = b"\0\0\1\xb6"
"""The start of an MPEG-4 picture. The next two bits are 0, 1 or 2 for I, P or B."""

_VP9_RGB = 7
_CHOSEN_BY_FRAME = 2
_OBU_SEQUENCE, _OBU_DELIMITER, _OBU_FRAME_HEADER, _OBU_METADATA, _OBU_FRAME = 1, 2, 3, 5, 6


class _Vp8(Inspector):
    most_references = 4

    def flags(self, data: bytes, marked_key: bool) -> int:
        if data[0] & 1:
            return 0
        self.formats.add(data[3:10])
        return KEY


class _Vp9(Inspector):
    _colours = 0

    def flags(self, data: bytes, marked_key: bool) -> int:
        if data[0] >> 6 != 2:
            raise Malformed
        # Profile 3 has one more bit before "repeats a frame", "is no key frame" and "is shown".
        bits = data[0] << (data[0] >> 4 & 3 == 3)
        if bits & 8:
            return 0
        several = data[-1] >> 5 == 6
        # Most packets are one plain frame of profile 0, with the size of its first reference.
        if data[0] == 0x86 and not several and len(data) > 3 and data[3] & 2:
            return 0
        for colours, size in _vp9_formats(data):
            self._colours = self._colours if colours is None else colours
            self.formats.add((self._colours, size))
        return (0 if bits & 2 or several else UNSURE) | (0 if bits & 4 else KEY)


def _vp9_formats(packet: bytes) -> Iterator[tuple[int | None, int]]:
    """The colour fields, if any, and the size of each frame that does not copy another's size."""
    for start in _vp9_frame_starts(packet):
        bits = Bits(packet[start : start + 12])
        profile = bits.take(4) & 3  # Its two bits are swapped: 2 is profile 1.
        flags = bits.take(5 if profile == 3 else 4)
        repeats, is_inter, is_shown, is_resilient = flags & 8, flags & 4, flags & 2, flags & 1
        if repeats:
            continue
        intra_only = is_inter and not is_shown and bits.take(1)
        bits.take(2 if is_inter and not is_resilient else 0)
        colours = None
        if is_inter and not intra_only:
            if bits.take(23) & 7:  # After the references, a flag for each whose size is copied.
                continue
        else:
            bits.take(24)
            if profile or not intra_only:
                colours = bits.take(4 if profile & 1 else 3)  # The depth, and the matrix.
                rest = 1 if colours & 7 == _VP9_RGB else 4 if profile & 2 else 1
                colours = (profile << 4 | colours) << 4 | bits.take(rest)
            bits.take(8 if intra_only else 0)
        yield colours, bits.take(32)


def _vp9_frame_starts(packet: bytes) -> list[int]:
    """A packet of several frames ends in a list of their sizes, between two equal marks."""
    mark, starts = packet[-1], [0]
    width = (mark >> 3 & 3) + 1
    sizes = packet[-2 - width * ((mark & 7) + 1) :]
    if mark >> 5 == 6 and sizes[0] == mark:
        for at in range(1, len(sizes) - 1 - width, width):
            starts.append(starts[-1] + int.from_bytes(sizes[at : at + width], "little"))
    return starts


class _Av1Sequence(NamedTuple):
    """What it takes to read the start of a frame's header."""

    header: bytes = b""
    is_understood: bool = False
    frame_id_bits: int = 0
    screen_tools: int = 0
    whole_pixel_motion: int = 0

    @classmethod
    def read(cls, header: bytes) -> "_Av1Sequence":
        bits = Bits(header[:128])
        if bits.take(5) & 1:  # One still picture.
            return cls(header)
        if bits.take(1):  # Timing, which may end in a decoder model. Few encoders write one.
            bits.take(64)
            bits.skip_golombs(bits.take(1))
            if bits.take(1):
                return cls(header)
        has_delays = bits.take(1)
        for _ in range(bits.take(5) + 1):  # The operating points.
            bits.take(1 if bits.take(17) & 31 > 7 else 0)
            bits.take(4 if has_delays and bits.take(1) else 0)
        bits.take(bits.take(4) + bits.take(4) + 2)  # The largest size.
        frame_id_bits = bits.take(4) + bits.take(3) + 3 if bits.take(1) else 0
        bits.take(2 * (bits.take(8) & 1))  # Coding tools.
        screen_tools = _CHOSEN_BY_FRAME if bits.take(1) else bits.take(1)
        motion = _CHOSEN_BY_FRAME if not screen_tools or bits.take(1) else bits.take(1)
        return cls(header, True, frame_id_bits, screen_tools, motion)


@functools.lru_cache(4096)
def _has_own_size(sequence: _Av1Sequence, frame_header: bytes) -> bool:
    """Whether a frame states a size in place of the sequence's."""
    bits = Bits(frame_header)
    if not sequence.is_understood or bits.take(1):  # The bit says that it repeats a frame.
        return False
    kind, is_shown = bits.take(2), bits.take(1)
    if kind == 3:  # A frame for switching between streams.
        return True
    bits.take(3 if not is_shown else 2 if kind else 1)
    screen_tools = (
        bits.take(1) if sequence.screen_tools == _CHOSEN_BY_FRAME else sequence.screen_tools
    )
    bits.take(1 if screen_tools and sequence.whole_pixel_motion == _CHOSEN_BY_FRAME else 0)
    bits.take(sequence.frame_id_bits)
    return bool(bits.take(1))


class _Av1(Inspector):
    def configure(self, extradata: bytes) -> None:
        self._sequence = extradata[4:] if extradata[:1] == b"\x81" else extradata
        self._fields = _Av1Sequence()
        with suppress(Malformed, IndexError):
            self.flags(self._sequence, False)

    def flags(self, data: bytes, marked_key: bool) -> int:
        self.preamble, at, only_headers = self._sequence, 0, True
        while at < len(data):
            start, kind, sized = at, data[at] >> 3 & 15, data[at] & 2
            at += 1 + (data[at] >> 2 & 1)
            size = 0 if sized else len(data) - at
            for shift in range(0, 56 * bool(sized), 7):
                size |= (data[at] & 0x7F) << shift
                at += 1
                if data[at - 1] < 0x80:
                    break
            if data[start] & 0x80 or at + size > len(data):
                raise Malformed
            only_headers &= kind in (_OBU_SEQUENCE, _OBU_DELIMITER, _OBU_METADATA)
            if kind == _OBU_SEQUENCE:
                self._sequence, self.preamble = data[start : at + size], b""
                self._fields = _Av1Sequence.read(data[at : at + size])
            elif kind in (_OBU_FRAME_HEADER, _OBU_FRAME):
                self.formats.add(self._fields.header)
                # Two bytes usually hold the answer, and so few are seen again and again.
                fields = data[at : at + (5 if self._fields.frame_id_bits else 2)]
                resized = _has_own_size(self._fields, fields)
                # Not a repeat, of type "key", and shown.
                return (KEY if data[at] >> 4 == 1 else 0) | (UNSURE if resized else 0)
            at += size
        if not only_headers:
            raise Malformed
        return UNSURE


class _Mpeg4(Inspector):
    most_references = 2

    def configure(self, extradata: bytes) -> None:
        self.preamble = without_packed_mark(extradata)

    def flags(self, data: bytes, marked_key: bool) -> int:
        start = data.find(VOP)
        headers = data if start < 0 else data[:start]
        if re.search(rb"\x00\x00\x01[\x20-\x2f]", headers):
            self.preamble = without_packed_mark(headers.partition(b"\0\0\1\xb3")[0])
        return DROPPABLE if start < 0 else (KEY, 0, DROPPABLE, 0)[data[start + 4] >> 6]


def without_packed_mark(data: bytes) -> bytes:
    """DivX's tag announces two pictures in one packet, and decoders are given them one by one."""
    return re.sub(rb"(\x00\x00\x01\xb2DivX\d+(?:b|Build)\d+)p", rb"\1 ", data)


class _Mpeg2(Inspector):
    most_references = 2

    def configure(self, extradata: bytes) -> None:
        self.preamble = extradata

    def flags(self, data: bytes, marked_key: bool) -> int:
        start = data.find(b"\0\0\1\0")
        if start < 0 and b"\0\0\1\2" in data:  # Slices that have lost their picture's header.
            raise Malformed
        if start < 0:
            return 0
        if (sequence := data.find(b"\0\0\1\xb3", 0, start)) >= 0:
            self.preamble = data[sequence:start].partition(b"\0\0\1\xb8")[0]
        return {1: KEY if self.preamble else 0, 3: DROPPABLE}.get(data[start + 5] >> 3 & 7, 0)


INSPECTORS: dict[str, type[Inspector]] = {
    "h264": H264, "hevc": Hevc, "vp8": _Vp8, "vp9": _Vp9, "av1": _Av1, "mpeg4": _Mpeg4,
    "mpeg2video": _Mpeg2,
}  # fmt: skip
