"""H.264 and HEVC, whose packets are NAL units with lengths or start codes before them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .inspector import (
    LAYER_SHIFT,
    LEADING,
    OPEN,
    RASL,
    SPLICED,
    UNSURE,
    ZEROS,
    Bits,
    Inspector,
    Malformed,
)
from .packets import DROPPABLE, KEY

START_CODE = b"\0\0\0\1"

_ERASURE = re.compile(ZEROS + b"[^\0\1]")
_MOST_PARAMETER_SETS = 300
_CROPPED_CORNER = "cropped at the top or the left"
"""NVDEC's parser ignores such a crop."""
_H264_IDR, _H264_SEI, _H264_SPS, _H264_PPS = 5, 6, 7, 8
_HEVC_CRA, _HEVC_VPS, _HEVC_SPS, _HEVC_PPS, _HEVC_END_OF_SEQUENCE = 21, 32, 33, 34, 36
_H264_GPU_PROFILES = (66, 77, 100)
"""Baseline, Main and High."""
_H264_OTHER_PROFILES = {88: "Extended", 110: "High 10", 122: "High 4:2:2", 244: "High 4:4:4"}
_H264_444 = bytes([244])
_H264_BUFFER_BLOCKS = {
    11: 900, 12: 2376, 13: 2376, 20: 2376, 21: 4752, 22: 8100, 30: 8100, 31: 18000, 32: 20480,
    40: 32768, 41: 32768, 42: 34816, 50: 110400, 51: 184320, 52: 184320,
}  # fmt: skip
"""By level, the macroblocks that the decoded picture buffer holds."""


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


def _read_record(record: bytes, is_h264: bool) -> tuple[int, list[bytes]]:
    """From avcC, hvcC or bare units: the size of the length fields, and the parameter sets."""
    if record[:1] != b"\1" or len(record) < (7 if is_h264 else 23):
        return 0, [bytes(unit) for unit in split_units(record, 0)]
    at = 5 if is_h264 else 23

    def number(size: int) -> int:
        nonlocal at
        at += size
        return int.from_bytes(record[at - size : at], "big")

    def units(count: int) -> Iterator[bytes]:
        for _ in range(count):
            if size := min(number(2), max(0, len(record) - at)):
                yield number(size).to_bytes(size, "big")

    if is_h264:
        return (record[4] & 3) + 1, [*units(number(1) & 0x1F), *units(number(1))]
    # Each array of units starts with a byte for their type, and two for their count.
    sets = [unit for _ in range(record[22]) for unit in units(number(3) & 0xFFFF)]
    return (record[21] & 3) + 1, sets


def _payload(data: bytes) -> Bits:
    """Without the bytes that keep a start code from occurring in it."""
    return Bits(data.replace(b"\0\0\3", b"\0\0"))


def _crops_the_corner(sps: Bits) -> bool:
    if not sps.take(1):
        return False
    left, _right, top = (sps.golomb() for _ in range(3))
    return bool(left or top)


class _NalInspector(Inspector):
    def __init__(self, extradata: bytes) -> None:
        self._is_h264 = isinstance(self, H264)
        self._all_sets: set[bytes] = set()
        self._sps = b""
        """The one that came last."""
        super().__init__(extradata)

    def configure(self, extradata: bytes) -> None:
        self.length_bytes, self._configured = _read_record(extradata, self._is_h264)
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
        return ZEROS in data or any(b"\0\0\0" in unit.rstrip(b"\0") for unit in self._slices(data))

    def is_erased(self, data: bytes) -> bool:
        """Padding may end in a start code, and some cameras append a few numbers of their own."""
        return any(_ERASURE.search(unit.rstrip(b"\0")) for unit in self._slices(data))

    def _slices(self, data: bytes) -> Iterator[bytes]:
        for unit in self._units(data):
            if unit[0] & 0x1F <= _H264_IDR if self._is_h264 else unit[0] >> 1 < _HEVC_VPS:
                yield unit

    def _cpu_reason_of(self, parameter_set: bytes) -> str:
        raise NotImplementedError

    def _units(self, data: bytes) -> Iterator[bytes]:
        units = split_units(data, self.length_bytes)
        if not units or any(unit[0] & 0x80 for unit in units):
            raise Malformed
        return map(bytes, units)

    def _is_sps(self, unit: bytes) -> bool:
        return unit[0] & 0x1F == _H264_SPS if self._is_h264 else unit[0] >> 1 == _HEVC_SPS

    def _remember(self, sets: list[bytes]) -> None:
        """Some streams send their parameter sets once, so a later start has to repeat them."""
        new_sps = any(map(self._is_sps, sets))
        if new_sps or len(self._in_band) > _MOST_PARAMETER_SETS:
            self._in_band = dict.fromkeys(list(self._in_band)[: 0 if new_sps else 3])
        for unit in sets:
            self._in_band.pop(unit, None)
            self._in_band[unit] = None
        units = [*self._configured, *self._in_band]
        self._all_sets.update(units)
        self._sps = next(filter(self._is_sps, sets or units), self._sps)
        self.preamble = b"".join(START_CODE + unit for unit in units)


class H264(_NalInspector):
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
            and self._sps in self.formats
            and self._sps[1:2] != _H264_444
        ):
            if not data[length] >> 5:
                return DROPPABLE
            self._reference = data[length : length + 32]
            return 0
        slices, sets, recovers = [], [], False
        for unit in self._units(data):
            kind = unit[0] & 0x1F
            if 1 <= kind <= _H264_IDR:
                slices.append(unit)
            elif kind == _H264_SEI:
                recovers |= _recovers_at_once(unit)
                self._x264_version = _x264_version(unit) or self._x264_version
            elif kind in (_H264_SPS, _H264_PPS):
                sets.append(unit)
        if sets:
            self._remember(sets)
        if not slices:
            return UNSURE
        self.formats.add(self._sps)
        # An old x264 wrote 4:4:4 wrongly. FFmpeg allows for that if it is told the version.
        if self._sps[1:2] == _H264_444 and not self.preamble.endswith(self._x264_version):
            self.preamble += self._x264_version
        reference = self._reference
        if slices[0][0] >> 5:
            self._reference = slices[0]
        if slices[0][0] & 0x1F == _H264_IDR:
            return KEY
        # The two ways to write "the first macroblock, of an I slice".
        if recovers and (slices[0][1] == 0x88 or slices[0][1] >> 4 == 0xB):
            with suppress(Malformed):
                if reference and not _H264Sps.read(self._sps).follows(reference, slices[0]):
                    return KEY | OPEN | SPLICED
            return KEY | OPEN
        return 0 if sets or any(unit[0] >> 5 for unit in slices) else DROPPABLE

    def _cpu_reason_of(self, parameter_set: bytes) -> str:
        bits = Bits(parameter_set[1:16])
        if self._is_sps(parameter_set):
            if (profile := bits.take(8)) not in _H264_GPU_PROFILES:
                return f"H.264 profile {_H264_OTHER_PROFILES.get(profile, profile)}"
            if (sps := _H264Sps.read(parameter_set)).chroma_format != 1:
                return "H.264 without colour"
            return _CROPPED_CORNER if sps.crops_the_corner else ""
        if parameter_set[0] & 0x1F != _H264_PPS:
            return ""
        bits.skip_golombs(2)
        bits.take(2)
        return "H.264 with slice groups" if bits.golomb() else ""

    def references(self, width: int, height: int) -> int:
        level = re.search(rb"(?s)\x00\x00\x00\x01[\x27\x47\x67]..(.)", self.preamble)
        blocks = -(-width // 16) * -(-height // 16)
        room = _H264_BUFFER_BLOCKS.get(level[1][0] if level else 0, 16 * blocks)
        return max(2, min(16, room // blocks))


class _H264Sps(NamedTuple):
    chroma_format: int
    separate_planes: bool
    frame_num_bits: int
    poc_bits: int
    """0 where slices do not state their picture order count."""
    allows_gaps: bool
    allows_fields: bool
    crops_the_corner: bool

    @classmethod
    def read(cls, unit: bytes) -> "_H264Sps":
        bits = _payload(unit[1:2048])
        profile, chroma, planes = bits.take(24) >> 16, 1, False
        bits.skip_golombs(1)
        if profile not in (66, 77, 88):  # Baseline, Main and Extended are always 4:2:0.
            chroma = bits.golomb()
            planes = chroma == 3 and bits.take(1) == 1
            bits.skip_golombs(2)  # The bit depths.
            for matrix in range((12 if chroma == 3 else 8) if bits.take(2) & 1 else 0):
                _skip_scaling_matrix(bits, 16 if matrix < 6 else 64)
        frame_num_bits, poc_type = min(16, bits.golomb() + 4), bits.golomb()
        poc_bits = min(16, bits.golomb() + 4) if poc_type == 0 else 0
        if poc_type == 1:
            bits.take(1)
            bits.skip_golombs(2)
            bits.skip_golombs(bits.golomb())
        bits.skip_golombs(1)
        gaps = bits.take(1) == 1
        bits.skip_golombs(2)  # The size.
        fields = not bits.take(1)
        bits.take(1 + fields)
        return cls(chroma, planes, frame_num_bits, poc_bits, gaps, fields, _crops_the_corner(bits))

    def follows(self, reference: bytes, key: bytes) -> bool:
        """Whether a slice of an open key frame counts on from one of the last reference picture."""
        (number, poc), (key_number, key_poc) = self._counts(reference), self._counts(key)
        # Both counts wrap around.
        is_next = self.allows_gaps or (key_number - number) % (1 << self.frame_num_bits) == 1
        pocs = 1 << self.poc_bits
        return is_next and (not self.poc_bits or 0 < (key_poc - poc) % pocs <= pocs // 2)

    def _counts(self, unit: bytes) -> tuple[int, int]:
        """A slice's frame number and picture order count."""
        bits = _payload(unit[1:32])
        bits.skip_golombs(3)
        bits.take(2 * self.separate_planes)
        number = bits.take(self.frame_num_bits)
        if self.allows_fields:
            bits.take(bits.take(1))
        bits.skip_golombs(unit[0] & 0x1F == _H264_IDR)
        return number, bits.take(self.poc_bits)


def _skip_scaling_matrix(bits: Bits, size: int) -> None:
    """A matrix is a list of signed steps, which ends early where they lead to 0."""
    scale = 8
    for _ in range(size if bits.take(1) else 0):
        code = bits.golomb()
        scale += (code + 1) // 2 if code % 2 else -code // 2
        if scale % 256 == 0:
            return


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


def idr_headers(packet: bytes, length_bytes: int) -> bytes:
    """An H.264 packet as far as its first slice's header. Raises `Malformed` unless it is IDR."""
    units = split_units(packet, length_bytes)
    first = next((n for n, unit in enumerate(units) if 1 <= unit[0] & 0x1F <= _H264_IDR), None)
    if first is None or units[first][0] & 0x1F != _H264_IDR:
        raise Malformed
    kept = [*units[:first], units[first][:64]]
    return b"".join(len(unit).to_bytes(length_bytes, "big") + unit for unit in kept)


class Hevc(_NalInspector):
    _previous = b""
    """The first slice of the picture before this one."""

    def flags(self, data: bytes, marked_key: bool) -> int:
        units = [(unit[0] >> 1, unit) for unit in self._units(data)]
        sets = [unit for kind, unit in units if _HEVC_VPS <= kind <= _HEVC_PPS]
        if sets:
            self._remember(sets)
        self.poc_step = None
        kind, first = next(((kind, unit) for kind, unit in units if kind < _HEVC_VPS), (0, b""))
        if not first:
            return UNSURE
        self.formats.add(self._sps)
        previous, self._previous = self._previous, first
        if kind == _HEVC_CRA and previous:
            with suppress(Malformed):
                self.poc_step = self._poc_step(previous, first)
        # A broken link, or the end of a sequence, makes the decoder pass over leading pictures.
        ends = any(other == _HEVC_END_OF_SEQUENCE for other, _ in units)
        flags = UNSURE if kind == 16 or ends else 0
        if 16 <= kind <= _HEVC_CRA:  # BLA, IDR or CRA.
            return flags | KEY
        flags |= LEADING if 6 <= kind <= 9 else 0
        flags |= RASL if kind in (8, 9) else 0
        flags |= DROPPABLE if kind % 2 == 0 and not sets else 0
        return flags | max(0, (first[1] & 7) - 1) << LAYER_SHIFT

    def _cpu_reason_of(self, parameter_set: bytes) -> str:
        if not self._is_sps(parameter_set):
            return ""
        if Bits(parameter_set[3:4]).take(8) & 0x1F not in (1, 2):
            return "HEVC profile other than Main and Main 10"
        return _CROPPED_CORNER if _crops_the_corner(_hevc_sps_at_crop(parameter_set)[0]) else ""

    def _poc_step(self, first_slice: bytes, second_slice: bytes) -> int:
        sets = {unit[0] >> 1: bytes(unit) for unit in split_units(self.preamble, 0)}
        sps, separate_planes = _hevc_sps_at_crop(sets.get(_HEVC_SPS, b""))
        sps.skip_golombs(4 * sps.take(1) + 2)  # Any cropping, and the bit depths.
        poc_bits = min(16, sps.golomb() + 4)
        pps = _payload(sets.get(_HEVC_PPS, b"")[2:200])
        pps.skip_golombs(2)
        has_output_flag, extra_bits = pps.take(2) & 1, pps.take(3)

        def poc(unit: bytes) -> int:
            kind, bits = unit[0] >> 1, _payload(unit[2:200])
            if kind in (19, 20):  # IDR.
                return 0
            bits.take(2 if kind >= 16 else 1)
            bits.skip_golombs(1)
            bits.take(extra_bits)
            bits.skip_golombs(1)
            bits.take(has_output_flag + 2 * separate_planes)
            return bits.take(poc_bits)

        half = 1 << poc_bits - 1  # The counts wrap around.
        return (poc(second_slice) - poc(first_slice) + half) % (2 * half) - half


def _hevc_sps_at_crop(unit: bytes) -> tuple[Bits, bool]:
    """The fields from the crop on, and whether the planes of colour are coded separately."""
    sps = _payload(unit[2:200])
    layers = sps.take(8) >> 1 & 7
    sps.take(96)  # The profile and the level, and then those of each further layer.
    present = [sps.take(2) for _ in range(8 if layers else 0)][:layers]
    sps.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
    sps.skip_golombs(1)
    separate_planes = sps.golomb() == 3 and sps.take(1) == 1
    sps.skip_golombs(2)  # The size.
    return sps, separate_planes
