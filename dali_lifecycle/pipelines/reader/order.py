"""Which sequences each batch holds. As in DALI, a reader's epochs join into one endless stream."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..._core.epochs import Cursor, EpochSize, even_share
from ..._core.seeds import derive
from ..._core.source import Placement
from ...video.planning.shuffle import Permutation
from ...video.sampling.plans import Draw

_ENDLESS = 2**60


class Sharding(NamedTuple):
    shard: int
    shards: int
    stick: bool
    pad: bool
    shuffle: bool

    def meta(self, count: int) -> dict[str, int]:
        """What DALI's `reader_meta` says of a reader with so many samples."""
        return {
            "epoch_size": count,
            "epoch_size_padded": -(-count // self.shards) * self.shards if self.pad else count,
            "number_of_shards": self.shards,
            "shard_id": self.shard,
            "pad_last_batch": int(self.pad),
            "stick_to_shard": int(self.stick),
        }


@dataclass(frozen=True)
class ReaderOrder:
    """What a stream needs of an `EpochOrder`. The engine sees a single epoch that never ends."""

    sequences: int
    batch_size: int
    sharding: Sharding
    seed: int
    """Shuffles within a shard."""
    split_seed: int
    """Deals the sequences to the shards. Ranks agree on it, though their own seeds may differ."""
    size: int = _ENDLESS

    def epoch_size(self, placement: Placement) -> EpochSize:
        return EpochSize(self.size, self.batch_size, self.size)

    def some_draws(self, count: int) -> dict[int, list[Draw]]:
        return {self.batch_size: []}  # The reader knows its shapes without trying any.

    def batches(self, placement: Placement, cursor: Cursor) -> Iterator[list[Draw]]:
        draws = self._draws(cursor.position * self.batch_size)
        while True:
            yield list(itertools.islice(draws, self.batch_size))

    def _draws(self, skipped: int) -> Iterator[Draw]:
        sharding = self.sharding
        # The epochs' lengths repeat once every shard has had its turn.
        lengths = [self._length(epoch) for epoch in range(sharding.shards)]
        rounds, skipped = divmod(skipped, sum(lengths))
        for epoch in itertools.count(rounds * sharding.shards):
            share, length = self._share(epoch), self._length(epoch)
            if skipped < length:
                within = Permutation(len(share), derive(self.seed, self.split_seed, epoch))
                deal = 0 if sharding.stick else epoch
                across = Permutation(self.sequences, derive(self.split_seed, deal))
                for offset in range(skipped, length):
                    place = min(offset, len(share) - 1)
                    item = across[share[within[place]]] if sharding.shuffle else share[place]
                    yield Draw(share[place], item, True)
            skipped = max(0, skipped - length)

    def _share(self, epoch: int) -> range:
        shard, shards = self.sharding.shard, self.sharding.shards
        turn = shard if self.sharding.stick else (shard + epoch) % shards
        return even_share(self.sequences, turn, shards)

    def _length(self, epoch: int) -> int:
        """With padding, every shard repeats its last sequence up to the same number of batches."""
        if not self.sharding.pad:
            return len(self._share(epoch))
        return -(-self.sequences // (self.sharding.shards * self.batch_size)) * self.batch_size
