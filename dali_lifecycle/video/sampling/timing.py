"""Which frames make a clip."""

import math
import numbers
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..index.catalog import Video


def draw_below(random: Random, count: int) -> int:
    """Python keeps only `random()` the same from release to release."""
    return int(random.random() * count)


@dataclass(frozen=True)
class Sampling:
    frames: int
    stride: int
    spread: bool
    fps: float | None
    clips_per_video: int
    clip_step: int | None
    random_start: bool

    @classmethod
    def of(
        cls, frames: Any, stride: Any, fps: Any, clips: Any, clip_step: Any, random_start: bool
    ) -> "Sampling":
        """Check the arguments of `VideoSource`."""
        spread = isinstance(stride, str)
        if spread and stride != "spread":
            raise ConfigurationError(f'stride must be a whole number or "spread", not {stride!r}.')
        if fps is not None and not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
            raise ConfigurationError(f"fps must be a number above 0, not {fps!r}.")
        if spread and (fps is not None or clip_step is not None):
            raise ConfigurationError(
                'stride="spread" covers the whole video, so fps and clip_step have no meaning.'
            )
        if clip_step is not None and clips != 1:
            raise ConfigurationError(
                "clips_per_video and clip_step both place the clips. Pass one."
            )
        return cls(
            whole_number("frames", frames, 1),
            1 if spread else whole_number("stride", stride, 1),
            spread,
            None if fps is None else float(fps),
            whole_number("clips_per_video", clips, 1),
            None if clip_step is None else whole_number("clip_step", clip_step, 1),
            random_start,
        )

    @property
    def span(self) -> int:
        """From a clip's first frame to its last, both included, counted at `fps` if given."""
        return (self.frames - 1) * self.stride + 1

    @property
    def is_random(self) -> bool:
        return self.random_start and self.clip_step is None

    def count(self, video: Video) -> int:
        if self.clip_step is None:
            return self.clips_per_video
        length = video.end - video.first if self.fps is None else len(self._resampled(video))
        return max(0, length - self.span) // self.clip_step + 1

    def clip(self, video: Video, number: int, random: Random) -> tuple[int, ...]:
        """The frame numbers of a video's clip."""
        if self.spread:
            return self._spread(video, number, random)
        timeline = range(video.first, video.end) if self.fps is None else self._resampled(video)
        slack = max(0, len(timeline) - self.span)
        if self.clip_step is not None:
            start = number * self.clip_step
        elif self.random_start:
            start = draw_below(random, slack + 1)
        elif self.clips_per_video == 1:
            start = slack // 2
        else:
            start = round(slack * number / (self.clips_per_video - 1))
        chosen = timeline[start : start + self.span : self.stride]
        found = tuple(chosen if isinstance(chosen, range) else chosen.tolist())
        return found + (video.end - 1,) * (self.frames - len(found))

    def _spread(self, video: Video, number: int, random: Random) -> tuple[int, ...]:
        length = video.end - video.first
        found = []
        for part in range(self.frames):
            if self.random_start:
                low, high = length * part // self.frames, length * (part + 1) // self.frames
                found.append(low + draw_below(random, high - low))
            else:
                place = 2 * (part * self.clips_per_video + number) + 1
                found.append(length * place // (2 * self.frames * self.clips_per_video))
        return tuple(video.first + frame for frame in found)

    def _resampled(self, video: Video) -> NDArray[np.intp]:
        """The frame on screen at each tick of `fps`, or the one less than half a frame away."""
        assert self.fps is not None
        times = video.info.times()[video.first : video.end]
        times = times - times[0]
        gaps = np.diff(times, append=times[-1] + 1 / video.info.rate)
        last_gap = gaps[-2] if len(gaps) > 1 else gaps[-1]
        count = max(1, math.ceil((times[-1] + last_gap) * self.fps - 0.05))
        ticks = np.arange(count) / self.fps + 0.47 * gaps.min()
        shown: NDArray[np.intp] = np.searchsorted(times, ticks, side="right") - 1
        return video.first + shown
