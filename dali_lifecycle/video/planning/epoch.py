"""What every batch holds, from the seed and the epoch alone."""

import bisect
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from ..._core.cursor import Cursor
from ..._core.seeds import derive
from ..._core.shards import EpochSize, places_in_batch
from ..._core.source import Placement
from ..index.catalog import Video
from ..sampling.framing import View
from ..sampling.recipe import Recipe
from .order import Permutation


class Clip(NamedTuple):
    """One sample."""

    video: Video
    frames: tuple[int, ...]
    view: View
    valid: bool


def seen_before(cursor: Cursor) -> int:
    """How much of the epoch's order was delivered on another number of ranks."""
    seen = (cursor.bookmark or {}).get("seen", 0)
    return seen if isinstance(seen, int) else 0


def plan_epoch(
    source: Recipe, placement: Placement, extent: EpochSize, cursor: Cursor
) -> Iterator[list[Clip]]:
    """This rank's batches from `cursor` to the end of its epoch."""
    size, seen = extent.data_size, seen_before(cursor)
    order = Permutation(size, derive(placement.seed, cursor.epoch)) if source.shuffle else None
    clips = _Clips(source, derive("draws", placement.seed, cursor.epoch))
    for position in range(cursor.position, extent.batches):
        places = places_in_batch(size, extent.batch_size, placement.rank, placement.ranks, position)
        yield [
            clips.get(place if order is None else order[place], bool(places) and place >= seen)
            for place in places or [placement.rank % size]
        ]


def plan_endlessly(
    source: Recipe, placement: Placement, extent: EpochSize, cursor: Cursor
) -> Iterator[list[Clip]]:
    """As `plan_epoch`, and then every later epoch."""
    while extent.batches:
        yield from plan_epoch(source, placement, extent, cursor)
        cursor = cursor.next_epoch()


class _Clips:
    """One epoch's samples by number. A window of them is planned before the first batch."""

    def __init__(self, source: Recipe, seed: int) -> None:
        self._source = source
        self._seed = seed
        self._random = Random(0)
        self._draws = source.sampling.is_random or source.framing.is_random
        self._fixed_views: dict[tuple[int, ...], View] = {}

    def get(self, sample: int, valid: bool) -> Clip:
        source = self._source
        clip, number = divmod(sample, source.framing.views)
        at = bisect.bisect_right(source.clips_before, clip) - 1
        video = source.videos[at]
        if self._draws:
            self._random.seed(self._seed << 64 | clip)
        frames = source.sampling.clip(video, clip - source.clips_before[at], self._random)
        key = video.info.height, video.info.width, video.info.orientation, number
        view = self._fixed_views.get(key)
        if view is None:
            view = source.framing.view(video.info, number, self._random)
            if not source.framing.is_random:
                self._fixed_views[key] = view
        return Clip(video, frames, view, valid)
