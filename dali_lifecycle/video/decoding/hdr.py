"""The tables that turn PQ and HLG pictures into ordinary BT.709 ones, after ITU-R BT.2408.

The signal becomes the light of a display (for HLG, one of 1,000 nits). Up to reference white, 203
nits, that light is only scaled, so that white lands at 90% of the range. Each channel's highlights
are then pressed into the rest.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    return 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 299 / 16 * root)) ** (
        8192 / 1305
    )


def _hlg_scene_light(signal: NDArray[Any]) -> Any:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


def _compressed(light: NDArray[Any]) -> NDArray[Any]:
    """From 0 to 1. Above reference white it bends, without a kink, and never quite gets there."""
    white = _WHITE_SIGNAL**_DISPLAY_GAMMA
    excess = np.maximum(light - 1, 0) * white / (1 - white)
    return np.asarray(white * np.minimum(light, 1) + (1 - white) * excess / (1 + excess))
