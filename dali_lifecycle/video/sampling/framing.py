"""Which part of a frame a clip shows, and at what size.

Resize, crop, mirror and rotation together come down to one resampling of one region.
"""

import functools
import math
import numbers
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..index.container import MAX_SIDE
from ..index.info import FLIP_X, FLIP_Y, VideoInfo
from .timing import draw_below

Size = tuple[int, int]
"""Height and width."""

CROP_MODES = ("center", "random", "random_resized", "three")


class Region(NamedTuple):
    """A box in the stored frame, and its size afterwards. An end before its start mirrors."""

    start: tuple[float, float]
    end: tuple[float, float]
    size: Size

    def is_whole(self, info: VideoInfo) -> bool:
        """Whether resampling would leave the frame as it is."""
        return self.start == (0, 0) and self.end == self.size == (info.height, info.width)


class View(NamedTuple):
    """A sample: the box at `corner` of a resampled region, once that is upright."""

    region: Region
    corner: Size
    size: Size


@dataclass(frozen=True)
class Framing:
    resize: range | Size | None
    crop: Size | None
    mode: str
    hflip: float
    scale: tuple[float, float]
    ratio: tuple[float, float]

    @classmethod
    def of(cls, resize: Any, crop: Any, mode: Any, hflip: Any, scale: Any, ratio: Any) -> "Framing":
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
            resize, crop, mode, float(hflip), _bounds("scale", scale), _bounds("ratio", ratio)
        )

    @functools.cached_property
    def is_random(self) -> bool:
        sizes = len(self.resize) if isinstance(self.resize, range) else 1
        return sizes > 1 or self.mode.startswith("random") or 0 < self.hflip < 1

    @property
    def views(self) -> int:
        """Samples from each clip."""
        return 3 if self.mode == "three" else 1

    def is_identity(self, info: VideoInfo) -> bool:
        """Whether every sample of this video is its whole frames, as stored or transposed."""
        return not self.is_random and self.view(info, 0, Random(0)).region.is_whole(info)

    def resized_sizes(self, upright: Size) -> set[Size]:
        """The smallest and the largest size before the crop."""
        return {self._resized(upright, 0), self._resized(upright, -1)}

    def largest_region(self, upright: Size) -> Size:
        return max(self._strip(size) for size in self.resized_sizes(upright))

    def view(self, info: VideoInfo, number: int, random: Random) -> View:
        """Sample `number` of a clip. The draws do not depend on `number`."""
        choices = len(self.resize) if isinstance(self.resize, range) else 1
        full = self._resized(info.upright_size, draw_below(random, choices))
        mirrored = random.random() < self.hflip
        size = self.crop or full
        box = output = self._strip(full)
        top, left = (full[0] - box[0]) // 2, (full[1] - box[1]) // 2
        if self.mode == "random_resized":
            box = self._random_box(full, random)
        if self.mode in ("random", "random_resized"):
            top, left = (draw_below(random, full[axis] - box[axis] + 1) for axis in (0, 1))
        down, across = ((output[axis] - size[axis]) * number // 2 for axis in (0, 1))
        if mirrored:
            across = output[1] - size[1] - across

        height, width = info.upright_size
        rows = [edge * height / full[0] for edge in (top, top + box[0])]
        columns = [edge * width / full[1] for edge in (left, left + box[1])]
        if mirrored:
            columns.reverse()
        if info.orientation & FLIP_Y:
            rows = [height - edge for edge in rows]
        if info.orientation & FLIP_X:
            columns = [width - edge for edge in columns]
        if info.transposed:
            rows, columns, output = columns, rows, output[::-1]
        region = Region((rows[0], columns[0]), (rows[1], columns[1]), output)
        return View(region, (down, across), size)

    def _resized(self, upright: Size, choice: int) -> Size:
        if not isinstance(self.resize, range):
            return self.resize or upright
        factor = self.resize[choice] / min(upright)
        return round(upright[0] * factor), round(upright[1] * factor)

    def _strip(self, full: Size) -> Size:
        """What is resampled. Three crops share one strip, so that their frames are decoded once."""
        if self.crop is None or self.mode != "three":
            return self.crop or full
        return (self.crop[0], full[1]) if full[1] >= full[0] else (full[0], self.crop[1])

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
