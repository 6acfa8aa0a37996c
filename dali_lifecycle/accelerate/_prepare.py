"""A loader in the shape of a `DataLoader` that Accelerate has prepared, with its hooks."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress
from operator import itemgetter
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState, PartialState
from accelerate.utils import concatenate, recursively_apply, send_to_device
from torch.utils.data import DataLoader, Dataset, Sampler

from .._core.patching import patched, require
from .._core.warn import log
from .._trainers.ranks import follow_accelerator, from_data_ranks, read_state, write_state
from ..errors import ConfigurationError, UsageError
from ..loader import Loader


def prepare(accelerator: Accelerator, loader: Loader) -> DataLoader[Any]:
    """Make of a loader what `accelerator.prepare` makes of a `DataLoader`. Call it on every rank.

    - Gradient accumulation ends with the epoch.
    - In a loop over the result, `accelerator.gather_for_metrics` takes batches of any size, and
      leaves out the samples that are not valid: padding, and stand-ins for damaged videos.
    - `accelerator.save_state` and `load_state` carry the position, so the next loop goes on there.
      After a state from an epoch's last batch, it is the next epoch.
    - `skip_first_batches` counts from the epoch's top, also after `load_state`, and decodes no
      video that it skips.
    - Ranks that share a model replica get the same batches, unless the manager has a `data_group`
      of its own.

    Args:
        accelerator: Its `gather_for_metrics` is replaced, so take no reference to that before this
            call. For other data it works as ever.
        loader: What `PipelineManager.add` returned.

    Returns:
        A `DataLoader` of the loader's batches. It has `set_epoch`, and its `iteration` is the epoch
        of the next batch.

    Raises:
        UsageError: `loader` is something else, such as a source that was not added to a manager.
        ConfigurationError: Another prepared loader has the same name or, on several ranks, the
            loader has `pad_shards=False` or the accelerator `split_batches=True`.
    """
    if not isinstance(loader, Loader):
        raise UsageError(
            f"prepare takes a loader, not a {type(loader).__name__}. Pass what "
            'manager.add("train", source) returns.'
        )
    follow_accelerator(loader, accelerator)
    if loader.data_rank[1] > 1 and accelerator.split_batches:
        raise ConfigurationError(
            f'split_batches=True cannot apply to loader "{loader.name}", whose batch_size is each '
            "rank's. Turn it off, and divide batch_size by the number of ranks."
        )
    prepared = PreparedLoader(loader, accelerator.device if accelerator.device_placement else None)
    # Only a trial shows that Accelerate still knows this mark. It must leave no trace.
    with patched(accelerator, _dataloaders=[]):
        is_kept = accelerator.prepare_data_loader(prepared) is prepared
    require(accelerator, "_is_accelerate_prepared", has=lambda *_: is_kept)
    require(prepared.dataset, "begin", "end", "end_of_dataloader")
    if not hasattr(accelerator, "lifecycle_checkpoints"):
        checkpoints = accelerator.lifecycle_checkpoints = Checkpoints()
        accelerator.register_save_state_pre_hook(checkpoints.save)
        accelerator.register_load_state_pre_hook(checkpoints.load)
        accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator.gather_for_metrics)
    accelerator.lifecycle_checkpoints.add(loader)
    return prepared


class Batches(Dataset[Any], DataLoaderStateMixin):  # type: ignore[misc]
    """Gives the batch at a position. Accelerate asks it whether the epoch has ended."""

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
    """What `prepare` returns.

    `skip_first_batches` builds a plain `DataLoader` from its `dataset` and `batch_sampler`. So the
    work is done in those two, and the positions that are skipped never reach the loader.
    """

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


class Checkpoints:
    """An accelerator's hooks. They wait for no other rank, since scripts may save on one alone.

    `register_for_checkpointing` would keep only rank 0's state, but each rank has its own.
    """

    def __init__(self) -> None:
        self._loaders: dict[str, Loader] = {}
        """By the stem of their files' names."""

    def add(self, loader: Loader) -> None:
        stem = f"dali_lifecycle_{quote(loader.name, safe='')}"
        if self._present().get(stem, loader) is not loader:
            raise ConfigurationError(
                f'Another loader named "{loader.name}" was prepared, and checkpoints tell loaders '
                "apart by name. Give this one another name, or remove() the other from its manager."
            )
        self._loaders = self._present() | {stem: loader}

    def save(self, models: Any, weights: Any, folder: str) -> None:
        for stem, loader in self._present().items():
            write_state(folder, stem, loader, loader.state_dict())

    def load(self, models: Any, folder: str) -> None:
        states = {}
        for stem, loader in self._present().items():
            if state := read_state(folder, stem, loader):
                loader.check_state(state)  # If one state does not fit, none is loaded.
                states[loader] = state
            else:
                message = '%s has no position for loader "%s", which stays where it is.'
                log.warning(message, folder, loader.name)
        for loader, state in states.items():
            loader.load_state_dict(state)

    def _present(self) -> dict[str, Loader]:
        return {stem: loader for stem, loader in self._loaders.items() if not loader.removed}


def gather_for_metrics(
    original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    """Gather the results of valid samples. The `original` needs batches of one size."""
    active = GradientState().active_dataloader
    if not isinstance(active, Batches):
        return original(input_data, use_gather_object)
    loader, valid = active.loader, active.loader.last_valid

    def valid_rows(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if tensor.shape[:1] == (len(valid),):
            return tensor if all(valid) else tensor[torch.tensor(valid)]
        # Scripts repeat a batch's loss batch_size times, and rely on its being cut to the samples.
        return tensor[: sum(valid)] if tensor.shape[:1] == (loader.batch_size,) else tensor

    try:
        own = recursively_apply(valid_rows, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object and not torch.is_tensor(input_data):
        own = input_data
        if isinstance(own, list | tuple | np.ndarray) and len(own) == len(valid) > sum(valid):
            own = list(compress(own, valid))
    state = PartialState()
    if state.num_processes == 1:
        return own
    if not use_gather_object:
        own = send_to_device(recursively_apply(torch.atleast_1d, own), "cpu")
    parts, are_objects = zip(*from_data_ranks(loader, (own, use_gather_object)), strict=True)
    if any(are_objects):  # A rank with an empty list cannot tell.
        return list(chain.from_iterable(parts))
    return send_to_device(concatenate(parts), state.device)
