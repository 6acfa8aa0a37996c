"""The recipe of a `VideoSource`: clips of one shape, cut by its arguments."""

import bisect
import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from random import Random
from typing import Any

import numpy as np
import torch

from ..._core.seeds import derive
from ...errors import ConfigurationError
from ..index.video import Video
from ..index.videoset import VideoSet, infos_of
from ..manifest.messages import printable
from ..scanning.info import count_kinds
from .framing import Framing
from .plans import BatchPlan, ClipPlan, ClipStack, Draw, Size, View, Workload, digest_of
from .timing import Sampling, draw_below

EXTRAS = ("frames", "times", "mask", "box", "flipped")
_NUMBER_TYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}


def checked_extras(extras: Any) -> tuple[str, ...]:
    names = (
        (extras,) if isinstance(extras, str) or not isinstance(extras, Iterable) else tuple(extras)
    )
    if unknown := [name for name in names if name not in EXTRAS]:
        raise ConfigurationError(f"extras may name any of {EXTRAS}, but not {unknown[0]!r}.")
    return tuple(name for name in EXTRAS if name in names)


class RegularRecipe:
    """Meets the `Recipe` protocol. Samples are numbered by video, then clip, then view."""

    def __init__(
        self,
        videos: VideoSet,
        sampling: Sampling,
        framing: Framing,
        extras: tuple[str, ...],
        shuffle: bool,
        weighted: bool,
    ) -> None:
        self._videos = videos
        self._sampling = sampling
        self._framing = framing
        self._extras = extras
        self._shuffle = shuffle
        self._weighted = weighted
        self._kinds = count_kinds(infos_of(videos))
        each = sampling.clips_per_video
        self._clips_before: Sequence[int] = range(0, len(videos) * each + 1, each)
        if sampling.clip_step is not None:
            self._clips_before = [0, *itertools.accumulate(map(sampling.count, videos))]
        self.samples = self._clips_before[-1] * framing.views

    def largest_size(self, batch_size: int) -> Size:
        """Of a sample. Raises if the crop does not fit, or if sizes cannot share a batch."""
        framing = self._framing
        uprights = {
            size: kind.upright_size
            for kind in reversed(self._kinds)
            for size in framing.resized_sizes(kind.upright_size)
        }

        def described(size: Size) -> str:
            path = next(v.path for v in self._videos if v.info.upright_size == uprights[size])
            return f'{size[1]}x{size[0]} ("{printable(path)}")'

        if framing.crop is None and len(uprights) > 1 and batch_size > 1:
            first, second = map(described, list(uprights)[:2])
            raise ConfigurationError(
                f"Clips of {first} and of {second} cannot share a batch. Pass crop=224, or "
                "resize=(height, width)."
            )
        if framing.crop is not None and framing.mode != "random_resized":
            for size in uprights:
                if size[0] < framing.crop[0] or size[1] < framing.crop[1]:
                    raise ConfigurationError(
                        f"A crop of {framing.crop[1]}x{framing.crop[0]} does not fit frames of "
                        f"{described(size)}. Pass resize={max(framing.crop)} or more, or crop less."
                    )
        return framing.crop or max(uprights, key=math.prod)

    def fingerprint(self) -> str:
        return digest_of(self._videos)

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        sampling, framing = self._sampling, self._framing
        sizes = [framing.largest_size(kind.upright_size) for kind in self._kinds]
        pixels = sampling.frames * max(map(math.prod, sizes))
        several = self.samples > len(self._videos)
        in_order = several and not self._shuffle and not self._weighted
        return Workload(self._kinds, pixels, sampling.frames, in_order)

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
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
        content |= {name: _extra(name, clips, real) for name in self._extras}
        for place, (key, kind) in enumerate(self._videos.column_types.items()):
            content[key] = _column(kind, [video.cells[place] for video in videos])
        return BatchPlan(content, [stack], [draw.valid for draw in draws])

    def _clip(self, seed: int, draw: Draw, random: Random) -> tuple[ClipPlan, int]:
        """A sample, and the number of its frames that are not padding."""
        before, views = self._clips_before, self._framing.views
        if self._weighted:
            # A video that is drawn twice gives two different clips.
            random.seed(seed << 64 | draw.place)
            at = draw.item
            clip, view = divmod(draw_below(random, (before[at + 1] - before[at]) * views), views)
        else:
            clip, view = divmod(draw.item, views)
            random.seed(draw.repeat << 96 | seed << 64 | clip)
            at = bisect.bisect_right(before, clip) - 1
            clip -= before[at]
        video = self._videos[at]
        frames = self._sampling.clip(video, clip, random)
        padding = (video.end - 1,) * (self._sampling.frames - len(frames))
        framed: View = self._framing.view(video.info.upright_size, view, random)
        return ClipPlan(video, frames + padding, framed), len(frames)

    def _labels(self, videos: list[Video]) -> Any:
        if not self._videos.multi_label:
            return np.array([video.label for video in videos])
        labels = np.zeros((len(videos), len(self._videos.classes)), np.float32)
        for row, video in zip(labels, videos, strict=True):
            row[np.array(video.label, np.intp)] = 1
        return labels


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
