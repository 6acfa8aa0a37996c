"""A loader in the shape of a `DataLoader` that Accelerate has prepared.

`skip_first_batches` builds a plain `DataLoader` from the `dataset` and the `batch_sampler` of ours.
So the work is done in those two: the sampler counts positions, and the data set gives the batch at
a position. The positions that are skipped never reach the loader.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, Sampler

from ..loader import Loader


class Batches(Dataset[Any], DataLoaderStateMixin):  # type: ignore[misc]
    """Accelerate asks this, as its active data loader, whether the epoch has ended."""

    def __init__(self, loader: Loader, device: torch.device | None) -> None:
        self.loader = loader
        self.gradient_state = GradientState()
        self._device = device
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        """The samples of all ranks, which is what scripts ask a data set for."""
        return self.loader.data_size

    def positions(self, position: int) -> Iterator[int]:
        """One pass from `position`, during which this is Accelerate's active data loader."""
        self._batches = None
        self.begin()
        try:
            while position < len(self.loader):
                yield position
                # Once batches are read, the loader knows best: an error leaves it where it was.
                position = position + 1 if self._batches is None else self.loader.position
            if self._batches is None:
                self.loader.check_skip(position)  # Every batch was skipped.
        finally:
            self.end()

    def __getitem__(self, position: int) -> Any:
        if self._batches is None:
            self._batches = self.loader.start_pass(position)
        batch = next(self._batches)
        self.end_of_dataloader = self.loader.position == len(self.loader)
        if self.end_of_dataloader:
            next(self._batches, None)  # A state from here on goes on with the next epoch.
        return batch if self._device is None else send_to_device(batch, self._device)


class _Positions(Sampler[list[int]]):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches.loader)

    def __iter__(self) -> Iterator[list[int]]:
        return ([position] for position in self._batches.positions(0))


class PreparedLoader(DataLoader[Any]):
    """What `prepare` returns."""

    dataset: Batches
    _is_accelerate_prepared = True
    """`accelerator.prepare` then returns it as it is, and does not shard it again."""

    def __init__(self, loader: Loader, device: torch.device | None) -> None:
        batches = Batches(loader, device)
        # Without a generator of its own, each pass would draw a seed from the model's.
        super().__init__(
            batches,
            batch_sampler=_Positions(batches),
            collate_fn=itemgetter(0),
            generator=torch.Generator(),
        )
        # DeepSpeed's set-up reads it, and DataLoader forbids setting it in the usual way.
        vars(self)["batch_size"] = loader.batch_size
        self.total_batch_size = loader.batch_size * loader.data_rank[1]

    @property
    def iteration(self) -> int:
        """The epoch of the next batch, under Accelerate's name for it."""
        loader = self.dataset.loader
        return loader.epoch + (0 < len(loader) <= loader.position)

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def end_of_dataloader(self) -> bool:
        return self.dataset.end_of_dataloader

    def set_epoch(self, epoch: int) -> None:
        self.dataset.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loader = self.dataset.loader
        batches = iter(loader)
        if loader.position == len(loader):
            next(batches, None)  # Nothing is left of a loaded epoch, so the pass ends at once.
        return map(self.dataset.__getitem__, self.dataset.positions(loader.position))
