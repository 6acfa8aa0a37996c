"""How a decoded picture's samples are stored, and what colours they stand for."""

import functools
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ..scanning.packets import PacketTable
from ..scanning.tags import frame_tags
from .colour import GRAY, RGB

_EXACT_BILINEAR = 0xC0002
"""The flags with which FFmpeg's scaler rounds accurately, and alike on every processor."""
_PLANAR = ("yuv4", "yuvj4", "yuva4", "gbrp", "gray")
_UNSPECIFIED = 2
_LIMITED = 1


class PictureFormat(NamedTuple):
    """Of a picture with three planes, or one. The first five fields are the core's `Format`."""

    height: int
    width: int
    depth: int
    chroma_row_shift: int
    chroma_column_shift: int
    """Chroma has half as many columns as luma where this is 1."""
    colorspace: str
    full_range: bool
    transfer: str = ""
    """Of HDR: "pq" or "hlg"."""


@functools.cache
def _planar(name: str) -> tuple[int, int, int] | None:
    """The depth and the two shifts, if a pixel format is one or three planes of whole numbers."""
    if not name.startswith(_PLANAR) or "f" in name or "msb" in name:
        return None
    pixels = av.VideoFormat(name, 4, 4)
    if pixels.is_big_endian:
        return None
    sides = pixels.chroma_height(), pixels.chroma_width()
    return pixels.components[0].bits, 3 - sides[0].bit_length(), 3 - sides[1].bit_length()


def format_of(table: PacketTable) -> PictureFormat | None:
    """The format of all of a video's pictures, if they have one and the core can take it."""
    info, name = table.info, table.facts.pixel_format
    if (layout := _planar(name)) is None:
        return None
    colorspace = _own_colorspace(name) or info.colorspace
    colours = colorspace, info.full_range, table.facts.transfer
    return PictureFormat(info.height, info.width, *layout, *colours)


@functools.cache
def _own_colorspace(name: str) -> str | None:
    return RGB if name.startswith("gbr") else GRAY if name.startswith("gray") else None


def planes_of(
    frame: av.VideoFrame, table: PacketTable, reformatter: VideoReformatter, as_stored: bool = False
) -> tuple[list[NDArray[Any]], PictureFormat]:
    """A frame of PyAV's as three planes. `as_stored` takes a palette's numbers, not its colours."""
    # A decoder that is given only packets does not see the colour tags in the container.
    info, facts = table.info, table.facts
    if facts.pixel_format == frame.format.name:
        colorspace, full_range, transfer = info.colorspace, info.full_range, facts.transfer
    else:
        colorspace, full_range, transfer = frame_tags(frame, facts.container_tags)
    if len(frame.format.components) < 3:
        full_range = frame.color_range != _LIMITED  # Grey has the full range unless it says not.
    name = "gray" if as_stored and frame.format.has_palette else frame.format.name
    if _planar(name) is None:
        frame = _converted(frame, reformatter, full_range)
        name = frame.format.name
    layout = _planar(name)
    assert layout is not None
    colorspace = _own_colorspace(name) or colorspace
    kind = np.uint16 if layout[0] > 8 else np.uint8
    stored: Any = [frame.planes[0]] * 3 if colorspace == GRAY else frame.planes[:3]
    planes = [np.frombuffer(p, kind).reshape(p.height, -1)[:, : p.width] for p in stored]
    return planes, PictureFormat(
        frame.height, frame.width, *layout, colorspace, full_range, transfer
    )


def _converted(frame: av.VideoFrame, scaler: VideoReformatter, full_range: bool) -> av.VideoFrame:
    """To planes of the same kind of samples and, where FFmpeg has such a format, the same depth."""
    pixels = frame.format
    if pixels.is_rgb or pixels.has_palette:
        name, levels = "gbrp", "JPEG"
    else:
        name = "gray" if len(pixels.components) < 3 else "yuv444p"
        levels = "JPEG" if full_range else "MPEG"
        frame.colorspace = _UNSPECIFIED  # The scaler refuses some, even where it applies none.
    if (bits := pixels.components[0].bits) > 8:
        name += f"{bits if bits in (10, 12, 14) else 16}le"
    ranges: dict[str, Any] = {"src_color_range": levels, "dst_color_range": levels}
    return scaler.reformat(frame, format=name, interpolation=_EXACT_BILINEAR, threads=1, **ranges)
