"""The matrices that turn a picture's three planes into levels."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RGB = "rgb"
"""The colour space of pictures whose three planes are green, blue and red."""
GRAY = "gray"
"""That of pictures with one plane."""

_SUM_BITS = 28
"""The rest of 32 bits is for the sign, and for colours that lie out of range."""
_RED_AND_BLUE = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}


def is_approximate(colorspace: str) -> bool:
    """Whether no matrix gives the true colours, or the tag is read in more than one way."""
    return colorspace not in (RGB, GRAY) and colorspace not in _RED_AND_BLUE


class Levels(NamedTuple):
    """A level is `matrix @ (*samples, 1) >> shift`, from 0 to `top`, for samples of 16 bits."""

    matrix: tuple[int, ...]
    """3 x 4, by rows."""
    shift: int
    top: int


@functools.cache
def colour_levels(colorspace: str, full_range: bool, depth: int, top: int, ycbcr: bool) -> Levels:
    """Red, green and blue up to `top` or, with `ycbcr`, the Y, Cb and Cr of BT.601."""
    matrix = _to_rgb(colorspace, full_range, depth)
    if ycbcr:
        matrix = np.diag([1 / 256] * 3 + [1]) @ np.linalg.inv(_to_rgb("bt601", False, 8)) @ matrix
    matrix, shift = matrix[:3] * (top / 255), _SUM_BITS - top.bit_length()
    # The offset is worked out from the rounded factors, so that black comes out exactly.
    black = _black(colorspace, full_range)
    factors = np.rint(matrix[:, :3] * 2**shift)
    offsets = (np.rint(matrix @ [*black, 1]) + 0.5) * 2**shift - factors @ black
    rows = np.column_stack([factors, offsets]).astype(int)
    return Levels(tuple(rows.flatten().tolist()), shift, top)


@functools.cache
def stored_levels(colorspace: str, depth: int, top: int) -> Levels:
    """The first plane's samples as they are stored. Red, green and blue are mixed as in BT.601."""
    shift = _SUM_BITS - depth
    green_blue_red = (2404, 467, 1225) if colorspace == RGB else (4096, 0, 0)
    return Levels((*green_blue_red, 1 << shift - 1) * 3, shift, top)


def _black(colorspace: str, full_range: bool) -> list[int]:
    return [0, 0, 0] if colorspace == RGB else [0 if full_range else 16 << 8, 128 << 8, 128 << 8]


def _to_rgb(colorspace: str, full_range: bool, depth: int) -> NDArray[np.float64]:
    """As a 4 x 4 matrix, which includes the offset."""
    chroma_levels = 224
    if colorspace == RGB:
        factors = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
    elif colorspace == GRAY:
        factors = np.array([[1.0, 0, 0]] * 3)
    elif colorspace.startswith("YCgCo"):
        factors, chroma_levels = np.array([[1.0, -1, 1], [1, 1, 0], [1, -1, -1]]), 219
    else:
        red, blue = _RED_AND_BLUE.get(colorspace, _RED_AND_BLUE["bt2020"])
        green = 1 - red - blue
        factors = np.array(
            [
                [1, 0, 2 * (1 - red)],
                [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
                [1, 2 * (1 - blue), 0],
            ]
        )
    if full_range or colorspace == RGB:
        factors *= 255 / ((2**depth - 1) << (16 - depth))
    else:
        factors *= 255 / 256 / np.array([219, chroma_levels, chroma_levels])
    offsets = -factors @ _black(colorspace, full_range)
    return np.vstack([np.column_stack([factors, offsets]), [0, 0, 0, 1]])
