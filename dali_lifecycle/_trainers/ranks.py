"""A trainer's ranks: which of them read the same data, and what they gather and save.

The ranks that hold one replica of a model share a data rank, and get the same batches.
"""

import json
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch.distributed as dist

from .._core.devices import process_group
from ..errors import ConfigurationError
from ..loader import Loader
from ..manager import PipelineManager
from ..whole import WholeLoader


class _TrainerGroup:
    """A `data_group` made for a trainer. Unlike a user's own, a later trainer may replace it."""

    def __init__(self, data_rank: int, data_ranks: int) -> None:
        layout = from_all_ranks(data_rank)
        readers = [
            [rank for rank, reads in enumerate(layout) if reads == shard]
            for shard in range(data_ranks)
        ]
        groups = [list(group) for group in zip(*readers, strict=False)]
        # torch numbers the members of a group in the order of their global ranks.
        if len(groups) * data_ranks != len(layout) or any(g != sorted(g) for g in groups):
            raise ConfigurationError(
                f"The trainer gives its ranks the data ranks {layout}, which cannot be cut into "
                f"groups of {data_ranks} in rising order. Pass data_group= to PipelineManager."
            )
        self.made_for = dist.group.WORLD, data_rank, data_ranks
        self._group = dist.new_subgroups_by_enumeration(groups)[0]

    def __call__(self) -> Any:
        return self._group


def follow_trainer(owner: PipelineManager | Loader, data_rank: int, data_ranks: int) -> None:
    """Give `owner` the trainer's layout, unless the user chose one. Every rank must call this."""
    current = owner.data_group
    if not (current is None or isinstance(current, _TrainerGroup)):
        return
    everyone = process_group()
    if everyone is None or data_ranks >= everyone[1]:
        owner.data_group = None
    elif current is None or current.made_for != (dist.group.WORLD, data_rank, data_ranks):
        owner.data_group = _TrainerGroup(data_rank, data_ranks)


def follow_accelerator(loader: Loader, accelerator: Any, tensor_parallel: int = 1) -> None:
    """Shard a loader as Accelerate would a `DataLoader`. It lays a replica's ranks side by side."""
    config = accelerator.parallelism_config
    replica = max(tensor_parallel, config.tp_size) * config.cp_size if config else tensor_parallel
    data_ranks = accelerator.num_processes // replica
    follow_trainer(loader, accelerator.process_index // replica, data_ranks)
    refuse_whole_videos(loader)
    if loader.data_rank[1] > 1 and not loader.placement.pad_shards:
        raise ConfigurationError(
            f'Loader "{loader.name}" has pad_shards=False, but the trainer would hang on ranks of '
            "different lengths. Remove it: a VideoSource's padding is left out of the metrics."
        )


def refuse_whole_videos(loader: Loader) -> None:
    """For a loop in which the ranks meet at every step."""
    if isinstance(loader, WholeLoader) and loader.data_rank[1] > 1:
        raise ConfigurationError(
            f'Loader "{loader.name}" has whole_videos=True, but the trainer would hang on ranks of '
            "different lengths. Leave that out, or give the loader itself to per_video."
        )


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank's `value`, in the order of the global ranks."""
    if process_group() is None:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def from_data_ranks(owner: PipelineManager | Loader, value: Any) -> list[Any]:
    """The `value` of one rank of each replica, in the order of the data ranks."""
    values = dict(from_all_ranks((owner.data_rank[0], value)))
    return [values[rank] for rank in sorted(values)]


def write_state(folder: str, stem: str, loader: Loader, state: dict[str, Any]) -> None:
    """Save a state as `<stem>_<data rank>.json`. Every rank does, as each may have its own disk."""
    draft = Path(folder, f"{uuid4().hex}.part")
    draft.write_text(json.dumps(state))
    draft.replace(Path(folder, f"{stem}_{loader.data_rank[0]}.json"))


def read_state(folder: str, stem: str, loader: Loader) -> dict[str, Any] | None:
    """This data rank's state, or rank 0's where its own is missing or left from an earlier save."""
    files = [Path(folder, f"{stem}_{rank}.json") for rank in (loader.data_rank[0], 0)]
    states: list[dict[str, Any]] = [json.loads(file.read_text()) for file in files if file.exists()]
    if not states:
        return None
    own, first = states[0], states[-1]
    is_current = all(own[key] == first[key] for key in ("epoch", "position", "ranks", "batch_size"))
    return own if is_current else first
