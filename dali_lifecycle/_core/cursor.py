"""Where a loader stands, and the rules by which it moves."""

from dataclasses import dataclass, replace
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
