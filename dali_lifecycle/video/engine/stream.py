"""A loader's live stream of video batches."""

from collections.abc import Iterator
from typing import Any

from ..._core.cursor import Bookmark, Cursor
from ..._core.interrupts import uninterrupted
from ..._core.seeds import derive
from ..._core.source import Placement
from ..decoding.config import BatchNeeds, DecoderConfig
from ..planning.epoch import EpochOrder
from ..sampling.pixels import OutputOptions
from ..sampling.plans import BatchPlan, Recipe
from .assembler import Assembler
from .outage import Outage
from .pool import DecoderPool
from .prefetcher import BatchPrefetcher


class VideoStream:
    """Meets the `Stream` protocol."""

    hands_over = True

    def __init__(
        self,
        placement: Placement,
        cursor: Cursor,
        recipe: Recipe,
        order: EpochOrder,
        options: OutputOptions,
        needs: BatchNeeds,
        config: DecoderConfig,
        pool: DecoderPool,
        outage: Outage,
    ) -> None:
        self.size = order.epoch_size(placement)
        # Under a budget the loader may stay live, and then its next pass should start warm.
        self.spans_epochs = placement.budget is not None
        self._bookmark = cursor.bookmark
        self._left = self.size.batches - cursor.position
        """Batches to deliver in the epoch in which the stream was opened."""
        self._pool = pool
        self._outage = outage
        # An `epoch_size` may be far more, or far less, than the source has.
        self._whole = self.size.samples if self.size.data_size == order.size else order.size
        self.last_valid: list[bool] = []
        plans = _plans(
            placement, cursor, recipe, order, self.spans_epochs and self.size.batches > 0
        )
        counted = needs.batch_bytes if placement.budget is not None and config.ahead else None
        assembler = Assembler(placement.device, options, pool.health, counted)
        largest = min(order.batch_size, self.size.data_size)
        self._prefetcher = BatchPrefetcher(
            placement.name, pool.fetching_ahead(plans), pool, assembler, largest, config
        )

    def start(self) -> None:
        with uninterrupted():
            self._prefetcher.start()

    def request(self) -> None:
        """Begin the batch that the next `read` gives. Any thread may ask, even in a finaliser."""
        self._prefetcher.request()

    def read(self) -> tuple[Any, Bookmark | None]:
        batch = self._prefetcher.take()
        self._outage.note(batch, self._whole)
        self._left -= 1
        self.last_valid = batch.valid
        return batch.delivered(self._pool.device), self._bookmark if self._left >= 0 else None

    def busy_seconds(self) -> dict[str, float]:
        return self._prefetcher.busy_seconds | self._pool.busy_seconds()

    def close(self, keep: dict[str, Any] | None = None) -> None:
        with uninterrupted():
            try:
                self._prefetcher.close()
            finally:
                self._pool.close(keep)


def _plans(
    placement: Placement, cursor: Cursor, recipe: Recipe, order: EpochOrder, endless: bool
) -> Iterator[tuple[BatchPlan, int]]:
    """Each batch from `cursor` on, with the seed for its `augment`."""
    while True:
        for position, draws in enumerate(order.batches(placement, cursor), cursor.position):
            seed = derive("augment", placement.seed, placement.rank, cursor.epoch, position)
            yield recipe.plan(placement.seed, cursor.epoch, draws), seed
        if not endless:
            return
        cursor = cursor.next_epoch()
