"""From a view of the upright picture to regions of the stored planes. These are pure functions.

Resize, crop, mirror and rotation come down to one resampling of luma, and one of chroma.
"""

import math
from typing import NamedTuple

from ..decoding.frames import FrameFormat
from ..index.info import FLIP_X, FLIP_Y, VideoInfo
from ..sampling.clips import Size, View

CHROMA_SHIFT = 0.25
"""In 4:2:0, a chroma sample sits on the left one of its two columns of luma, except in JPEG."""


class Region(NamedTuple):
    """The part of a plane that is read, and the box within it. An end before its start mirrors."""

    window: tuple[int, int, int, int]
    """Top, left, height and width. The rows count from the start of the frame's memory."""
    box: tuple[float, float, float, float]
    """Top, left, bottom and right."""


class Cut(NamedTuple):
    luma: Region
    chroma: Region
    size: Size
    """As stored. A video on its side is transposed afterwards."""


def cut_of(view: View, info: VideoInfo, form: FrameFormat) -> Cut:
    height, width = info.upright_size
    rows, columns, size = (view.top, view.bottom), (view.left, view.right), view.size
    if view.mirrored:
        columns = columns[::-1]
    if info.orientation & FLIP_Y:
        rows = height - rows[0], height - rows[1]
    if info.orientation & FLIP_X:
        columns = width - columns[0], width - columns[1]
    if info.transposed:
        rows, columns, size = columns, rows, size[::-1]
    luma = _region(rows, columns, (form.height, form.width), size, 0 if view.cut_first else None, 0)

    step = form.chroma_step
    shift = CHROMA_SHIFT * (step - 1) * (info.codec != "mjpeg")
    rows, columns = (
        (rows[0] / step, rows[1] / step),
        (columns[0] / step + shift, columns[1] / step + shift),
    )
    plane = -(-form.height // step), -(-form.width // step)
    first_row = form.luma_bytes // (2 * form.chroma_size[1])
    # A pixel at the box's edge takes some of its colour from the chroma sample outside.
    chroma = _region(
        rows, columns, plane, size, (step - 1) / 4 if view.cut_first else None, first_row
    )
    return Cut(luma, chroma, size)


def _region(
    rows: tuple[float, float],
    columns: tuple[float, float],
    plane: Size,
    size: Size,
    margin: float | None,
    first_row: int,
) -> Region:
    """Without a `margin`, the window holds all that the filter reaches."""
    spans = []
    for edges, length, pixels in zip((rows, columns), plane, size, strict=True):
        low, high = sorted(edges)
        reach = (high - low) / pixels + 1 if margin is None else margin
        start = min(max(0, math.floor(low - reach)), length - 1)
        spans.append((start, max(1, min(length, math.ceil(high + reach)) - start)))
    (top, height), (left, width) = spans
    box = rows[0] - top, columns[0] - left, rows[1] - top, columns[1] - left
    return Region((first_row + top, left, height, width), box)


def memory_of(cut: Cut, form: FrameFormat, itemsize: int) -> tuple[int, int]:
    """The most that DALI holds for one frame, and those of the resize's scratch beside them."""
    (height, width), pixels = cut.size, cut.size[0] * cut.size[1]
    planes = [(cut.luma.window[2:], 1), (cut.chroma.window[2:], 2)]
    windows = sum(rows * columns * channels for (rows, columns), channels in planes)
    # The resize keeps floats of a plane that is resized along one axis.
    scratch = sum(max(r * width, height * c) * channels * 4 for (r, c), channels in planes)
    # DALI copies its input, and may still have the last run's. Four steps then each make a frame.
    return 2 * form.nbytes + windows + 3 * pixels * (3 + min(itemsize, 4)), scratch
