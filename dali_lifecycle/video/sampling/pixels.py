"""How clips are delivered: the type, scale and axis order of their pixels."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._core.arguments import one_of, whole_number
from ...errors import ConfigurationError
from .plans import Size

LAYOUTS = ("TCHW", "THWC", "CTHW")
FORMATS = {
    "rgb24": (3, torch.uint8),
    "rgb48": (3, torch.uint16),
    "gray": (1, torch.uint8),
    "gray16": (1, torch.uint16),
}
"""The channels of each, and the type of its levels, which are the values before any scaling."""
DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_DECODERS = 1024


@dataclass(frozen=True)
class Pixels:
    dtype: torch.dtype
    layout: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    ycbcr: bool = False
    """The channels are the Y, Cb and Cr of BT.601, and not red, green and blue."""
    format: str = "rgb24"

    @classmethod
    def of(cls, dtype: Any, layout: Any, mean: Any, std: Any) -> "Pixels":
        """Check a source's arguments."""
        dtype, layout = one_of("dtype", dtype, DTYPES), one_of("layout", layout, LAYOUTS)
        if dtype == torch.uint8 and (mean is not None or std is not None):
            raise ConfigurationError("mean and std need floats. Pass dtype=torch.float32 too.")
        means, deviations = _channels("mean", mean, 0.0), _channels("std", std, 1.0)
        if max(map(abs, means)) > 1:
            raise ConfigurationError(
                f"mean={mean!r} is on the 0..255 scale, but frames are scaled to 0..1 before they "
                "are normalised. Divide mean and std by 255."
            )
        if not all(0 < value <= 4 for value in deviations):
            raise ConfigurationError(
                f"std={std!r} must be above 0 and on the 0..1 scale. Divide it by 255 if it is not."
            )
        return cls(dtype, layout, means, deviations)

    @functools.cached_property
    def channels(self) -> int:
        return FORMATS[self.format][0]

    @functools.cached_property
    def top(self) -> int:
        """The highest level."""
        return 255 if FORMATS[self.format][1] == torch.uint8 else 65535

    @property
    def bits_type(self) -> str:
        """The NumPy type that holds a value's bits."""
        return f"u{self.dtype.itemsize}"

    def shape(self, clips: int, frames: int, size: Size) -> list[int]:
        lengths = {"T": frames, "H": size[0], "W": size[1], "C": self.channels}
        return [clips, *(lengths[axis] for axis in self.layout)]

    def steps(self, frames: int, size: Size) -> tuple[int, int, int, int]:
        """In a clip, the bytes from one frame, channel, row and column to the next."""
        item, channels = self.dtype.itemsize, self.channels
        row, plane = size[1] * item, size[0] * size[1] * item
        if self.layout == "THWC":
            return channels * plane, item, channels * row, channels * item
        if self.layout == "TCHW":
            return channels * plane, plane, row, item
        return plane, frames * plane, row, item

    @functools.cached_property
    def table(self) -> NDArray[np.uint64] | None:
        """For each channel and level, the bits of its float. Every route looks values up here."""
        if not self.dtype.is_floating_point:
            return None
        table = self._values().view(torch.uint8).numpy().view(self.bits_type).astype(np.uint64)
        # The core holds its address, so threads that ask at once must all get the one that is kept.
        return vars(self).setdefault("table", table)  # type: ignore[no-any-return]

    def blacken(self, clip: torch.Tensor) -> None:
        if self.format != "rgb24":
            clip.view(torch.uint8).zero_()
            return
        levels = (16, 128, 128) if self.ycbcr else (0, 0, 0)
        for channel, (values, level) in enumerate(zip(self._values(), levels, strict=True)):
            clip.select(self.layout.index("C"), channel).fill_(values[level].item())

    def values_of(self, levels: torch.Tensor, channel_axis: int) -> torch.Tensor:
        """The levels, scaled and normalised in a new tensor. Every device rounds them alike."""
        exact = torch.float64 if self.dtype == torch.float64 else torch.float32
        if self.dtype == torch.uint8:
            levels = levels.round() if levels.is_floating_point() else levels
            levels = levels if levels.dtype == torch.uint8 else levels.clamp(0, 255)
            return levels.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        values = levels.to(exact, copy=True, memory_format=torch.contiguous_format)
        terms = np.array([self.mean, self.std])[:, : values.shape[channel_axis]] * 255
        mean, std = torch.tensor(terms, dtype=exact, device=levels.device)
        values.movedim(channel_axis, -1).sub_(mean).div_(std)
        return values.to(self.dtype)

    def _values(self) -> torch.Tensor:
        return self.values_of(torch.arange(256, device="cpu").expand(3, 256), 0)


@functools.cache
def plain_pixels(format: str, layout: str) -> Pixels:
    """Pixels that keep the levels of a format, unscaled."""
    return Pixels(FORMATS[format][1], layout, (0, 0, 0), (1, 1, 1), format=format)


LEVELS = plain_pixels("rgb24", "THWC")
"""The pixels that `augment` is given."""


@dataclass
class OutputOptions:
    """The arguments about decoding and delivery that all sources share."""

    pixels: Pixels
    augment: Callable[[Any], Any] | None = None
    skip_bad: bool = False
    decoders: int | None = None
    cpu_threads: int | None = None
    graphs: dict[tuple[torch.device, int], Any] = field(default_factory=dict)
    """What the engine keeps of `augment` between its builds, by device and batch size."""

    def __post_init__(self) -> None:
        if self.augment is not None and not callable(self.augment):
            raise ConfigurationError(
                "augment must be a function from a DALI data node to another, not "
                f"{self.augment!r}."
            )
        if self.decoders is not None:
            self.decoders = whole_number("decoders", self.decoders, 1, MAX_DECODERS)
        if self.cpu_threads is not None:
            self.cpu_threads = whole_number("cpu_threads", self.cpu_threads, 0, MAX_DECODERS)

    def decoded_pixels(self, format: str) -> Pixels:
        """What the decoders write for a clip: finished pixels, or the levels for `augment`."""
        if format != "rgb24":
            return plain_pixels(format, self.pixels.layout)
        return self.pixels if self.augment is None else LEVELS


def _channels(name: str, value: Any, default: float) -> tuple[float, ...]:
    if value is None:
        return (default,) * 3
    try:
        values = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        channels = tuple(values.flatten().expand(3).tolist())
    except (TypeError, ValueError, RuntimeError):
        channels = (math.nan,)
    if not all(map(math.isfinite, channels)):
        raise ConfigurationError(f"{name} must be one number or three (RGB), not {value!r}.")
    return channels
