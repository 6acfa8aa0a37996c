"""Which part of a frame a clip of a `VideoSource` shows, and at what size."""

import math
import numbers
from dataclasses import dataclass
from random import Random
from typing import Any

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..scanning.container import MAX_SIDE
from .plans import Size, View, checked_interpolation
from .timing import draw_below

CROP_MODES = ("center", "random", "random_resized", "three")


@dataclass(frozen=True)
class Framing:
    resize: range | Size | None
    crop: Size | None
    mode: str
    hflip: float
    scale: tuple[float, float]
    ratio: tuple[float, float]
    interpolation: str

    @classmethod
    def of(
        cls,
        resize: Any,
        crop: Any,
        mode: Any,
        hflip: Any,
        scale: Any,
        ratio: Any,
        interpolation: Any,
    ) -> "Framing":
        """Check the arguments of `VideoSource`."""
        if isinstance(resize, range):
            if not resize:
                raise ConfigurationError(f"resize={resize} is empty. Try range(256, 321).")
            _side("resize", resize[0]), _side("resize", resize[-1])
        elif isinstance(resize, tuple | list):
            resize = _size("resize", resize)
        elif resize is not None:
            resize = range(_side("resize", resize), resize + 1)
        if mode not in CROP_MODES:
            raise ConfigurationError(f"crop_mode must be one of {CROP_MODES}, not {mode!r}.")
        if crop is None and mode != "center":
            raise ConfigurationError(f'crop_mode="{mode}" needs a size. Pass crop=224.')
        if not isinstance(hflip, numbers.Real) or not 0 <= float(hflip) <= 1:
            raise ConfigurationError(f"hflip is a chance from 0 to 1, not {hflip!r}.")
        crop = None if crop is None else _size("crop", crop)
        return cls(
            resize,
            crop,
            mode,
            float(hflip),
            _bounds("scale", scale),
            _bounds("ratio", ratio),
            checked_interpolation(interpolation),
        )

    @property
    def views(self) -> int:
        """Samples from each clip."""
        return 3 if self.mode == "three" else 1

    def resized_sizes(self, upright: Size) -> set[Size]:
        """The smallest and the largest size before the crop."""
        return {self._resized(upright, 0), self._resized(upright, -1)}

    def largest_size(self, upright: Size) -> Size:
        """Of any sample of a video."""
        return self.crop or max(self.resized_sizes(upright))

    def view(self, upright: Size, number: int, random: Random) -> View:
        """Sample `number` of a clip. The draws do not depend on `number`."""
        choices = len(self.resize) if isinstance(self.resize, range) else 1
        full = self._resized(upright, draw_below(random, choices))
        mirrored = random.random() < self.hflip
        box = size = self.crop or full
        top, left = (full[0] - box[0]) // 2, (full[1] - box[1]) // 2
        if self.mode == "random_resized":
            box = self._random_box(full, random)
        if self.mode in ("random", "random_resized"):
            top, left = (draw_below(random, full[axis] - box[axis] + 1) for axis in (0, 1))
        elif self.mode == "three" and full[1] >= full[0]:
            left = (full[1] - box[1]) * number // 2
        elif self.mode == "three":
            top = (full[0] - box[0]) * number // 2
        rows = [edge * upright[0] / full[0] for edge in (top, top + box[0])]
        columns = [edge * upright[1] / full[1] for edge in (left, left + box[1])]
        return View(
            rows[0], columns[0], rows[1], columns[1], size, mirrored, False, self.interpolation
        )

    def _resized(self, upright: Size, choice: int) -> Size:
        if not isinstance(self.resize, range):
            return self.resize or upright
        factor = self.resize[choice] / min(upright)
        return round(upright[0] * factor), round(upright[1] * factor)

    def _random_box(self, full: Size, random: Random) -> Size:
        """The distribution of torchvision's RandomResizedCrop."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for _ in range(10):
            area = full[0] * full[1] * (least + (most - least) * random.random())
            aspect = narrowest * (widest / narrowest) ** random.random()
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full[0] and 0 < width <= full[1]:
                return height, width
        high, wide = min(full[0], full[1] / narrowest), min(full[1], full[0] * widest)
        return max(1, round(high)), max(1, round(wide))


def _side(name: str, value: Any) -> int:
    side = whole_number(name, value, 1)
    if side > MAX_SIDE:
        raise ConfigurationError(f"{name}={side} is past the limit of {MAX_SIDE} pixels a side.")
    return side


def _size(name: str, value: Any) -> Size:
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise ConfigurationError(f"{name} must be one number or (height, width), not {value!r}.")
    return _side(name, sides[0]), _side(name, sides[1])


def _bounds(name: str, value: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = 0.0
    if not 0 < low <= high < math.inf:
        raise ConfigurationError(f"{name} must be (low, high), both above 0, not {value!r}.")
    return low, high
