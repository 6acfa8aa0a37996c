"""Where a loader stands in an epoch, and how the epoch's samples are shared among ranks."""

from dataclasses import dataclass, field, replace
from typing import Any

Bookmark = dict[str, Any]
"""Plain data with which a source returns to a position."""


@dataclass(frozen=True)
class Cursor:
    """An epoch and the number of batches delivered in it."""

    epoch: int = 0
    position: int = 0
    bookmark: Bookmark | None = None
    ended: bool = False
    """This pass has raised `StopIteration`."""
    loaded: bool = False
    """The cursor came from a saved state, and has not moved since."""
    resharded: bool = False
    """That state had another batch size or number of ranks, so it counted other batches."""
    lead: tuple[int, ...] = ()
    """With an `epoch_size`, epochs walk through each bucket's samples. Resuming under another
    batch size or number of ranks shifts that walk for good, by this many samples in each bucket."""

    @property
    def place(self) -> tuple[Any, ...]:
        """Cursors with equal places stand before the same batch."""
        return self.epoch, self.position, self.lead, (self.bookmark or {}).get("seen")

    def top_of(self, epoch: int) -> "Cursor":
        return Cursor(epoch, lead=self.lead)

    def next_epoch(self) -> "Cursor":
        return self.top_of(self.epoch + 1)

    def after_batch(self, bookmark: Bookmark | None) -> "Cursor":
        return Cursor(self.epoch, self.position + 1, bookmark, lead=self.lead)

    def after_stop(self) -> "Cursor":
        return Cursor(self.epoch, self.position, ended=True, lead=self.lead)

    def for_new_pass(self) -> "Cursor":
        """Where `iter()` starts. Trainers call it twice in a row, so that must skip no epoch."""
        if self.ended or (self.position > 0 and not self.loaded):
            return self.next_epoch()
        return self

    def for_epoch(self, epoch: int) -> "Cursor":
        if self.loaded and epoch == self.epoch:
            return replace(self, ended=False)
        return self.top_of(epoch)

    def upcoming(self, batches: int) -> "Cursor":
        """The place of the next batch to be delivered, when an epoch has `batches`."""
        return self.next_epoch() if self.position >= batches else self


@dataclass(frozen=True)
class EpochSize:
    """The size of one rank's epoch."""

    data_size: int
    """Samples in the data set, over all ranks."""
    batch_size: int
    samples: int
    """Samples that this rank delivers, repeats included."""
    padding: int = field(default=0, kw_only=True)
    """The repeats. In a factory's epoch they come last."""

    @property
    def batches(self) -> int:
        return -(-self.samples // self.batch_size)

    def size_of_batch(self, position: int) -> int:
        return min(self.batch_size, self.samples - position * self.batch_size)

    def valid_in_batch(self, position: int) -> list[bool]:
        own = self.samples - self.padding - position * self.batch_size
        return [row < own for row in range(self.size_of_batch(position))]


def even_share(size: int, rank: int, ranks: int) -> range:
    """A rank's part of `size` samples, cut where DALI's readers cut their shards."""
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def epoch_size_of(
    size: int, batch_size: int, rank: int, ranks: int, *, drop_last: bool, pad: bool
) -> EpochSize:
    """A rank's epoch. With `pad`, all ranks take equally many steps, with the fewest repeats."""
    samples = own = len(even_share(size, rank, ranks))
    if drop_last:
        samples = (size // ranks if pad else samples) // batch_size * batch_size
    elif pad and size:
        steps = -(-size // (batch_size * ranks))
        samples = max(samples, (steps - 1) * batch_size + 1)
    return EpochSize(size, batch_size, samples, padding=max(0, samples - own))


def places_in_batch(size: int, batch_size: int, rank: int, ranks: int, position: int) -> range:
    """The places in the epoch's order that make a rank's batch; empty where it needs padding.

    Each step takes the next stretch of the order, so what all ranks have delivered is always a
    prefix of it. That is what lets a run resume on another number of ranks.
    """
    first = position * batch_size * ranks
    share = even_share(min(batch_size * ranks, size - first), rank, ranks)
    return range(first + share.start, first + share.stop)
