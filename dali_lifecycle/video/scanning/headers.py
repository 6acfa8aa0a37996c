"""The few fields of the codecs' headers that lie behind fields of varying length.

The order of the fields is that of each codec's specification. All functions raise `Malformed`.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .nal import Bits, split_units

_CHOSEN_BY_FRAME = 2
_VP9_RGB = 7
_H264_PLAIN_PROFILES = (66, 77, 88)
"""Their sequences state no format of colour."""


class _H264Sequence(NamedTuple):
    separate_planes: bool
    number_bits: int
    order_bits: int
    """0 where slices do not state their place in the order of display."""
    may_skip_numbers: bool
    may_have_fields: bool
    crops_the_corner: bool


def _read_h264_sequence(sequence: bytes) -> _H264Sequence:
    bits = Bits(sequence[1:2048].replace(b"\0\0\3", b"\0\0"))
    profile, separate_planes = bits.take(24) >> 16, False
    bits.skip_golombs(1)
    if profile not in _H264_PLAIN_PROFILES:
        is_444 = bits.golomb() == 3
        separate_planes = is_444 and bits.take(1) == 1
        bits.skip_golombs(2)  # The bit depths.
        for matrix in range((12 if is_444 else 8) if bits.take(2) & 1 else 0):
            _skip_h264_matrix(bits, 16 if matrix < 6 else 64)
    number_bits, order_kind = min(16, bits.golomb() + 4), bits.golomb()
    order_bits = min(16, bits.golomb() + 4) if order_kind == 0 else 0
    if order_kind == 1:
        bits.take(1)
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb())
    bits.skip_golombs(1)
    may_skip_numbers = bits.take(1) == 1
    bits.skip_golombs(2)  # The size.
    may_have_fields = not bits.take(1)
    bits.take(1 + may_have_fields)
    crops = _crops_the_corner(bits)
    return _H264Sequence(
        separate_planes, number_bits, order_bits, may_skip_numbers, may_have_fields, crops
    )


def h264_crops_the_corner(sequence: bytes) -> bool:
    """Whether a sequence crops at the top or the left."""
    return _read_h264_sequence(sequence).crops_the_corner


def h264_follows(sequence: bytes, reference: bytes, key: bytes) -> bool:
    """Whether a slice of an open key frame counts on from one of the last reference picture."""
    fields = _read_h264_sequence(sequence)

    def counts(unit: bytes) -> tuple[int, int]:
        bits = Bits(unit[1:32].replace(b"\0\0\3", b"\0\0"))
        bits.skip_golombs(3)
        bits.take(2 * fields.separate_planes)
        number = bits.take(fields.number_bits)
        if fields.may_have_fields:
            bits.take(bits.take(1))
        bits.skip_golombs(unit[0] & 0x1F == 5)
        return number, bits.take(fields.order_bits)

    (number, order), (key_number, key_order) = counts(reference), counts(key)
    # Both counts wrap around.
    is_next = fields.may_skip_numbers or (key_number - number) % (1 << fields.number_bits) == 1
    orders = 1 << fields.order_bits
    return is_next and (not fields.order_bits or 0 < (key_order - order) % orders <= orders // 2)


def _skip_h264_matrix(bits: Bits, size: int) -> None:
    """A matrix is a list of signed steps, which ends early where they lead to 0."""
    scale = 8
    for _ in range(size if bits.take(1) else 0):
        code = bits.golomb()
        scale += (code + 1) // 2 if code % 2 else -code // 2
        if scale % 256 == 0:
            return


def hevc_crops_the_corner(sequence: bytes) -> bool:
    bits = _hevc_bits(sequence)
    _skip_to_hevc_crop(bits)
    return _crops_the_corner(bits)


def _crops_the_corner(bits: Bits) -> bool:
    if not bits.take(1):
        return False
    left, _right, top = (bits.golomb() for _ in range(3))
    return bool(left or top)


def _skip_to_hevc_crop(sequence: Bits) -> bool:
    """Returns whether the planes of colour are coded separately."""
    layers = sequence.take(8) >> 1 & 7
    sequence.take(96)  # The profile and the level, and then those of each further layer.
    present = [sequence.take(2) for _ in range(8 if layers else 0)][:layers]
    sequence.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
    sequence.skip_golombs(1)
    separate_planes = sequence.golomb() == 3 and sequence.take(1) == 1
    sequence.skip_golombs(2)  # The size.
    return separate_planes


def hevc_distance(parameter_sets: bytes, first_slice: bytes, second_slice: bytes) -> int:
    """How many frames after the first picture the second is shown, by their order counts."""
    sets = {unit[0] >> 1: bytes(unit) for unit in split_units(parameter_sets, 0)}
    sequence, picture = (_hevc_bits(sets.get(kind, b"")) for kind in (33, 34))
    separate_planes = _skip_to_hevc_crop(sequence)
    sequence.skip_golombs(4 * sequence.take(1) + 2)  # Any cropping, and the bit depths.
    count_bits = min(16, sequence.golomb() + 4)
    picture.skip_golombs(2)
    has_output_flag, extra_bits = picture.take(2) & 1, picture.take(3)

    def order_count(unit: bytes) -> int:
        kind, bits = unit[0] >> 1, _hevc_bits(unit)
        if kind in (19, 20):  # A closed key frame.
            return 0
        bits.take(2 if kind >= 16 else 1)
        bits.skip_golombs(1)
        bits.take(extra_bits)
        bits.skip_golombs(1)
        bits.take(has_output_flag + 2 * separate_planes)
        return bits.take(count_bits)

    half: int = 2 ** (count_bits - 1)  # The counts wrap around.
    return (order_count(second_slice) - order_count(first_slice) + half) % (2 * half) - half


def _hevc_bits(unit: bytes) -> Bits:
    return Bits(unit[2:200].replace(b"\0\0\3", b"\0\0"))


def vp9_formats(packet: bytes) -> Iterator[tuple[int | None, int]]:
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


class Av1Sequence(NamedTuple):
    """What it takes to read the start of a frame's header."""

    header: bytes = b""
    is_understood: bool = False
    frame_id_bits: int = 0
    screen_tools: int = 0
    whole_pixel_motion: int = 0

    @classmethod
    def read(cls, header: bytes) -> "Av1Sequence":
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
def av1_frame_has_own_size(sequence: Av1Sequence, frame_header: bytes) -> bool:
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
