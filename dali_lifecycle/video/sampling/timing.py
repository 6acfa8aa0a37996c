"""Which frames make a clip."""

import functools
import math
import numbers
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..index.video import Video
from ..scanning.info import VideoInfo
from ..storage import Unreadable

MAX_COUNT = 10**10
MAX_FPS = 10**6
MAX_TICKS = 2**27
TIMELINES_KEPT = 64
"""So that the clips of one video share the work of resampling it."""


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
        if fps is not None and not (isinstance(fps, numbers.Real) and 0 < fps <= MAX_FPS):  # type: ignore[operator]
            raise ConfigurationError(
                f"fps must be a number above 0, up to the limit of {MAX_FPS:,}, not {fps!r}."
            )
        if spread and (fps is not None or clip_step is not None):
            raise ConfigurationError(
                'stride="spread" covers the whole video, so fps and clip_step have no meaning.'
            )
        if clip_step is not None and clips != 1:
            raise ConfigurationError(
                "clips_per_video and clip_step both place the clips. Pass one."
            )
        return cls(
            _count("frames", frames),
            1 if spread else _count("stride", stride),
            spread,
            None if fps is None else float(fps),
            _count("clips_per_video", clips),
            None if clip_step is None else _count("clip_step", clip_step),
            random_start,
        )

    @property
    def span(self) -> int:
        """From a clip's first frame to its last, both included, counted at `fps` if given."""
        return (self.frames - 1) * self.stride + 1

    def count(self, video: Video) -> int:
        if self.clip_step is None:
            return self.clips_per_video
        return max(0, len(self._timeline(video)) - self.span) // self.clip_step + 1

    def clip(self, video: Video, number: int, random: Random) -> tuple[int, ...]:
        """The frame numbers of a video's clip. A video that is too short gives fewer."""
        if self.spread:
            return self._spread(video, number, random)
        timeline = self._timeline(video)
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
        return tuple(chosen if isinstance(chosen, range) else chosen.tolist())

    def _timeline(self, video: Video) -> "range | NDArray[np.int32]":
        if self.fps is None:
            return range(video.first, video.end)
        try:
            return _resampled(video.info, video.first, video.end, self.fps)
        except Unreadable:  # Reading the frames will report it. Nothing wrong must be kept.
            return _resampled(
                video.info._replace(load_times=None), video.first, video.end, self.fps
            )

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


def _count(name: str, value: Any) -> int:
    if (count := whole_number(name, value, 1)) > MAX_COUNT:
        raise ConfigurationError(f"{name} is past the limit of {MAX_COUNT:,}.")
    return count


@functools.lru_cache(TIMELINES_KEPT)
def _resampled(info: VideoInfo, first: int, end: int, fps: float) -> NDArray[np.int32]:
    """The frame on screen at each tick of `fps`, or the one less than half a frame away."""
    times = (info.load_times or info.times)()[first:end]
    times = times - times[0]
    gaps = np.diff(times, append=times[-1] + 1 / info.rate)
    last_gap = gaps[-2] if len(gaps) > 1 else gaps[-1]
    count = max(1, math.ceil((times[-1] + last_gap) * fps - 0.05))
    if count > MAX_TICKS:
        raise ConfigurationError(
            f"fps={fps:g} would make {count:,} frames of a video of {times[-1]:.0f} s, past the "
            f"limit of {MAX_TICKS:,}. Lower it."
        )
    ticks = np.arange(count) / fps + 0.47 * gaps.min()
    return np.asarray(first + np.searchsorted(times, ticks, side="right") - 1, np.int32)
