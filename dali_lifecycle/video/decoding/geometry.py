"""From a view of the upright picture to what is taken from the stored planes. These are pure
functions.

Resize, crop, mirror and rotation come down to one resampling of each plane, and to the order in
which its results are written.
"""

import functools
import math
from typing import NamedTuple

from ..sampling.pixels import Pixels
from ..sampling.plans import Size, View
from ..scanning.images import IMAGE_CODECS
from ..scanning.info import FLIP_X, FLIP_Y, VideoInfo
from .colour import SIGNAL_TOP, Levels, colour_levels, stored_levels
from .formats import PictureFormat

Span = tuple[float, float, int, int]
"""The start and the end of the stretch of a plane's rows or columns that fills one axis of the
result, and then the range of the samples that the filter may read."""


class Transform(NamedTuple):
    """All that turns a decoded picture into one frame of a clip."""

    rows: tuple[Span, Span]
    """For luma, and for chroma."""
    columns: tuple[Span, Span]
    size: Size
    """As stored. The result is then transposed, and after that mirrored, as the flags say."""
    transposed: bool
    upside_down: bool
    mirrored: bool
    interpolation: str
    levels: Levels
    hdr: tuple[str, bool] | None
    """The arguments of `tones_of`, where the levels are signals that it must map."""


def transform_of(view: View, info: VideoInfo, form: PictureFormat, pixels: Pixels) -> Transform:
    rows, columns, size = (view.top, view.bottom), (view.left, view.right), view.size
    upside_down, flipped = bool(info.orientation & FLIP_Y), bool(info.orientation & FLIP_X)
    if upside_down:
        rows = info.upright_size[0] - rows[1], info.upright_size[0] - rows[0]
    if flipped:
        columns = info.upright_size[1] - columns[1], info.upright_size[1] - columns[0]
    if transposed := info.transposed:
        rows, columns, size = columns, rows, size[::-1]
    # A chroma sample sits on the left one of its columns of luma, except in images.
    on_the_left = info.codec not in IMAGE_CODECS
    return Transform(
        _spans(rows, info.height, form.height, form.chroma_row_shift, False, view.cut_first),
        _spans(
            columns, info.width, form.width, form.chroma_column_shift, on_the_left, view.cut_first
        ),
        size,
        transposed,
        upside_down,
        flipped != view.mirrored,
        view.interpolation,
        *_levels(form, pixels),
    )


def _levels(form: PictureFormat, pixels: Pixels) -> tuple[Levels, tuple[str, bool] | None]:
    if pixels.channels == 1:
        return stored_levels(form.colorspace, form.depth, pixels.top), None
    if form.transfer and pixels.format == "rgb24" and not pixels.ycbcr:
        signals = colour_levels(form.colorspace, form.full_range, form.depth, SIGNAL_TOP, False)
        return signals, (form.transfer, form.colorspace != "bt709")
    levels = colour_levels(form.colorspace, form.full_range, form.depth, pixels.top, pixels.ycbcr)
    return levels, None


@functools.lru_cache(4096)  # A crop has few places along one axis.
def _spans(
    edges: tuple[float, float],
    planned: int,
    length: int,
    shift: int,
    on_the_left: bool,
    cut_first: bool,
) -> tuple[Span, Span]:
    """A picture whose `length` is not the `planned` one shows the same scene at another scale."""
    start, end = edges
    if length != planned:
        start, end = start * length / planned, end * length / planned
    step = 1 << shift
    offset = (1 - 1 / step) / 2 if on_the_left else 0
    near, far, samples = start / step + offset, end / step + offset, -(-length // step)
    if not cut_first:
        return (start, end, 0, length), (near, far, 0, samples)
    # A pixel at the box's edge takes some of its colour from the chroma sample outside.
    return _cut(start, end, 0, length), _cut(near, far, (1 - 1 / step) / 2, samples)


def _cut(start: float, end: float, margin: float, samples: int) -> Span:
    low = min(max(0, math.floor(start - margin)), samples - 1)
    return start, end, low, max(low + 1, min(samples, math.ceil(end + margin)))
