"""How a decoded picture's samples are stored, and what colours they stand for."""

import functools
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ..index.packets import PacketTable
from ..index.scan import colours_of
from .colour import RGB

_EXACT_BILINEAR = 0xC0002
"""The flags with which FFmpeg's scaler rounds accurately, and alike on every processor."""
_UNSPECIFIED = 2


class PictureFormat(NamedTuple):
    """Of a picture with three planes. The first five fields are the core's `Format`."""

    height: int
    width: int
    depth: int
    chroma_row_shift: int
    chroma_column_shift: int
    """Chroma has half as many columns as luma where this is 1."""
    colorspace: str
    full_range: bool


@functools.cache
def _planar(name: str) -> tuple[int, int, int] | None:
    """The depth and the two shifts, if a pixel format is three planes of whole numbers."""
    if not name.startswith(("yuv4", "yuvj4", "yuva4", "gbrp")) or "f" in name or "msb" in name:
        return None
    pixels = av.VideoFormat(name, 4, 4)
    if pixels.is_big_endian:
        return None
    rows, columns = (
        3 - side.bit_length() for side in (pixels.chroma_height(), pixels.chroma_width())
    )
    return pixels.components[0].bits, rows, columns


def format_of(table: PacketTable) -> PictureFormat | None:
    """The format of all of a video's pictures, if they have one and the core can take it."""
    info, name = table.info, table.facts.pixel_format
    if (layout := _planar(name)) is None:
        return None
    colorspace = RGB if name.startswith("gbr") else info.colorspace
    return PictureFormat(info.height, info.width, *layout, colorspace, info.full_range)


def planes_of(
    frame: av.VideoFrame, table: PacketTable, reformatter: VideoReformatter
) -> tuple[list[NDArray[Any]], PictureFormat]:
    """A frame of PyAV's as three planes, converted to such a format if it has another."""
    # A decoder that is given only packets does not see the colour tags in the container.
    steady = table.facts.pixel_format == frame.format.name
    colorspace, full_range = (
        (table.info.colorspace, table.info.full_range) if steady else colours_of(frame)
    )
    pixels = frame.format
    is_rgb = pixels.is_rgb or pixels.has_palette or len(pixels.components) < 3
    if _planar(pixels.name) is None:
        if not is_rgb:
            frame.colorspace = _UNSPECIFIED  # The scaler refuses some, even where it applies none.
        levels = "JPEG" if is_rgb or full_range else "MPEG"
        frame = reformatter.reformat(
            frame, format="gbrp" if is_rgb else "yuv444p", interpolation=_EXACT_BILINEAR,
            src_color_range=frame.color_range if is_rgb else levels, dst_color_range=levels,
            threads=1,
        )  # fmt: skip
    layout = _planar(frame.format.name)
    assert layout is not None
    kind = np.uint16 if layout[0] > 8 else np.uint8
    planes = [
        np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]
        for plane in frame.planes[:3]
    ]
    colorspace = RGB if is_rgb else colorspace
    return planes, PictureFormat(frame.height, frame.width, *layout, colorspace, full_range)
