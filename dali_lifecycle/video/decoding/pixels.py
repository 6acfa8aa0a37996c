"""The core's arithmetic in NumPy. It is the tests' oracle, and stands in for a missing core.

core/pixels.h describes the steps. Every change here or there must keep the two equal.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..sampling.pixels import Pixels
from .colour import GAIN_BITS, GAMUT_BITS, Tones, place_of, tones_of
from .formats import PictureFormat
from .geometry import Span, Transform

WEIGHT_BITS = 14


def finish_frame(
    planes: Sequence[NDArray[Any]], form: PictureFormat, transform: Transform, pixels: Pixels
) -> NDArray[Any]:
    """One frame in the axis order of `pixels`. Its numbers are the bits of the values."""
    samples = [
        _resampled(plane, 16 - form.depth, transform, min(number, 1))
        for number, plane in enumerate(planes)
    ]
    matrix, shift, top = transform.levels
    rows = np.reshape(matrix, (3, 4))[: pixels.channels].tolist()
    sums = [a * samples[0] + b * samples[1] + c * samples[2] + offset for a, b, c, offset in rows]
    levels = (np.stack(sums) >> shift).clip(0, top)
    if transform.hdr is not None:
        levels = _map_tones(levels, tones_of(*transform.hdr))
    if pixels.table is None:
        frame = levels.astype(pixels.bits_type)
    else:
        frame = pixels.table[np.arange(3)[:, None, None], levels].astype(pixels.bits_type)
    frame = frame.transpose(0, 2, 1) if transform.transposed else frame
    frame = frame[:, :: -1 if transform.upside_down else 1, :: -1 if transform.mirrored else 1]
    return np.array(frame.transpose(1, 2, 0) if pixels.layout == "THWC" else frame, order="C")


def _map_tones(signals: NDArray[Any], tones: Tones) -> NDArray[Any]:
    light = tones.light[signals].astype(np.int64)
    gain = tones.gain[place_of(np.tensordot(tones.luminance, light, 1) >> GAMUT_BITS)]
    light = light * gain >> GAIN_BITS
    return tones.level[place_of(np.tensordot(tones.gamut, light, 1) >> GAMUT_BITS)]


def _resampled(plane: NDArray[Any], shift: int, transform: Transform, which: int) -> NDArray[Any]:
    (height, width), kind = transform.size, transform.interpolation
    lines = _filtered(plane, *_filter(kind, transform.rows[which], height), shift)
    columns = _filter(kind, transform.columns[which], width)
    return _filtered(np.ascontiguousarray(lines.T), *columns, 0).T


def _filtered(
    rows: NDArray[Any], places: NDArray[np.intp], weights: NDArray[np.int32], shift: int
) -> NDArray[np.int32]:
    total = np.zeros((places.shape[1], rows.shape[1]), np.int32)
    for place, weight in zip(places, weights, strict=True):
        total += rows[place] * weight[:, None]
    return (total << shift) + (1 << WEIGHT_BITS - 1) >> WEIGHT_BITS


@functools.lru_cache(256)
def _filter(kind: str, span: Span, outputs: int) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """For each tap and output, the sample that is read and its weight."""
    start, end, low, high = span
    scale = (end - start) / outputs
    width = max(1.0, scale)
    reach = {"bilinear": width, "bicubic": 2 * width, "nearest": 0.5}[kind]
    centres = start + (np.arange(outputs) + 0.5) * scale
    firsts = np.floor(centres - (reach - 0.5))
    lasts = np.maximum(firsts, np.ceil(centres + (reach - 1.5)))
    places = (firsts + np.arange((lasts - firsts).max() + 1)[:, None]).astype(np.intp)
    shape = _shape(kind, np.abs(places + 0.5 - centres) / width)
    sums = np.floor(shape * 65536 + 0.5).astype(np.int64).cumsum(0)
    running = ((sums << WEIGHT_BITS) + sums[-1] // 2) // sums[-1]
    weights = np.diff(running, axis=0, prepend=0).astype(np.int32)
    return places.clip(low, high - 1), weights


def _shape(kind: str, x: NDArray[Any]) -> NDArray[Any]:
    if kind == "bicubic":
        outer = np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0)
        return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    return np.ones_like(x) if kind == "nearest" else np.maximum(0, 1 - x)
