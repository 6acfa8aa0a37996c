"""The core's arithmetic in NumPy. It is the tests' oracle, and stands in for a missing core.

core/pixels.h describes the steps. Every change here or there must keep the two equal.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..sampling.pixels import Pixels
from .colour import MATRIX_BITS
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
    channels = []
    for row, table in zip(np.reshape(transform.matrix, (3, 4)).tolist(), pixels.table, strict=True):
        total = row[0] * samples[0] + row[1] * samples[1] + row[2] * samples[2] + row[3]
        channels.append(table[(total >> MATRIX_BITS).clip(0, 255)])
    frame = np.stack(channels)
    frame = frame.transpose(0, 2, 1) if transform.transposed else frame
    frame = frame[:, :: -1 if transform.upside_down else 1, :: -1 if transform.mirrored else 1]
    return (frame.transpose(1, 2, 0) if pixels.layout == "THWC" else frame).copy()


def _resampled(plane: NDArray[Any], shift: int, transform: Transform, kind: int) -> NDArray[Any]:
    height, width = transform.size
    lines = _filtered(plane, transform.rows[kind], height, shift)
    return _filtered(np.ascontiguousarray(lines.T), transform.columns[kind], width, 0).T


def _filtered(rows: NDArray[Any], span: Span, outputs: int, shift: int) -> NDArray[np.int32]:
    places, weights = _filter(span, outputs)
    total = np.zeros((outputs, rows.shape[1]), np.int32)
    for place, weight in zip(places, weights, strict=True):
        total += rows[place] * weight[:, None]
    return (total << shift) + (1 << WEIGHT_BITS - 1) >> WEIGHT_BITS


@functools.lru_cache(256)
def _filter(span: Span, outputs: int) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """For each tap and output, the sample that is read and its weight."""
    scale = (span.end - span.start) / outputs
    reach = max(1.0, scale)
    centres = span.start + (np.arange(outputs) + 0.5) * scale
    firsts, ends = np.floor(centres - reach + 0.5), np.ceil(centres + reach - 0.5)
    places = (firsts + np.arange((ends - firsts).max())[:, None]).astype(np.intp)
    shape = np.maximum(0, 1 - np.abs(places + 0.5 - centres) / reach)
    sums = (shape * 65536 + 0.5).astype(np.int64).cumsum(0)
    running = ((sums << WEIGHT_BITS) + sums[-1] // 2) // sums[-1]
    weights = np.diff(running, axis=0, prepend=0).astype(np.int32)
    return places.clip(span.low, span.high - 1), weights
