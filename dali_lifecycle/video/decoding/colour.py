"""From YCbCr to RGB, for the streams that DALI's reader would convert with the wrong matrix."""

import numpy as np
from numpy.typing import NDArray

from ..index.info import VideoInfo

_RED_AND_BLUE = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}


def reader_converts(info: VideoInfo) -> bool:
    return info.colorspace == "bt601" and not info.full_range


def to_rgb_matrix(info: VideoInfo) -> NDArray[np.float32]:
    """3 x 4, the last column being the offset, for levels of 0..255."""
    red, blue = _RED_AND_BLUE[info.colorspace]
    green = 1 - red - blue
    matrix = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    if not info.full_range:
        matrix *= [255 / 219, 255 / 224, 255 / 224]
    offset = -matrix @ [0 if info.full_range else 16, 128, 128]
    return np.column_stack([matrix, offset]).astype(np.float32)
