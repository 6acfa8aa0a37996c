"""The type, scale and axis order of the `video` tensor."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import ConfigurationError
from .clips import Size

LAYOUTS = ("TCHW", "THWC", "CTHW")
DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Pixels:
    dtype: torch.dtype
    layout: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, dtype: Any, layout: Any, mean: Any, std: Any) -> "Pixels":
        """Check the arguments of `VideoSource`."""
        if dtype not in DTYPES:
            raise ConfigurationError(f"dtype must be one of {DTYPES}, not {dtype!r}.")
        if layout not in LAYOUTS:
            raise ConfigurationError(f"layout must be one of {LAYOUTS}, not {layout!r}.")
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

    def shape(self, clips: int, frames: int, size: Size) -> list[int]:
        lengths = {"T": frames, "H": size[0], "W": size[1], "C": 3}
        return [clips, *(lengths[axis] for axis in self.layout)]

    def blacken(self, clip: torch.Tensor) -> None:
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            clip.select(self.layout.index("C"), channel).fill_(0 - mean / std)


LEVELS = Pixels(torch.uint8, "THWC", (0, 0, 0), (1, 1, 1))
"""As `augment` sees them."""


def _channels(name: str, value: Any, default: float) -> tuple[float, ...]:
    try:
        values = torch.as_tensor(default if value is None else value, dtype=torch.float64).flatten()
        channels = tuple(values.expand(3).tolist())
    except (TypeError, ValueError, RuntimeError):
        channels = (math.nan,)
    if not all(map(math.isfinite, channels)):
        raise ConfigurationError(f"{name} must be one number or three (RGB), not {value!r}.")
    return channels
