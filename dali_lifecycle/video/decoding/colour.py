"""The matrices that turn a picture's three planes into levels from 0 to 255."""

import functools

import numpy as np
from numpy.typing import NDArray

RGB = "rgb"
"""The colour space of pictures whose three planes are green, blue and red."""
MATRIX_BITS = 20

_RED_AND_BLUE = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}


def is_approximate(colorspace: str) -> bool:
    """Whether no matrix gives the true colours, or the tag is read in more than one way."""
    return colorspace != RGB and colorspace not in _RED_AND_BLUE


@functools.cache
def level_matrix(colorspace: str, full_range: bool, depth: int, ycbcr: bool) -> tuple[int, ...]:
    """3 x 4 by rows, the last column being the offset, for samples that are scaled to 16 bits.

    It gives red, green and blue or, with `ycbcr`, the Y, Cb and Cr of BT.601.
    """
    matrix = _to_rgb(colorspace, full_range, depth)
    if ycbcr:
        matrix = np.diag([1 / 256] * 3 + [1]) @ np.linalg.inv(_to_rgb("bt601", False, 8)) @ matrix
    # The offset is worked out from the rounded factors, so that black comes out exactly.
    black = _black(colorspace, full_range)
    factors = np.rint(matrix[:3, :3] * 2**MATRIX_BITS)
    levels_of_black = np.rint((matrix @ [*black, 1])[:3])
    offsets = (levels_of_black + 0.5) * 2**MATRIX_BITS - factors @ black
    return tuple(np.column_stack([factors, offsets]).astype(int).flatten().tolist())


def _black(colorspace: str, full_range: bool) -> list[int]:
    return [0, 0, 0] if colorspace == RGB else [0 if full_range else 16 << 8, 128 << 8, 128 << 8]


def _to_rgb(colorspace: str, full_range: bool, depth: int) -> NDArray[np.float64]:
    """As a 4 x 4 matrix, which includes the offset."""
    chroma_levels = 224
    if colorspace == RGB:
        factors = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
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
