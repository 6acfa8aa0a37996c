"""The matrices that turn a frame's three planes into RGB."""

import functools

import numpy as np

from ..decoding.frames import RGB

_RED_AND_BLUE = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
_LOST_IN_TRUNCATION = 3 / 8
"""The mean of the two bits that samples of 10 bits lose."""


def is_approximate(colorspace: str) -> bool:
    """Whether no matrix gives the true colours, or the tag is read in more than one way."""
    return colorspace != RGB and colorspace not in _RED_AND_BLUE


@functools.cache
def to_rgb_matrix(colorspace: str, full_range: bool, truncated: bool) -> tuple[float, ...]:
    """3 x 4 by rows, the last column being the offset, for levels of 0..255."""
    if colorspace == RGB:
        return 0, 0, 1, 0, 1, 0, 0, 0, 0, 1, 0, 0
    if colorspace.startswith("YCgCo"):
        matrix, chroma_levels = np.array([[1.0, -1, 1], [1, 1, 0], [1, -1, -1]]), 219
    else:
        red, blue = _RED_AND_BLUE.get(colorspace, _RED_AND_BLUE["bt2020"])
        green, chroma_levels = 1 - red - blue, 224
        matrix = np.array(
            [
                [1, 0, 2 * (1 - red)],
                [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
                [1, 2 * (1 - blue), 0],
            ]
        )
    if not full_range:
        matrix *= [255 / 219, 255 / chroma_levels, 255 / chroma_levels]
    zero = np.array([0 if full_range else 16, 128, 128]) - truncated * _LOST_IN_TRUNCATION
    return tuple(np.column_stack([matrix, -matrix @ zero]).flatten().tolist())
