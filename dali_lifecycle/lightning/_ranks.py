"""Lightning's ranks: which of them read different data, and what each puts in a checkpoint."""

from typing import TYPE_CHECKING, Any

import torch

from .._core.devices import process_group
from .._core.generators import Generators
from .._core.mesh import follow_trainer
from ..manager import PipelineManager

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def follow_strategy(manager: PipelineManager, trainer: "Trainer") -> None:
    """Shard the manager's loaders as the strategy would shard a `DataLoader`."""
    if layout := trainer.distributed_sampler_kwargs:
        follow_trainer(manager, layout["rank"], layout["num_replicas"])


def gather_states(
    data_rank: int, positions: dict[str, Any], generators: Generators | None
) -> tuple[list[dict[str, Any]], list[Generators | None]]:
    """The loaders' positions by data rank, and the generators by global rank."""
    own = data_rank, positions, generators
    gathered: list[Any] = [own]
    if (everyone := process_group()) is not None:
        gathered *= everyone[1]
        torch.distributed.all_gather_object(gathered, own)
    by_data_rank = {rank: state for rank, state, _ in gathered}
    return [by_data_rank[rank] for rank in sorted(by_data_rank)], [entry[2] for entry in gathered]


def own_generators(saved: list[Generators]) -> Generators | None:
    """This rank's generators. Failing those, rank 0's, if both ranks were seeded alike."""
    rank, ranks = process_group() or (0, 1)
    if len(saved) == ranks:
        return saved[rank]
    return saved[0] if saved[0]["seed"] == torch.initial_seed() else None
