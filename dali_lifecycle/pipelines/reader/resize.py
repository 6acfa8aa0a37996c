"""The constant arguments of DALI's resize, as a view for the engine."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import types

from ...errors import ConfigurationError
from ...video.sampling.plans import Size, View
from .listing import INT32_LIMIT

_WAYS = ({"size"}, {"resize_x", "resize_y"}, {"resize_shorter"}, {"resize_longer"})
_MODES = ("default", "stretch", "not_larger", "not_smaller")
_NUMBERS = {"max_size", "roi_start", "roi_end"}.union(*_WAYS)
_CONSTANTS = (int, float, np.number, np.ndarray)
_FILTERS = ("interp_type", "min_filter", "mag_filter")
_BILINEAR = (types.INTERP_LINEAR, types.INTERP_TRIANGULAR)
_LEAST_SIDE = 4
"""Below it, rounding the size moves the box far beyond the picture."""

Pair = NDArray[np.float32]
"""A height and a width. DALI's 32 bits decide which way a size is rounded."""


def check_sizes(resize: dict[str, Any]) -> None:
    """DALI's resize crashes or hangs on a NaN, and gives one pixel for a size past its integers."""
    for name in sorted(resize.keys() & (_NUMBERS - {"max_size"} | {"resize_z"})):
        for part in _parts(resize[name]):
            numbers = np.asarray(part if isinstance(part, _CONSTANTS) else 0, np.float64)
            if not (abs(numbers) < INT32_LIMIT).all():
                raise ConfigurationError(
                    f"{name} must be finite and below {INT32_LIMIT:,}, not {resize[name]!r:.100}."
                )


def view_of(resize: dict[str, Any], picture: Size) -> View | None:
    """What `fn.resize(**resize)` shows of a picture, or None where that is left to DALI.

    The engine's filter is bilinear and antialiased, reads within the picture, and does not turn
    it upside down. Arguments that make no sense go to DALI too, which says what is wrong.
    """
    if not _suits_the_engine(resize):
        return None
    whole = _pair(picture)
    start, end = _pair(0), whole
    if "roi_start" in resize:
        unit = whole if resize.get("roi_relative") else _pair(1)
        start, end = _pair(resize["roi_start"]) * unit, _pair(resize["roi_end"]) * unit
    low, high = np.minimum(start, end), np.maximum(start, end)
    if (low < 0).any() or (high > whole).any() or (high - low < 1).any():
        return None

    mode = resize.get("mode", "default")
    asked = _pair(resize.get("size", (resize.get("resize_y", 0), resize.get("resize_x", 0))))
    for name, its_mode in (("resize_shorter", "not_smaller"), ("resize_longer", "not_larger")):
        if name in resize:
            asked, mode = _pair(resize[name]), its_mode
    upside_down, mirrored = ((asked < 0) != (end < start)).tolist()
    if upside_down or ((asked == 0) & (end < start)).any():
        return None
    exact = _exact_size(abs(asked), high - low, mode, _pair(resize.get("max_size", 0)))
    if exact.min() < _LEAST_SIDE:
        return None
    size = [math.floor(side + 0.5) for side in exact.tolist()]
    if resize.get("subpixel_scale", True):
        # The box grows or shrinks about its centre, so that rounding leaves the scale as it was.
        centre, half = (low + high) / 2, (high - low) / 2 * (_pair(size) / exact)
        low, high = centre - half, centre + half
    (top, left), (bottom, right) = low.tolist(), high.tolist()
    return View(top, left, bottom, right, (size[0], size[1]), mirrored)


def view_before(resize: dict[str, Any], picture: Size) -> View:
    """The engine's part of a resize that stays in the graph, and must then find nothing to do.

    That still takes DALI time for each pixel, so enlarging is left to it.
    """
    view = view_of(resize, picture)
    if view is None or math.prod(view.size) >= math.prod(picture):
        return whole_view(picture)
    return view if view_of(resize, view.size) == whole_view(view.size) else whole_view(picture)


def whole_view(picture: Size) -> View:
    return View(0, 0, *picture, picture, False)


def _suits_the_engine(resize: dict[str, Any]) -> bool:
    for name in resize.keys() & _NUMBERS:
        values = _parts(resize[name])
        counts = (1,) if name.startswith("resize") else (1, 2)
        if len(values) not in counts or not all(map(_is_number, values)):
            return False
    keeps_ratio = resize.keys() & {"resize_shorter", "resize_longer"}
    filters = [resize[name] for name in _FILTERS if name in resize]
    return (
        sum(bool(resize.keys() & way) for way in _WAYS) == 1
        and "resize_z" not in resize
        and not (keeps_ratio and "mode" in resize)
        and resize.get("mode", "default") in _MODES
        and ("roi_start" in resize) == ("roi_end" in resize)
        and bool(resize.get("antialias", True))
        and all(isinstance(each, types.DALIInterpType) and each in _BILINEAR for each in filters)
    )


def _exact_size(asked: Pair, box: Pair, mode: str, limit: Pair) -> Pair:
    """Before rounding. A side of 0 in `asked` is left open, and one in `limit` has no limit."""
    if not asked.any():
        return box
    scales = (asked / box).astype(np.float64)
    given, most = scales[asked > 0], np.where(limit > 0, limit, math.inf).astype(np.float64)
    if mode in ("default", "stretch"):
        other = given[0] if mode == "default" else np.float64(1)
        return _pair(np.minimum(np.where(asked > 0, asked, box.astype(np.float64) * other), most))
    scale = min(given.max() if mode == "not_smaller" else given.min(), (most / box).min())
    return _pair(np.where(scales == scale, asked, box.astype(np.float64) * scale))


def _parts(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, int | float | np.integer | np.floating)
    return is_scalar and abs(float(value)) < INT32_LIMIT


def _pair(value: Any) -> Pair:
    return np.broadcast_to(np.asarray(value, np.float32), 2)
