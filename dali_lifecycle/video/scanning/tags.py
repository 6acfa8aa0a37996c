"""What a video's pictures and its container say of its colours and its rotation."""

import struct

import av
from av.sidedata.sidedata import Type as SideDataType

from ..storage import StoredFile
from .container import NO_PROBING, kind_of, open_container
from .info import FLIP_X, FLIP_Y, TRANSPOSE
from .packets import ColourTags

_UNTAGGED = 2
_OPENING_DROPS_TAGS = int(av.__version__.split(".")[0]) < 18
"""There, the pictures that FFmpeg decodes on opening a file replace the container's colour tags."""
_COLORSPACES = {
    1: "bt709", 4: "fcc", 7: "smpte240m", 8: "YCgCo", 9: "bt2020",
    10: "BT.2020 constant luminance", 11: "SMPTE 2085", 12: "chroma-derived",
    13: "chroma-derived", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-R", 17: "YCgCo-R",
}  # fmt: skip


def tags_of(tagged: av.VideoFrame | av.VideoCodecContext) -> ColourTags:
    is_jpeg = tagged.format is not None and tagged.format.name.startswith("yuvj")
    matrix = _COLORSPACES.get(tagged.colorspace, "bt601")
    transfer = {16: "pq", 18: "hlg"}.get(tagged.color_trc, "")
    return matrix, tagged.color_range == 2 or is_jpeg, transfer


def frame_tags(frame: av.VideoFrame, container: ColourTags | None) -> ColourTags:
    """The container's tags count where the frame has none."""
    colorspace, full_range, transfer = tags_of(frame)
    if container is None:
        return colorspace, full_range, transfer
    if frame.colorspace == _UNTAGGED:
        colorspace, full_range = container[0], full_range or container[1]
    return colorspace, full_range, transfer or container[2]


def stream_tags(file: StoredFile, stream: av.VideoStream) -> ColourTags:
    """Before anything is decoded, which replaces them with the pictures' own."""
    context = stream.codec_context
    may_be_lost = _OPENING_DROPS_TAGS and context.codec.canonical_name in ("hevc", "vp9")
    if may_be_lost and context.colorspace == _UNTAGGED:
        return tags_in_container(file, stream) or tags_of(context)
    return tags_of(context)


def tags_in_container(file: StoredFile, stream: av.VideoStream) -> ColourTags | None:
    """None if this kind of container has no place for any."""
    if kind_of(stream) not in ("mov", "matroska"):
        return None
    with open_container(file, NO_PROBING) as undecoded:
        tagged = undecoded.streams[stream.index].codec_context
        assert isinstance(tagged, av.VideoCodecContext)
        return tags_of(tagged)


def frame_orientation(frame: av.VideoFrame) -> int:
    """The display matrix, to the nearest quarter turn."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return 0
    a, b, _, c, d = map(int, struct.unpack_from("5i", bytes(matrix)))
    if abs(b) > abs(a):
        return TRANSPOSE | FLIP_X * (c < 0) | FLIP_Y * (b < 0)
    return FLIP_X * (a < 0) | FLIP_Y * (d < 0)
