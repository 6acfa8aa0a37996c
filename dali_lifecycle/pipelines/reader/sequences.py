"""A reader's sequences, as the engine's workload."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.seeds import derive
from ...errors import ConfigurationError
from ...video.manifest.messages import printable
from ...video.planning.shuffle import Permutation
from ...video.sampling.plans import (
    BatchPlan,
    ClipPlan,
    ClipStack,
    Draw,
    Size,
    View,
    Workload,
    digest_of,
)
from ...video.scanning.info import VideoInfo
from .arguments import Arguments
from .collection import Collection

TICKS_A_SECOND = 10**7
"""DALI's classic reader rounds timestamps to the decoder's clock."""


@dataclass(frozen=True)
class BatchFacts:
    """What a batch holds beside its pixels. The engine passes it on untouched."""

    outputs: dict[str, NDArray[Any]]
    lengths: list[int]
    """Each sequence's frames before its padding."""


class Sequences:
    """Meets the `Recipe` protocol. `views` has the view for each size of picture."""

    def __init__(
        self, arguments: Arguments, collection: Collection, views: dict[Size, View]
    ) -> None:
        self.collection = collection
        self._arguments = arguments
        self._views = views
        self.sizes = {view.size for view in views.values()}
        self.largest_size = max(self.sizes, key=math.prod)
        windows = arguments.windows
        counts = windows.counts(collection.lengths)
        span = 1 if windows.tail or windows.uniform else windows.span
        self._before = np.concatenate([[0], counts.cumsum()])
        self._long_enough = np.flatnonzero(counts)
        self.count = int(self._before[-1])
        if not self.count:
            padding = 'pad_mode="edge"' if arguments.listing.experimental else "pad_sequences=True"
            raise ConfigurationError(
                f"No video gives a sequence: one spans {span} frames, and the longest video or "
                f"range has {collection.lengths.max()}. Lower sequence_length or stride, or pass "
                f"{padding}."
            )
        if self.count < (shards := arguments.sharding.shards):
            raise ConfigurationError(
                f"The videos give {self.count} sequences, fewer than the requested number of "
                f"shards, {shards}. Lower num_shards or step."
            )
        if len(short := np.flatnonzero(counts == 0)):
            collection.once.log(
                span,
                f"{len(short)} of {len(counts)} videos have fewer than {span} frames, and give no "
                f'sequence. One is "{printable(collection.paths[short[0]])}".',
            )

    def fingerprint(self) -> str:
        return digest_of(self.collection.videos)

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        length, kinds = self._arguments.length, self.collection.kinds
        in_order = self.count > len(self.collection.videos) and not self._arguments.sharding.shuffle
        pixels = length * math.prod(self.largest_size)
        return Workload(kinds, pixels, length, in_order)

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        items = [draw.item for draw in draws]
        return self._plan(items)._replace(replan=partial(self._replan, items))

    def _replan(self, items: list[int], seed: int, failures: Mapping[int, int]) -> BatchPlan:
        """A row tries a sequence of every video before it tries a second of any."""
        items, videos = items.copy(), len(self._long_enough)
        for row, count in failures.items():
            lap, turn = divmod(count - 1, videos)
            at = self._long_enough[Permutation(videos, derive(seed, row))[turn]]
            first, end = self._before[at : at + 2].tolist()
            items[row] = first + Permutation(end - first, derive(row, seed))[lap % (end - first)]
        return self._plan(items)

    def _plan(self, items: list[int]) -> BatchPlan:
        arguments = self._arguments
        clips, lengths = [], []
        numbers = np.full((len(items), arguments.length), -1, np.int32)
        times = np.full(numbers.shape, -1.0)
        for row, at in enumerate((self._before.searchsorted(items, "right") - 1).tolist()):
            video = self.collection.videos[at]
            number = items[row] - int(self._before[at])
            frames = arguments.windows.frames(video.first, video.end, number)
            lengths.append(len(frames))
            numbers[row, : len(frames)] = frames
            if arguments.timestamps:
                times[row, : len(frames)] = self._times(video.info, frames)
            # The last frame stands in for the padding, which is filled in afterwards.
            padded = (*frames, *[frames[-1]] * (arguments.length - len(frames)))
            clips.append(ClipPlan(video, padded, self._views[video.info.upright_size]))
        outputs: dict[str, NDArray[Any]] = {
            "labels": np.array([[clip.video.label] for clip in clips], np.int32),
            "scalar": numbers[:, :1].copy(),
            "sequence": numbers,
            "timestamps": times,
        }
        stacks = [ClipStack(clips)]
        if len(self.sizes) > 1:
            stacks = [ClipStack([clip], row) for row, clip in enumerate(clips)]
        content = {"stacks": stacks, "facts": BatchFacts(outputs, lengths)}
        return BatchPlan(content, stacks, [True] * len(clips))

    def _times(self, info: VideoInfo, frames: Sequence[int]) -> NDArray[np.float64]:
        """To the last bit as DALI's two readers work them out."""
        if not self._arguments.listing.experimental:
            return np.floor(info.times_of(frames) * TICKS_A_SECOND + 0.5) * (1 / TICKS_A_SECOND)
        if info.variable_rate:
            return info.times_of(frames)
        rate = Fraction(info.rate).limit_denominator()
        return np.array(frames, np.float64) * rate.denominator / rate.numerator
