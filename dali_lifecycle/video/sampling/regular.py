"""The recipe of a `VideoSource`: which frames and which box each clip takes, and its batches.

Released versions pin the draws, so their number and order must not change.
"""

import bisect
import copy
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._core.arguments import one_of, whole_number
from ..._core.seeds import derive
from ...errors import ConfigurationError
from ..index.video import Video
from ..index.videoset import VideoSet, infos_of
from ..manifest.messages import printable
from ..scanning.container import MAX_SIDE
from ..scanning.info import VideoInfo, count_kinds
from ..storage import Unreadable
from .plans import (
    INTERPOLATIONS,
    BatchPlan,
    ClipPlan,
    ClipStack,
    Draw,
    Size,
    View,
    Workload,
    digest_of,
)

CROP_MODES = ("center", "random", "random_resized", "three")
EXTRAS = ("frames", "times", "mask", "box", "flipped")
MAX_COUNT = 10**10
MAX_FPS = 10**6
MAX_TICKS = 2**27
_NUMBER_TYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}


class Timing:
    """Which frames make a clip. It takes and checks the arguments of `VideoSource`."""

    def __init__(
        self, frames: Any, stride: Any, fps: Any, clips: Any, clip_step: Any, random_start: bool
    ) -> None:
        self.spread = isinstance(stride, str)
        if self.spread and stride != "spread":
            raise ConfigurationError(f'stride must be a whole number or "spread", not {stride!r}.')
        if fps is not None and not (isinstance(fps, numbers.Real) and 0 < fps <= MAX_FPS):  # type: ignore[operator]
            raise ConfigurationError(
                f"fps must be a number above 0, up to the limit of {MAX_FPS:,}, not {fps!r}."
            )
        if self.spread and (fps is not None or clip_step is not None):
            raise ConfigurationError(
                'stride="spread" covers the whole video, so fps and clip_step have no meaning.'
            )
        if clip_step is not None and clips != 1:
            raise ConfigurationError(
                "clips_per_video and clip_step both place the clips. Pass one."
            )
        count = functools.partial(whole_number, minimum=1, limit=MAX_COUNT)
        self.frames = count("frames", frames)
        self.stride = 1 if self.spread else count("stride", stride)
        self.clips_per_video = count("clips_per_video", clips)
        self.clip_step = None if clip_step is None else count("clip_step", clip_step)
        self.fps = None if fps is None else float(fps)
        self.random_start = random_start
        self.span = (self.frames - 1) * self.stride + 1

    def steps_in(self, videos: VideoSet, to_the_end: bool) -> tuple[list[int], int]:
        """How many clips `clip_step` takes from each video, and the frames that no clip reaches."""
        lengths = np.array([len(self._timeline(video)) for video in videos], np.int64)
        step, slack = self.clip_step or 1, np.maximum(0, lengths - min(self.span, MAX_COUNT))
        # A padded clip follows the full ones, unless it would start past the last frame.
        padded = (slack % step > 0) & ((slack // step + 1) * step < lengths)
        left_out = 0 if to_the_end else int((slack % step)[padded].sum())
        return (slack // step + 1 + padded * to_the_end).tolist(), left_out

    def clip(self, video: Video, number: int, random: Random) -> tuple[int, ...]:
        """The frame numbers of a video's clip. A video that is too short gives fewer."""
        if self.spread:
            return self._spread(video, number, random)
        timeline = self._timeline(video)
        slack = max(0, len(timeline) - self.span)
        if self.clip_step is not None:
            start = number * self.clip_step
        elif self.random_start:
            start = _draw_below(random, slack + 1)
        elif self.clips_per_video == 1:
            start = slack // 2
        else:
            start = round(slack * number / (self.clips_per_video - 1))
        chosen = timeline[start : start + self.span : self.stride]
        return tuple(chosen if isinstance(chosen, range) else chosen.tolist())

    def _timeline(self, video: Video) -> "range | NDArray[np.int32]":
        """The frames that `stride` and `clip_step` count in."""
        if self.fps is None:
            return range(video.first, video.end)
        stretch = video.first, video.end, self.fps
        try:
            return _resampled(video.info, *stretch)
        except Unreadable:
            # Decoding will report the file. Its estimated times are cached under another key.
            return _resampled(video.info._replace(load_times=None), *stretch)

    def _spread(self, video: Video, number: int, random: Random) -> tuple[int, ...]:
        length = video.end - video.first
        found = []
        for part in range(self.frames):
            if self.random_start:
                low, high = length * part // self.frames, length * (part + 1) // self.frames
                found.append(low + _draw_below(random, high - low))
            else:
                place = 2 * (part * self.clips_per_video + number) + 1
                found.append(length * place // (2 * self.frames * self.clips_per_video))
        return tuple(video.first + frame for frame in found)


class Framing:
    """Which box of a frame a clip shows. It takes and checks the arguments of `VideoSource`."""

    def __init__(
        self, resize: Any, crop: Any, mode: Any, hflip: Any, scale: Any, ratio: Any, kernel: Any
    ) -> None:
        if isinstance(resize, range):
            if not resize:
                raise ConfigurationError(f"resize={resize} is empty. Try range(256, 321).")
            _side("resize", resize[0]), _side("resize", resize[-1])
        elif isinstance(resize, tuple | list):
            resize = _size("resize", resize)
        elif resize is not None:
            resize = range(_side("resize", resize), resize + 1)
        self.resize: range | Size | None = resize
        self.mode = one_of("crop_mode", mode, CROP_MODES)
        if crop is None and mode != "center":
            raise ConfigurationError(f'crop_mode="{mode}" needs a size. Pass crop=224.')
        if not isinstance(hflip, numbers.Real) or not 0 <= float(hflip) <= 1:
            raise ConfigurationError(f"hflip is a chance from 0 to 1, not {hflip!r}.")
        self.crop = None if crop is None else _size("crop", crop)
        self.hflip = float(hflip)
        self.scale, self.ratio = _bounds("scale", scale), _bounds("ratio", ratio)
        self.interpolation = one_of("interpolation", kernel, INTERPOLATIONS)
        self.views = 3 if mode == "three" else 1

    def view(self, upright: Size, number: int, random: Random) -> View:
        """One of a clip's `views`. All of them make the same draws."""
        choices = len(self.resize) if isinstance(self.resize, range) else 1
        full = self.resized(upright, _draw_below(random, choices))
        mirrored = random.random() < self.hflip
        box = size = self.crop or full
        top, left = (full[0] - box[0]) // 2, (full[1] - box[1]) // 2
        if self.mode == "random_resized":
            box = self._random_box(full, random)
        if self.mode in ("random", "random_resized"):
            top = _draw_below(random, full[0] - box[0] + 1)
            left = _draw_below(random, full[1] - box[1] + 1)
        elif self.mode == "three" and full[1] >= full[0]:
            left = (full[1] - box[1]) * number // 2
        elif self.mode == "three":
            top = (full[0] - box[0]) * number // 2
        y0, y1 = top * upright[0] / full[0], (top + box[0]) * upright[0] / full[0]
        x0, x1 = left * upright[1] / full[1], (left + box[1]) * upright[1] / full[1]
        return View(y0, x0, y1, x1, size, mirrored, False, self.interpolation)

    def resized(self, upright: Size, choice: int) -> Size:
        """The size before the crop. `choice` is an index into a range of short sides."""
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


@dataclass(eq=False)
class RegularRecipe:
    """Meets the `Recipe` protocol. Samples are numbered by video, then clip, then view."""

    videos: VideoSet
    timing: Timing
    framing: Framing
    extras: tuple[str, ...]
    batch_size: int
    shuffle: bool
    weighted: bool
    whole_videos: bool = False

    def __post_init__(self) -> None:
        self._kinds = count_kinds(infos_of(self.videos))
        each = self.timing.clips_per_video
        self._clips_before: Sequence[int] = range(0, len(self.videos) * each + 1, each)
        self.frames_left_out = 0
        if self.timing.clip_step is not None:
            steps, self.frames_left_out = self.timing.steps_in(self.videos, self.whole_videos)
            self._clips_before = [0, *itertools.accumulate(steps)]
        self.samples = self._clips_before[-1] * self.framing.views
        self.size = self._largest_size()

    def bounds(self) -> NDArray[np.int64]:
        """Each video's first sample, and then the number of samples."""
        return np.array(self._clips_before, np.int64) * self.framing.views

    def fingerprint(self) -> str:
        return digest_of(self.videos)

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        in_order = self.samples > len(self.videos) and not (self.shuffle or self.weighted)
        frames = self.timing.frames
        return Workload(self._kinds, frames * math.prod(self.size), frames, in_order)

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        # Each clip seeds the generator, so the costly seeding in `Random()` is skipped.
        seed, random = derive("draws", seed, epoch), Random.__new__(Random)
        clips, real = zip(*(self._clip(seed, draw, random) for draw in draws), strict=True)
        stack, videos = ClipStack(list(clips)), [clip.video for clip in clips]
        content: dict[str, Any] = {
            "video": stack,
            "label": self._labels(videos),
            "index": np.array([video.row for video in videos]),
            "start": np.array([clip.frames[0] for clip in clips]),
            "valid": None,
        }
        content |= {name: _extra(name, clips, real) for name in self.extras}
        for place, (key, kind) in enumerate(self.videos.column_types.items()):
            content[key] = _column(kind, [video.cells[place] for video in videos])
        return BatchPlan(content, [stack], [draw.valid for draw in draws])

    def _clip(self, seed: int, draw: Draw, random: Random) -> tuple[ClipPlan, int]:
        """A sample, and the number of its frames that are not padding."""
        before, views = self._clips_before, self.framing.views
        if self.weighted:
            # A video that is drawn twice gives two different clips.
            random.seed(seed << 64 | draw.place)
            at = draw.item
            clip, view = divmod(_draw_below(random, (before[at + 1] - before[at]) * views), views)
        else:
            clip, view = divmod(draw.item, views)
            random.seed(draw.repeat << 96 | seed << 64 | clip)
            at = bisect.bisect_right(before, clip) - 1
            clip -= before[at]
        video = self.videos[at]
        frames = self.timing.clip(video, clip, random)
        padding = (video.end - 1,) * (self.timing.frames - len(frames))
        framed = self.framing.view(video.info.upright_size, view, random)
        return ClipPlan(video, frames + padding, framed), len(frames)

    def _labels(self, videos: list[Video]) -> Any:
        if not self.videos.multi_label:
            return np.array([video.label for video in videos])
        labels = np.zeros((len(videos), len(self.videos.classes)), np.float32)
        for row, video in zip(labels, videos, strict=True):
            row[np.array(video.label, np.intp)] = 1
        return labels

    def _largest_size(self) -> Size:
        """The size of the largest sample. Raises if the crop does not fit, or if sizes differ."""
        crop = self.framing.crop
        uprights = {
            self.framing.resized(kind.upright_size, choice): kind.upright_size
            for kind in reversed(self._kinds)
            for choice in (0, -1)
        }

        def described(size: Size) -> str:
            path = next(v.path for v in self.videos if v.info.upright_size == uprights[size])
            return f'{size[1]}x{size[0]} ("{printable(path)}")'

        if crop is None and len(uprights) > 1 and self.batch_size > 1:
            first, second = map(described, list(uprights)[:2])
            raise ConfigurationError(
                f"Clips of {first} and of {second} cannot share a batch. Pass crop=224, or "
                "resize=(height, width)."
            )
        if crop is not None and self.framing.mode != "random_resized":
            for size in uprights:
                if size[0] < crop[0] or size[1] < crop[1]:
                    raise ConfigurationError(
                        f"A crop of {crop[1]}x{crop[0]} does not fit frames of "
                        f"{described(size)}. Pass resize={max(crop)} or more, or crop less."
                    )
        return crop or max(uprights, key=math.prod, default=(1, 1))


def checked_extras(extras: Any) -> tuple[str, ...]:
    several = isinstance(extras, Iterable) and not isinstance(extras, str)
    names = tuple(extras) if several else (extras,)
    if unknown := [name for name in names if name not in EXTRAS]:
        raise ConfigurationError(f"extras may name any of {EXTRAS}, but not {unknown[0]!r}.")
    return tuple(name for name in EXTRAS if name in names)


def _draw_below(random: Random, count: int) -> int:
    """Unlike `randrange`, `random()` gives the same numbers in every version of Python."""
    return int(random.random() * count)


@functools.lru_cache(64)  # The clips of one video share this work.
def _resampled(info: VideoInfo, first: int, end: int, fps: float) -> NDArray[np.int32]:
    """The frame on screen at each tick of `fps`, or the one less than half a frame away."""
    times = (info.load_times or info.times)()[first:end]
    times = times - times[0]
    gaps = np.diff(times, append=times[-1] + 1 / info.rate)
    last_gap = gaps[-2] if len(gaps) > 1 else gaps[-1]
    # The margin keeps rounded timestamps from adding a tick at the end.
    count = max(1, math.ceil((times[-1] + last_gap) * fps - 0.05))
    if count > MAX_TICKS:
        raise ConfigurationError(
            f"fps={fps:g} would make {count:,} frames of a video of {times[-1]:.0f} s, past the "
            f"limit of {MAX_TICKS:,}. Lower it."
        )
    ticks = np.arange(count) / fps + 0.47 * gaps.min()
    return np.asarray(first + np.searchsorted(times, ticks, side="right") - 1, np.int32)


def _extra(name: str, clips: Sequence[ClipPlan], real: Sequence[int]) -> Any:
    if name == "frames":
        return np.array([clip.frames for clip in clips])
    if name == "times":
        return np.array([clip.video.info.times_of(clip.frames) for clip in clips])
    if name == "mask":
        return np.arange(len(clips[0].frames)) < np.array(real)[:, None]
    views = [clip.view for clip in clips]
    if name == "box":
        return np.array([(v.top, v.left, v.bottom - v.top, v.right - v.left) for v in views])
    return np.array([view.mirrored for view in views])


def _column(kind: type, cells: list[Any]) -> Any:
    """Numbers as a tensor, and anything else as a list."""
    if kind in _NUMBER_TYPES:
        return torch.tensor(cells, dtype=_NUMBER_TYPES[kind])
    if kind is list:
        with suppress(ValueError, TypeError):  # Lists of different lengths stay lists.
            return torch.from_numpy(np.array(cells))
    return copy.deepcopy(cells)


def _side(name: str, value: Any) -> int:
    return whole_number(name, value, 1, MAX_SIDE)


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
