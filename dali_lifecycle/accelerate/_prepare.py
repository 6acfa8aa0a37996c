"""Tying a loader to an accelerator."""

from functools import partial
from typing import Any

from accelerate import Accelerator
from torch.utils.data import DataLoader

from .._core.mesh import follow_trainer
from .._core.patching import patched, require
from ..errors import ConfigurationError, UsageError
from ..loader import Loader
from ._checkpoints import Checkpoints
from ._loader import PreparedLoader
from ._metrics import gather_for_metrics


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
    config = getattr(accelerator, "parallelism_config", None)
    # Accelerate lays the ranks of one replica side by side.
    replica = config.tp_size * config.cp_size if config else 1
    ranks = accelerator.num_processes // replica
    follow_trainer(loader, accelerator.process_index // replica, ranks)
    if ranks > 1 and not loader.placement.pad_shards:
        raise ConfigurationError(
            f'Loader "{loader.name}" has pad_shards=False, but Accelerate would hang on ranks of '
            "different lengths. Remove it: gather_for_metrics leaves the padding out."
        )
    if ranks > 1 and accelerator.split_batches:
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
        checkpoints = accelerator.lifecycle_checkpoints = Checkpoints(accelerator.process_index)
        accelerator.register_save_state_pre_hook(checkpoints.save)
        accelerator.register_load_state_pre_hook(checkpoints.load)
        accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator.gather_for_metrics)
    accelerator.lifecycle_checkpoints.add(loader)
    return prepared
