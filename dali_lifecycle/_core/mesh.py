"""Turning a trainer's layout of ranks into a `data_group`."""

from typing import Any, Protocol

import torch.distributed as dist

from ..errors import ConfigurationError
from .devices import process_group


class HasDataGroup(Protocol):
    """A manager or a loader."""

    data_group: Any


class _TrainerGroup:
    """A `data_group` made for a trainer. Unlike a user's own, a later trainer may replace it."""

    def __init__(self, data_rank: int, data_ranks: int) -> None:
        layout: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(layout, data_rank)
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


def follow_trainer(owner: HasDataGroup, data_rank: int, data_ranks: int) -> None:
    """Give `owner` the trainer's layout, unless the user chose one. Every rank must call this."""
    current = owner.data_group
    if not (current is None or isinstance(current, _TrainerGroup)):
        return
    everyone = process_group()
    if everyone is None or data_ranks >= everyone[1]:
        owner.data_group = None
    elif current is None or current.made_for != (dist.group.WORLD, data_rank, data_ranks):
        owner.data_group = _TrainerGroup(data_rank, data_ranks)
