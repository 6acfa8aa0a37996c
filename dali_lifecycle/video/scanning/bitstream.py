"""What a packet's own headers say of it. Containers' flags can be wrong, so they are not asked."""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress

from .headers import (
    Av1Sequence,
    av1_frame_has_own_size,
    h264_crops_the_corner,
    h264_follows,
    hevc_crops_the_corner,
    hevc_distance,
    vp9_formats,
)
from .nal import START_CODE, Bits, Malformed, read_configuration, split_units
from .packets import DROPPABLE, KEY

# These flags serve the scan, and are not stored.
OPEN = 16
"""A key frame after which some pictures may still depend on earlier ones."""
SKIPPED_AT_START = 32
"""An HEVC picture that cannot be decoded after a start at the key frame before it."""
UNSURE = 64
"""Only decoding tells which pictures come out here, or at what size."""
SPLICED = 128
"""An open H.264 key frame that does not go on from the pictures before it."""
LEADING = 256
"""An HEVC picture that is shown before the key frame that it follows."""
LAYER_SHIFT = 9
"""HEVC's temporal layer is kept above the flags."""

VOP = b"\0\0\1\xb6"
"""The start of an MPEG-4 picture. The next two bits are 0, 1 or 2 for I, P or B."""

_ZEROS = bytes(64)
_MOST_PARAMETER_SETS = 300
_CROPPED_CORNER = "cropped at the top or the left"
"""NVDEC's parser ignores such a crop."""
_H264_GPU_PROFILES = (66, 77, 100)
"""Baseline, Main and High."""
_H264_OTHER_PROFILES = {88: "Extended", 110: "High 10", 122: "High 4:2:2", 244: "High 4:4:4"}
_H264_444 = bytes([244])
_H264_BUFFER_BLOCKS = {
    11: 900, 12: 2376, 13: 2376, 20: 2376, 21: 4752, 22: 8100, 30: 8100, 31: 18000, 32: 20480,
    40: 32768, 41: 32768, 42: 34816, 50: 110400, 51: 184320, 52: 184320,
}  # fmt: skip


class Inspector:
    """Goes through one stream's packets. This one is for codecs whose headers are not read."""

    def __init__(self, extradata: bytes) -> None:
        self.preamble = b""
        """What a decoder must be given before the packet that was inspected last."""
        self.length_bytes = 0
        self.formats: set[Hashable] = set()
        """The different headers that state a frame size and a pixel format."""
        self.distance: int | None = None
        """For an open HEVC key frame: by its header, how many frames after the packet before it."""
        self.configure(extradata)

    def configure(self, extradata: bytes) -> None:
        """Take the stream's extra data, at the start or when the container replaces it."""

    def flags(self, data: bytes, marked_key: bool) -> int:
        """Raises `Malformed` or `IndexError` for a packet that cannot be one of this codec."""
        return KEY if marked_key else 0

    def is_zeroed(self, data: bytes) -> bool:
        """Whether a packet has a run of zeros, as an interrupted download leaves."""
        return _ZEROS in data

    def references(self, width: int, height: int) -> int:
        return 8

    def cpu_reason(self) -> str:
        """What the headers name that NVDEC does not decode exactly as FFmpeg does."""
        return ""


class _UnitInspector(Inspector):
    """H.264 and HEVC."""

    codec: str

    def __init__(self, extradata: bytes) -> None:
        self._all_sets: set[bytes] = set()
        self._sequence = b""
        """The sequence parameter set that came last."""
        super().__init__(extradata)

    def configure(self, extradata: bytes) -> None:
        self.length_bytes, self._configured = read_configuration(self.codec, extradata)
        self._in_band: dict[bytes, None] = {}
        self._remember([])

    def cpu_reason(self) -> str:
        try:
            return next(filter(None, map(self._cpu_reason_of, sorted(self._all_sets))), "")
        except Malformed:
            return "unreadable parameter sets"

    def is_zeroed(self, data: bytes) -> bool:
        """No slice may hold three zeros in a row. A unit's length and its padding may."""
        if data.find(b"\0\0\0", self.length_bytes) < 0:
            return False
        return _ZEROS in data or any(
            b"\0\0\0" in unit.rstrip(b"\0")
            for unit in self._units(data)
            if (unit[0] & 0x1F <= 5 if self.codec == "h264" else unit[0] >> 1 < 32)
        )

    def _cpu_reason_of(self, parameter_set: bytes) -> str:
        raise NotImplementedError

    def _units(self, data: bytes) -> Iterator[bytes]:
        units = split_units(data, self.length_bytes)
        if not units or any(unit[0] & 0x80 for unit in units):
            raise Malformed
        return map(bytes, units)

    def _is_sequence(self, unit: bytes) -> bool:
        return unit[0] & 0x1F == 7 if self.codec == "h264" else unit[0] >> 1 == 33

    def _remember(self, sets: list[bytes]) -> None:
        """Some streams send their parameter sets once, so a later start has to repeat them."""
        new_sequence = any(map(self._is_sequence, sets))
        if new_sequence or len(self._in_band) > _MOST_PARAMETER_SETS:
            self._in_band = dict.fromkeys(list(self._in_band)[: 0 if new_sequence else 3])
        for unit in sets:
            self._in_band.pop(unit, None)
            self._in_band[unit] = None
        units = [*self._configured, *self._in_band]
        self._all_sets.update(units)
        self._sequence = next(filter(self._is_sequence, sets or units), self._sequence)
        self.preamble = b"".join(START_CODE + unit for unit in units)


class _H264(_UnitInspector):
    codec = "h264"
    _x264_version = b""
    _reference = b""
    """The start of a slice of the last picture on which others may depend."""

    def flags(self, data: bytes, marked_key: bool) -> int:
        # Most packets are one slice of an ordinary picture, with the headers of the one before.
        length = self.length_bytes
        whole = length and int.from_bytes(data[:length], "big") == len(data) - length
        if (
            whole
            and data[length] & 0x9F == 1
            and self._sequence in self.formats
            and self._sequence[1:2] != _H264_444
        ):
            if not data[length] >> 5:
                return DROPPABLE
            self._reference = data[length : length + 32]
            return 0
        slices, sets, recovers = [], [], False
        for unit in self._units(data):
            kind = unit[0] & 0x1F
            if 1 <= kind <= 5:
                slices.append(unit)
            elif kind == 6:
                recovers |= _recovers_at_once(unit)
                self._x264_version = _x264_version(unit) or self._x264_version
            elif kind in (7, 8):
                sets.append(unit)
        if sets:
            self._remember(sets)
        if not slices:
            return UNSURE
        self.formats.add(self._sequence)
        # An old x264 wrote 4:4:4 wrongly. FFmpeg allows for that if it is told the version.
        if self._sequence[1:2] == _H264_444 and not self.preamble.endswith(self._x264_version):
            self.preamble += self._x264_version
        reference = self._reference
        if slices[0][0] >> 5:
            self._reference = slices[0]
        if slices[0][0] & 0x1F == 5:
            return KEY
        # The two ways to write "the first macroblock, of an I slice".
        if recovers and (slices[0][1] == 0x88 or slices[0][1] >> 4 == 0xB):
            with suppress(Malformed):
                if reference and not h264_follows(self._sequence, reference, slices[0]):
                    return KEY | OPEN | SPLICED
            return KEY | OPEN
        return 0 if sets or any(unit[0] >> 5 for unit in slices) else DROPPABLE

    def _cpu_reason_of(self, parameter_set: bytes) -> str:
        kind, bits = parameter_set[0] & 0x1F, Bits(parameter_set[1:16])
        if kind == 7:
            profile = bits.take(24) >> 16
            bits.skip_golombs(1)
            if profile not in _H264_GPU_PROFILES:
                return f"H.264 profile {_H264_OTHER_PROFILES.get(profile, profile)}"
            if profile == 100 and bits.golomb() != 1:
                return "H.264 without colour"
            if h264_crops_the_corner(parameter_set):
                return _CROPPED_CORNER
        elif kind == 8:
            bits.skip_golombs(2)
            bits.take(2)
            if bits.golomb():
                return "H.264 with slice groups"
        return ""

    def references(self, width: int, height: int) -> int:
        sequence = re.search(rb"\x00\x00\x00\x01[\x27\x47\x67]..(.)", self.preamble, re.DOTALL)
        blocks = -(-width // 16) * -(-height // 16)
        room = _H264_BUFFER_BLOCKS.get(sequence[1][0] if sequence else 0, 16 * blocks)
        return max(2, min(16, room // blocks))


def _x264_version(unit: bytes) -> bytes:
    """If an SEI unit has x264's long list of settings, a short one that has only its version."""
    found = re.search(rb"(?s).{16}x264 - core \d{1,9}", unit)
    return b"%b\6\5%c%b \x80" % (START_CODE, len(found[0]) + 1, found[0]) if found else b""


def _recovers_at_once(unit: bytes) -> bool:
    """Whether an SEI unit has a recovery point whose count of frames is 0."""
    unit, at = unit.replace(b"\0\0\3", b"\0\0"), 1
    while header := re.match(rb"(\xff*.)(\xff*.)(.)", unit[at:], re.DOTALL):
        if sum(header[1]) == 6:
            return header[3][0] >= 0x80
        at += header.start(3) + sum(header[2])
    return False


class _Hevc(_UnitInspector):
    codec = "hevc"
    _previous = b""
    """The first slice of the picture before this one."""

    def flags(self, data: bytes, marked_key: bool) -> int:
        units = [(unit[0] >> 1, unit) for unit in self._units(data)]
        sets = [unit for kind, unit in units if 32 <= kind <= 34]
        if sets:
            self._remember(sets)
        self.distance = None
        kind, first = next(((kind, unit) for kind, unit in units if kind < 32), (0, b""))
        if not first:
            return UNSURE
        self.formats.add(self._sequence)
        previous, self._previous = self._previous, first
        if kind == 21 and previous:
            with suppress(Malformed):
                self.distance = hevc_distance(self.preamble, previous, first)
        # A broken link, or the end of a sequence, makes the decoder pass over leading pictures.
        flags = UNSURE if kind == 16 or any(other == 36 for other, _ in units) else 0
        if 16 <= kind <= 21:
            return flags | KEY
        flags |= LEADING if 6 <= kind <= 9 else 0
        flags |= SKIPPED_AT_START if kind in (8, 9) else 0
        flags |= DROPPABLE if kind % 2 == 0 and not sets else 0
        return flags | max(0, (first[1] & 7) - 1) << LAYER_SHIFT

    def _cpu_reason_of(self, parameter_set: bytes) -> str:
        if not self._is_sequence(parameter_set):
            return ""
        if Bits(parameter_set[3:4]).take(8) & 0x1F not in (1, 2):
            return "HEVC profile other than Main and Main 10"
        return _CROPPED_CORNER if hevc_crops_the_corner(parameter_set) else ""


class _Vp8(Inspector):
    def flags(self, data: bytes, marked_key: bool) -> int:
        if data[0] & 1:
            return 0
        self.formats.add(data[3:10])
        return KEY

    def references(self, width: int, height: int) -> int:
        return 4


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
        for colours, size in vp9_formats(data):
            self._colours = self._colours if colours is None else colours
            self.formats.add((self._colours, size))
        return (0 if bits & 2 or several else UNSURE) | (0 if bits & 4 else KEY)


class _Av1(Inspector):
    def configure(self, extradata: bytes) -> None:
        self._sequence = extradata[4:] if extradata[:1] == b"\x81" else extradata
        self._fields = Av1Sequence()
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
            only_headers &= kind in (1, 2, 5)
            if kind == 1:
                self._sequence, self.preamble = data[start : at + size], b""
                self._fields = Av1Sequence.read(data[at : at + size])
            elif kind in (3, 6):
                self.formats.add(self._fields.header)
                # Two bytes usually hold the answer, and so few are seen again and again.
                fields = data[at : at + (5 if self._fields.frame_id_bits else 2)]
                resized = av1_frame_has_own_size(self._fields, fields)
                # Not a repeat, of type "key", and shown.
                return (KEY if data[at] >> 4 == 1 else 0) | (UNSURE if resized else 0)
            at += size
        if not only_headers:
            raise Malformed
        return UNSURE


class _Mpeg4(Inspector):
    def configure(self, extradata: bytes) -> None:
        self.preamble = without_packed_mark(extradata)

    def flags(self, data: bytes, marked_key: bool) -> int:
        start = data.find(VOP)
        headers = data if start < 0 else data[:start]
        if re.search(rb"\x00\x00\x01[\x20-\x2f]", headers):
            self.preamble = without_packed_mark(headers.partition(b"\0\0\1\xb3")[0])
        return DROPPABLE if start < 0 else (KEY, 0, DROPPABLE, 0)[data[start + 4] >> 6]

    def references(self, width: int, height: int) -> int:
        return 2


def without_packed_mark(data: bytes) -> bytes:
    """DivX's tag announces two pictures in one packet, and decoders are given them one by one."""
    return re.sub(rb"(\x00\x00\x01\xb2DivX\d+(?:b|Build)\d+)p", rb"\1 ", data)


class _Mpeg2(Inspector):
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

    def references(self, width: int, height: int) -> int:
        return 2


INSPECTORS: dict[str, type[Inspector]] = {
    "h264": _H264, "hevc": _Hevc, "vp8": _Vp8, "vp9": _Vp9, "av1": _Av1, "mpeg4": _Mpeg4,
    "mpeg2video": _Mpeg2,
}  # fmt: skip
