"""Which samples each batch of an epoch holds, from the seed and the epoch alone.

Saved states depend on these results, so they never change.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.cursor import Cursor
from ..._core.seeds import derive
from ..._core.shards import EpochSize, epoch_size_of, places_in_batch
from ..._core.source import Placement
from ...errors import ConfigurationError
from ..sampling.plans import Draw
from .shuffle import Permutation, uniform


@dataclass(frozen=True)
class _BucketedSize(EpochSize):
    steps: int

    @property
    def batches(self) -> int:
        return self.steps


class _Bucket(NamedTuple):
    items: Sequence[int] | NDArray[np.intp]
    first_place: int
    samples: int
    cumulative: NDArray[np.float64] | None
    """The running sum of the items' weights."""


def checked_weights(weights: Any, count: int, what: str) -> NDArray[np.float64]:
    try:
        values = np.array(weights.tolist() if hasattr(weights, "tolist") else weights, np.float64)
    except (TypeError, ValueError, OverflowError):
        values = np.empty(())
    if values.shape != (count,):
        found = f"{len(values):,}" if values.ndim == 1 else f"a {type(weights).__name__}"
        raise ConfigurationError(
            f"weights needs a number for each of {count:,} {what}, not {found}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ConfigurationError(
            f"weights[{bad[0]}] is {values[bad[0]]}, but a weight must be finite and at least 0."
        )
    return values


class EpochOrder:
    """Each bucket is an epoch of its own, and their batches take turns. Most sources have one."""

    def __init__(
        self,
        size: int,
        batch_size: int,
        shuffle: bool,
        weights: NDArray[np.float64] | None = None,
        buckets: NDArray[np.intp] | None = None,
    ) -> None:
        if weights is not None and not weights.any():
            raise ConfigurationError("All readable samples have the weight 0. Give one more.")
        self.size, self.batch_size, self.shuffle = size, batch_size, shuffle
        self.identity: dict[str, str | int | bool] = {"shuffle": shuffle}
        for name, values in (("weights", weights), ("bucket", buckets)):
            digest = b"" if values is None else hashlib.blake2b(values.data, digest_size=8).digest()
            self.identity[name] = digest.hex() or "none"
        weights = None if weights is None else weights / weights.max()
        members: list[Any] = [range(size if weights is None else len(weights))]
        if buckets is not None:
            members = np.split(buckets.argsort(kind="stable"), np.bincount(buckets).cumsum()[:-1])
        counts = [len(items) for items in members]
        if weights is not None:
            counts = _apportion(size, np.array([weights[items].sum() for items in members]))
        firsts = np.cumsum([0, *counts]).tolist()
        self._buckets = [
            _Bucket(items, first, count, None if weights is None else weights[items].cumsum())
            for items, first, count in zip(members, firsts, counts, strict=False)
        ]

    def epoch_size(self, placement: Placement) -> EpochSize:
        sizes = self._sizes(placement)
        samples, steps = sum(size.samples for size in sizes), sum(size.batches for size in sizes)
        return _BucketedSize(self.size, self.batch_size, samples, steps)

    def batches(self, placement: Placement, cursor: Cursor) -> Iterator[list[Draw]]:
        """This rank's batches from `cursor` to the end of its epoch."""
        seen = self._seen(cursor)
        lookups: dict[int, Callable[[int], int]] = {}
        rank, ranks = placement.rank, placement.ranks
        for number, position in self._steps(placement, cursor.epoch, cursor.position):
            bucket = self._buckets[number]
            if number not in lookups:
                lookups[number] = self._lookup(number, placement.seed, cursor.epoch)
            places = places_in_batch(bucket.samples, self.batch_size, rank, ranks, position)
            yield [
                Draw(
                    bucket.first_place + place,
                    int(bucket.items[lookups[number](place)]),
                    bool(places) and place >= seen[number],
                )
                for place in places or [rank % bucket.samples]
            ]

    def reshard(self, placement: Placement, cursor: Cursor, saved_ranks: int) -> Cursor | None:
        """Go back to the step that holds the first unseen sample; its seen ones are not valid."""
        several = len(self._buckets) > 1
        if several and not placement.pad_shards:
            return None  # The ranks' positions then mean different steps.
        done = [0 if several else cursor.position] * len(self._buckets)
        if several:
            saved = replace(placement, rank=0, ranks=saved_ranks)
            for number, _ in list(self._steps(saved, cursor.epoch, 0))[: cursor.position]:
                done[number] += 1
        seen = [
            max(before, steps * self.batch_size * saved_ranks)
            for before, steps in zip(self._seen(cursor), done, strict=True)
        ]
        for position, (number, step) in enumerate(self._steps(placement, cursor.epoch, 0)):
            end = (step + 1) * self.batch_size * placement.ranks
            if seen[number] < min(end, self._buckets[number].samples):
                bookmark = {"seen": seen if several else seen[0]} if any(seen) else None
                return replace(cursor, position=position, bookmark=bookmark)
        return replace(cursor, position=self.epoch_size(placement).batches, bookmark=None)

    def _seen(self, cursor: Cursor) -> list[int]:
        """How much of each bucket was delivered on another number of ranks."""
        seen = (cursor.bookmark or {}).get("seen")
        seen = seen if isinstance(seen, list) else [seen]
        fits = len(seen) == len(self._buckets) and all(isinstance(count, int) for count in seen)
        return seen if fits else [0] * len(self._buckets)

    def _sizes(self, at: Placement) -> list[EpochSize]:
        return [
            epoch_size_of(
                bucket.samples, self.batch_size, at.rank, at.ranks,
                drop_last=at.drop_last, pad=at.pad_shards,
            )
            for bucket in self._buckets
        ]  # fmt: skip

    def _steps(self, placement: Placement, epoch: int, first: int) -> Iterator[tuple[int, int]]:
        """Each batch's bucket, and its position among that bucket's batches."""
        counts = [size.batches for size in self._sizes(placement)]
        if len(counts) == 1:
            return ((0, position) for position in range(first, counts[0]))
        numbers = np.repeat(np.arange(len(counts)), counts)
        positions = np.concatenate([np.arange(count) for count in counts])
        stride = self.batch_size * placement.ranks
        if self.shuffle or self._buckets[0].cumulative is not None:
            # Every bucket is spread over the whole epoch.
            jitter = uniform(derive("buckets", placement.seed, epoch), numbers << 32 | positions)
            samples = np.array([bucket.samples for bucket in self._buckets])[numbers]
            keys = (positions + jitter) / np.ceil(samples / stride)
        else:
            pairs = zip(self._buckets, counts, strict=True)
            keys = np.concatenate([np.asarray(b.items[::stride][:count]) for b, count in pairs])
        order = keys.argsort(kind="stable")[first:]
        return zip(numbers[order].tolist(), positions[order].tolist(), strict=True)

    def _lookup(self, number: int, seed: int, epoch: int) -> Callable[[int], int]:
        """From a place in a bucket to one of its items."""
        bucket = self._buckets[number]
        seed = derive(seed, epoch, number) if number else derive(seed, epoch)
        if (cumulative := bucket.cumulative) is not None:
            return lambda place: int(
                cumulative.searchsorted(
                    uniform(seed, np.array([place]))[0] * cumulative[-1], "right"
                )
            )
        return Permutation(bucket.samples, seed).__getitem__ if self.shuffle else int


def _apportion(total: int, weights: NDArray[np.float64]) -> list[int]:
    """Whole numbers in proportion. They are the same each epoch, so that its length is too."""
    exact = weights / weights.sum() * total
    counts = np.floor(exact).astype(np.intp)
    counts[(counts - exact).argsort(kind="stable")[: total - counts.sum()]] += 1
    for light in np.flatnonzero((counts == 0) & (weights > 0)):  # Or it would never be drawn.
        counts[counts.argmax()] -= 1
        counts[light] = 1
    return counts.tolist()  # type: ignore[no-any-return]
