"""What a loader asks of a source. Users' pipelines and video sources both meet it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from .epochs import Bookmark, Cursor, EpochSize
from .report import Estimate

Identity = Mapping[str, str | int | bool]
SpareParts = dict[str, Any]
"""Costly parts, such as video decoders, on their way between streams. Each has a `close()`."""


@dataclass(frozen=True)
class Placement:
    """Everything outside a source on which its batches depend."""

    name: str
    device: torch.device
    rank: int
    ranks: int
    seed: int
    drop_last: bool
    pad_shards: bool
    budget: int | None


class Stream(Protocol):
    """Built pipelines that deliver batches from one position on.

    A stream may also have `torch_bytes`, its memory in torch's pool, and `last_valid`, which says
    for each sample of the last batch whether it counts. Asking the batch would wait for the GPU.
    """

    size: EpochSize
    spans_epochs: bool
    """After an epoch's last batch comes the next epoch's first."""

    def start(self) -> None:
        """Begin to prefetch. Called once, before any `read`."""

    def read(self) -> tuple[Any, Bookmark | None]:
        """The next batch, and the bookmark of the position after it."""

    def busy_seconds(self) -> dict[str, float]:
        """By stage, how long one of its threads has worked, on average."""

    def close(self, keep: SpareParts | None = None) -> None:
        """Free everything, whatever still refers to the stream. Repeatable.

        In a switch it is given `keep`, and puts the parts there that the next stream may reuse.
        """


class Source(Protocol):
    """A recipe for streams. It holds nothing that needs freeing.

    One that can go on in mid-epoch under another batch size or number of ranks also has
    `reshard(placement, state)`. That gives the cursor before the first sample that is still to
    come, or None if there is no such cursor.
    """

    kind: str
    takes_spares: bool
    """Its streams can reuse spare parts. If not, those are closed before it is opened."""

    @property
    def identity(self) -> Identity:
        """Named plain values that decide which samples a position means."""

    def size(self, placement: Placement) -> EpochSize | None:
        """The size of an epoch, or None if only a build can tell."""

    def estimate(self, placement: Placement) -> Estimate | None:
        """The GPU memory that a stream takes, or None if only a build can tell."""

    def open(self, placement: Placement, cursor: Cursor, spares: SpareParts) -> Stream:
        """Build a stream whose first batch is the one at `cursor`. Pop the spares that it uses."""


@runtime_checkable
class SourceRecipe(Protocol):
    """What a user passes to `add` in place of a factory, such as a `VideoSource`."""

    collate: Callable[..., Any] | None
    """If there is one, the source's streams give lists of samples, of which it makes batches."""

    def as_source(self, name: str, budget: int | None, epoch_size: int | None = None) -> Source:
        """The source of the loader `name`, which must fit within `budget` bytes."""
