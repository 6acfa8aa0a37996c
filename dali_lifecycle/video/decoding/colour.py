"""The matrices that turn a picture's three planes into levels, and the tables for HDR.

The tables turn PQ and HLG pictures into ordinary BT.709 ones, after ITU-R BT.2408.
The signal becomes the light of a display (for HLG, one of 1,000 nits). Up to reference white, 203
nits, that light is only scaled, so that white lands at 90% of the range. Each channel's highlights
are then pressed into the rest.
"""

import functools
from typing import Any, NamedTuple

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

SIGNAL_TOP = 4095
GAIN_BITS = 12
GAMUT_BITS = 14
MOST_LIGHT = 2**27
_WHITE = 2**20
"""The whole number that stands for the light of reference white."""
_WHITE_NITS = 203
_WHITE_SIGNAL = 0.9
_DISPLAY_GAMMA = 2.4
_HLG_NITS = 1000
_HLG_GAMMA = 1.2
_LUMINANCE = (0.2627, 0.6780, 0.0593)
_BT2020_TO_BT709 = (
    (1.6605, -0.5876, -0.0729),
    (-0.1246, 1.1329, -0.0083),
    (-0.0182, -0.1006, 1.1188),
)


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


class Tones(NamedTuple):
    """As `Tones` in core/pixels.h."""

    luminance: NDArray[np.int32]
    gamut: NDArray[np.int32]
    light: NDArray[np.int32]
    """By the signal."""
    gain: NDArray[np.int32]
    """By the `place_of` the luminance."""
    level: NDArray[np.int32]
    """By the `place_of` a channel's light."""


def place_of(light: NDArray[Any]) -> NDArray[np.int32]:
    """A table of light has 256 places for each doubling: a float's exponent and its first bits."""
    return (light.clip(1, MOST_LIGHT).astype(np.float32).view(np.int32) >> 15) - (127 << 8)


@functools.cache
def tones_of(transfer: str, wide_gamut: bool) -> Tones:
    """`transfer` is "pq" or "hlg"."""
    signal = np.arange(SIGNAL_TOP + 1) / SIGNAL_TOP
    places = np.arange(place_of(np.array([MOST_LIGHT]))[0] + 1, dtype=np.int32)
    # The light in the middle of each place, with reference white at 1.
    light = ((places + (127 << 8) << 15) + (1 << 14)).view(np.float32).astype(np.float64) / _WHITE
    if transfer == "pq":
        nits, gain = _pq_nits(signal), np.ones_like(light)
    else:
        nits = _HLG_NITS * _hlg_scene_light(signal)
        gain = (light * _WHITE_NITS / _HLG_NITS) ** (_HLG_GAMMA - 1)
    tables = (
        np.multiply(_LUMINANCE, 2**GAMUT_BITS),
        np.multiply(_BT2020_TO_BT709 if wide_gamut else np.eye(3), 2**GAMUT_BITS),
        nits / _WHITE_NITS * _WHITE,
        gain * 2**GAIN_BITS,
        np.where(places, 255 * _compressed(light) ** (1 / _DISPLAY_GAMMA), 0),
    )
    return Tones(*(np.rint(table).astype(np.int32) for table in tables))


def _pq_nits(signal: NDArray[Any]) -> Any:
    root = signal ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 299 / 16 * root)
    return 10_000 * ratio ** (8192 / 1305)


def _hlg_scene_light(signal: NDArray[Any]) -> Any:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


def _compressed(light: NDArray[Any]) -> NDArray[Any]:
    """From 0 to 1. Above reference white it bends, without a kink, and never quite gets there."""
    white = _WHITE_SIGNAL**_DISPLAY_GAMMA
    excess = np.maximum(light - 1, 0) * white / (1 - white)
    return np.asarray(white * np.minimum(light, 1) + (1 - white) * excess / (1 + excess))
