"""The order of `whole_videos=True`: each rank takes some videos, and all their samples in turn."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from ..._core.epochs import Cursor, EpochSize
from ..._core.source import Placement
from ..._core.state import LoaderState
from ...errors import ConfigurationError
from ..sampling.plans import Draw
from .epoch import EpochOrder, _digest


class WholeOrder(EpochOrder):
    """A state's bookmark has the rank that saved it, and how many samples that rank had `seen`."""

    def __init__(self, bounds: NDArray[np.int64], batch_size: int) -> None:
        """`bounds` has each video's first sample, and then the number of samples."""
        super().__init__(int(bounds[-1]), batch_size, shuffle=False)
        self.identity["number of clips in a video"] = _digest(bounds)
        self._bounds = bounds
        self._owners: dict[int, NDArray[np.intp]] = {}

    def share(self, placement: Placement) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """This rank's videos, and their bounds among its own samples."""
        counts, ranks = np.diff(self._bounds), placement.ranks
        if ranks not in self._owners:
            self._owners[ranks] = _owners(counts, ranks)
        videos = np.flatnonzero(self._owners[ranks] == placement.rank)
        return videos, np.append(0, counts[videos].cumsum())

    def with_epoch_size(self, samples: int) -> NoReturn:
        raise ConfigurationError(
            f"epoch_size={samples:,} would cut videos apart, which whole_videos=True forbids. "
            "Leave it out, and pass fewer videos."
        )

    def epoch_size(self, placement: Placement) -> EpochSize:
        return EpochSize(self.size, self.batch_size, int(self.share(placement)[1][-1]))

    def batches(self, placement: Placement, cursor: Cursor) -> Iterator[list[Draw]]:
        (videos, bounds), (seen,) = self.share(placement), self._seen(cursor)
        for first in range(cursor.position * self.batch_size, bounds[-1], self.batch_size):
            rows = np.arange(max(first, seen), min(first + self.batch_size, bounds[-1]))
            at = bounds.searchsorted(rows, "right") - 1
            items = self._bounds[videos[at]] + rows - bounds[at]
            yield [Draw(item, item, True) for item in items.tolist()]

    def some_draws(self, count: int) -> dict[int, list[Draw]]:
        return super().some_draws(count) if self.size else {1: []}

    def reshard(self, placement: Placement, saved: LoaderState) -> Cursor | None:
        """Ranks do not keep step, so a place within an epoch says nothing about another rank."""
        mark, size = saved.bookmark or {}, self.epoch_size(placement)
        is_own = saved.ranks == placement.ranks and mark.get("rank") == placement.rank
        if saved.finished:
            ended = saved.ended or not is_own
            return replace(saved.cursor, position=size.batches, bookmark=None, ended=ended)
        if not saved.begun:
            return saved.cursor
        if not is_own:
            return None
        seen = self._seen(saved.cursor)[0]
        return replace(saved.cursor, position=seen // self.batch_size, bookmark={"seen": seen})


def _owners(counts: NDArray[np.int64], ranks: int) -> NDArray[np.intp]:
    """Each video's rank. From the longest on, a video goes to the rank that has least so far."""
    owners, loads = np.zeros(len(counts), np.intp), [(0, rank) for rank in range(ranks)]
    longest_first = (-counts).argsort(kind="stable")
    for video, count in zip(longest_first.tolist(), counts[longest_first].tolist(), strict=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + count, rank))
        owners[video] = rank
    return owners
