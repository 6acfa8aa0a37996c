"""Which samples each batch of an epoch holds, from the seed and the epoch alone.

A place is a sample's number in the epoch's order, over all ranks, and a position is a batch's
number on one rank. Saved states depend on these results, so they never change.
"""

import copy
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.epochs import Cursor, EpochSize, epoch_size_of, places_in_batch
from ..._core.seeds import derive
from ..._core.source import Placement
from ..._core.state import LoaderState
from ...errors import ConfigurationError
from ..sampling.plans import Draw
from .shuffle import Permutation, uniform

MAX_EPOCH_SIZE = 10**9
_LEAST_TRIED = 4
"""At least so many samples of each bucket are tried, to learn the size of its batches."""
_STEPS_SORTED = 1024
"""About so many of the buckets' turns are worked out at a time."""


@dataclass(frozen=True)
class _BucketedSize(EpochSize):
    steps: int

    @property
    def batches(self) -> int:
        return self.steps


class _Bucket(NamedTuple):
    items: Sequence[int] | NDArray[np.intp]
    batch_size: int
    samples: int
    """In an epoch, over all ranks."""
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
        batch_size: int | Sequence[int],
        shuffle: bool,
        weights: NDArray[np.float64] | None = None,
        buckets: NDArray[np.intp] | None = None,
    ) -> None:
        """`batch_size` may have an entry for each bucket."""
        if weights is not None and not weights.any():
            raise ConfigurationError("All readable samples have the weight 0. Give one more.")
        members: list[Any] = [range(size if weights is None else len(weights))]
        if buckets is not None:
            members = np.split(buckets.argsort(kind="stable"), np.bincount(buckets).cumsum()[:-1])
        batch_sizes = [batch_size] * len(members) if isinstance(batch_size, int) else batch_size
        self.size, self.batch_size, self.shuffle = size, max(batch_sizes), shuffle
        self.identity: dict[str, str | int | bool] = {"shuffle": shuffle}
        if buckets is not None and len(set(batch_sizes)) > 1:
            buckets = np.append(buckets, batch_sizes)
            words = _digest(np.array(batch_sizes)), *map(str, batch_sizes)
            self.identity["batch_size"] = " ".join(words)
        self.identity |= {"weights": _digest(weights), "bucket": _digest(buckets)}
        weights = None if weights is None else weights / weights.max()
        self._shares = np.array([len(m) if weights is None else weights[m].sum() for m in members])
        counts = self._shares.tolist() if weights is None else _apportion(size, self._shares)
        self._buckets = [
            _Bucket(items, batch, count, None if weights is None else weights[items].cumsum())
            for items, batch, count in zip(members, batch_sizes, counts, strict=True)
        ]
        self._rank_counts: list[int] | None = None
        """With an `epoch_size`, the samples that each rank takes from each bucket in an epoch."""

    def with_epoch_size(self, samples: int) -> "EpochOrder":
        """This order, cut into epochs of so many samples on each rank."""
        least = np.count_nonzero(self._shares)
        if not least <= samples <= MAX_EPOCH_SIZE:
            raise ConfigurationError(
                f"epoch_size={samples:,} must be from {least:,}, which is a sample from each "
                f"bucket, to {MAX_EPOCH_SIZE:,}."
            )
        order = copy.copy(self)
        order._rank_counts = _apportion(samples, self._shares)  # noqa: SLF001
        order.identity = {**self.identity, "number of samples": self.size}
        return order

    def epoch_size(self, placement: Placement) -> EpochSize:
        sizes = self._sizes(placement)
        total = self.size
        if self._rank_counts:
            total = sum(self._rank_counts) * placement.ranks
            self._refuse_lost_buckets(self._rank_counts, sizes)
        samples, steps = sum(size.samples for size in sizes), sum(size.batches for size in sizes)
        return _BucketedSize(total, self.batch_size, samples, steps)

    def batches(self, placement: Placement, cursor: Cursor) -> Iterator[list[Draw]]:
        """This rank's batches from `cursor` to the end of its epoch."""
        seen, sizes = self._seen(cursor), self._sizes(placement)
        firsts = np.cumsum([0, *(size.data_size for size in sizes)]).tolist()
        rank, ranks, lead = placement.rank, placement.ranks, self._per_bucket(cursor.lead)
        # After `reshard`, a batch may hold samples that were delivered before. They are left out,
        # unless the batch must be full or the ranks pad theirs anyway.
        trims = any(seen) and not placement.drop_last and (ranks == 1 or not placement.pad_shards)
        lookup = functools.lru_cache(2 * len(sizes))(self._lookup)
        for number, position in self._steps(placement, cursor.epoch, cursor.position):
            bucket, size = self._buckets[number], sizes[number]
            places = places_in_batch(size.data_size, size.batch_size, rank, ranks, position)
            draws = []
            for place in places or [rank % size.data_size]:
                lap, within, repeat = cursor.epoch, place, 0
                if self._rank_counts and bucket.cumulative is None:
                    # A lap is one pass over the bucket. An epoch starts where the last one ended.
                    start = lead[number] + cursor.epoch * size.samples * ranks
                    lap, within = divmod(start + place, bucket.samples)
                    repeat = lap - start // bucket.samples
                item = int(bucket.items[lookup(number, placement.seed, lap)(within)])
                valid = bool(places) and place >= seen[number]
                draws.append(Draw(firsts[number] + place, item, valid, repeat))
            if trims:
                draws = [draw for draw in draws if draw.valid] or draws
            yield draws

    def some_draws(self, count: int) -> dict[int, list[Draw]]:
        """About `count` samples to try, from all buckets, by the size of their batches."""
        found: dict[int, list[Draw]] = {}
        most = sum(self._rank_counts) if self._rank_counts else self.size
        firsts = np.cumsum([0, *(bucket.samples for bucket in self._buckets)]).tolist()
        for number, bucket in enumerate(self._buckets):
            batch_size = min(bucket.batch_size, most)
            if batch_size in found and number % -(-len(self._buckets) // count):
                continue  # There are too many buckets to try them all.
            share = min(bucket.samples, max(_LEAST_TRIED, count * bucket.samples // self.size))
            places, item_at = Permutation(bucket.samples, 0), self._lookup(number, 0, 0)
            found.setdefault(batch_size, []).extend(
                Draw(firsts[number] + places[n], int(bucket.items[item_at(places[n])]), True)
                for n in range(share)
            )
        return found

    def reshard(self, placement: Placement, saved: LoaderState) -> Cursor | None:
        """Where to go on from a state that was saved with other ranks or batch sizes.

        That is the batch with the first sample not yet seen. None means that it is not known.
        """
        cursor, several = saved.cursor, len(self._buckets) > 1
        order, then = self._as_in(saved), replace(placement, rank=0, ranks=saved.ranks or 1)
        lengths = [
            size.samples * then.ranks if self._rank_counts else size.data_size
            for size in order._sizes(then)  # noqa: SLF001
        ]
        uneven = not (placement.pad_shards or self._rank_counts)
        # Among uneven ranks, the one that saved may be done a step before the others.
        over = saved.finished and (cursor.ended or several or not uneven)
        batches = self.epoch_size(placement).batches
        seen, position = lengths, batches
        if not over:
            # Buckets take other turns under other sizes, and on each uneven rank.
            other_turns = uneven or self._rank_counts or saved.batch_size != self.batch_size
            if several and saved.begun and other_turns:
                return None
            seen = order._delivered(then, cursor)  # noqa: SLF001
            position = self._first_unseen(placement, cursor.epoch, seen)
            over = saved.begun and position == batches
        if self._rank_counts:
            # Epochs have another length now. `lead` shifts them, so that the laps go on unbroken.
            lead = self._per_bucket(cursor.lead)
            for number, size in enumerate(self._sizes(placement)):
                length = size.samples * placement.ranks
                lead[number] += cursor.epoch * (lengths[number] - length)
                lead[number] += seen[number] - length if over else 0
            cursor = replace(cursor, lead=tuple(lead) if any(lead) else ())
        bookmark = {"seen": seen if several else seen[0]} if any(seen) else None
        return replace(cursor, position=position, bookmark=bookmark)

    def _as_in(self, saved: LoaderState) -> "EpochOrder":
        """This order with the batch sizes and the `epoch_size` that a state was saved under."""
        order, count = copy.copy(self), len(self._buckets)
        if self._rank_counts and saved.data_size and saved.ranks:
            order = self.with_epoch_size(saved.data_size // saved.ranks)
        text = saved.identity.get("batch_size")
        sizes = [saved.batch_size] * count if text is None else text.split()[1:]
        if len(sizes) == count:
            order._buckets = [  # noqa: SLF001
                bucket._replace(batch_size=int(size or 1))
                for bucket, size in zip(self._buckets, sizes, strict=True)
            ]
        return order

    def _delivered(self, placement: Placement, cursor: Cursor) -> list[int]:
        """How many places of each bucket lie before `cursor`, over all ranks."""
        done = Counter({0: cursor.position})
        if len(self._buckets) > 1:
            steps = islice(self._steps(placement, cursor.epoch, 0), cursor.position)
            done = Counter(number for number, _ in steps)
        return [
            max(seen, done[number] * self._buckets[number].batch_size * placement.ranks)
            for number, seen in enumerate(self._seen(cursor))
        ]

    def _first_unseen(self, placement: Placement, epoch: int, seen: list[int]) -> int:
        """The first position with a place beyond those seen, or else the epoch's length."""
        sizes = self._sizes(placement)
        first = seen[0] // (self.batch_size * placement.ranks) if len(sizes) == 1 else 0
        for position, (number, step) in enumerate(self._steps(placement, epoch, first), first):
            size = sizes[number]
            if seen[number] < min((step + 1) * size.batch_size * placement.ranks, size.data_size):
                return position
        return sum(size.batches for size in sizes)

    def _refuse_lost_buckets(self, counts: list[int], sizes: list[EpochSize]) -> None:
        """Raise if `drop_last` leaves a bucket no batch of an `epoch_size`."""
        for bucket, count, size in zip(self._buckets, counts, sizes, strict=True):
            if count and not size.batches and len(sizes) > 1:
                raise ConfigurationError(
                    f"epoch_size={sum(counts):,} leaves {count:,} samples for the bucket of item "
                    f"{bucket.items[0]}, whose batch_size is {bucket.batch_size:,}, so drop_last "
                    "would drop them in every epoch. Raise epoch_size, or turn drop_last off."
                )

    def _seen(self, cursor: Cursor) -> list[int]:
        """How many places of each bucket were delivered before a `reshard`."""
        seen = (cursor.bookmark or {}).get("seen")
        return self._per_bucket(seen if isinstance(seen, list) else [seen])

    def _per_bucket(self, counts: Sequence[Any]) -> list[int]:
        """A state's numbers, or zeros if it has none for these buckets."""
        fits = len(counts) == len(self._buckets) and all(isinstance(count, int) for count in counts)
        return list(counts) if fits else [0] * len(self._buckets)

    def _sizes(self, at: Placement) -> list[EpochSize]:
        """Each bucket's part of one rank's epoch."""
        counts = [bucket.samples for bucket in self._buckets]
        if self._rank_counts:
            counts = [count * at.ranks for count in self._rank_counts]
        size_of = functools.partial(epoch_size_of, drop_last=at.drop_last, pad=at.pad_shards)
        parts = zip(self._buckets, counts, strict=True)
        return [size_of(count, bucket.batch_size, at.rank, at.ranks) for bucket, count in parts]

    def _steps(self, placement: Placement, epoch: int, first: int) -> Iterator[tuple[int, int]]:
        """Each batch's bucket, and its position among that bucket's batches."""
        sizes = self._sizes(placement)
        counts = [size.batches for size in sizes]
        if len(counts) == 1:
            return ((0, position) for position in range(first, counts[0]))
        strides = np.array([size.batch_size * placement.ranks for size in sizes])
        if self.shuffle or self._rank_counts or self._buckets[0].cumulative is not None:
            slots = np.ceil(np.array([size.data_size for size in sizes]) / strides)
            return _interleaved(counts, slots, derive("buckets", placement.seed, epoch), first)
        numbers, positions = _batches_between([0] * len(counts), counts)
        parts = zip(self._buckets, strides, counts, strict=True)
        keys = np.concatenate([np.asarray(b.items[::stride][:n]) for b, stride, n in parts])
        order = keys.argsort(kind="stable")[first:]
        return zip(numbers[order].tolist(), positions[order].tolist(), strict=True)

    def _lookup(self, number: int, seed: int, lap: int) -> Callable[[int], int]:
        """From a place in a bucket to one of its items. Without `epoch_size`, a lap is an epoch."""
        bucket = self._buckets[number]
        seed = derive(seed, lap, number) if number else derive(seed, lap)
        if (sums := bucket.cumulative) is None:
            return Permutation(bucket.samples, seed).__getitem__ if self.shuffle else int
        total, find = sums[-1], sums.searchsorted
        return lambda place: int(find(uniform(seed, np.array([place]))[0] * total, "right"))


def _interleaved(
    counts: list[int], slots: NDArray[np.float64], seed: int, first: int
) -> Iterator[tuple[int, int]]:
    """The buckets' batches from step `first` on, each at a random time within its slot.

    The epoch lasts from time 0 to 1, and each bucket cuts it into so many equal slots. A step's
    time is thus known to within two steps for each bucket, and only that stretch is sorted.
    """
    margin = 3 * len(counts)
    while first < sum(counts):
        early, late = np.array([first - margin, first + margin + _STEPS_SORTED]) / slots.sum()
        starts = np.clip(early * slots - 1, 0, counts).astype(np.intp)
        stops = np.clip(late * slots + 2, 0, counts).astype(np.intp)
        numbers, positions = _batches_between(starts, stops)
        times = (positions + uniform(seed, numbers << 32 | positions)) / slots[numbers]
        order = times.argsort(kind="stable")[first - starts.sum() : np.count_nonzero(times < late)]
        yield from zip(numbers[order].tolist(), positions[order].tolist(), strict=True)
        first += len(order)


def _batches_between(starts: Any, stops: Any) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The bucket and the position of each batch, from each bucket's start to its stop."""
    positions = [np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)]
    numbers = np.repeat(np.arange(len(positions)), np.subtract(stops, starts))
    return numbers, np.concatenate(positions)


def _digest(values: NDArray[Any] | None) -> str:
    return "none" if values is None else hashlib.blake2b(values.data, digest_size=8).hexdigest()


def _apportion(total: int, weights: NDArray[Any]) -> list[int]:
    """Whole numbers in proportion. They are the same each epoch, so that its length is too."""
    exact = weights / weights.sum() * total
    counts = np.floor(exact).astype(np.intp)
    counts[(counts - exact).argsort(kind="stable")[: total - counts.sum()]] += 1
    for light in np.flatnonzero((counts == 0) & (weights > 0)):  # Or it would never be drawn.
        counts[counts.argmax()] -= 1
        counts[light] = 1
    return counts.tolist()  # type: ignore[no-any-return]
