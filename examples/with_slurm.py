"""A plain loop under SLURM, which saves and stops on SIGUSR1 and goes on exactly when run again.

srun python examples/with_slurm.py VIDEOS CHECKPOINT

docs/clusters.md has the job script. It ends with status 3 if it was stopped before the end.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from common import small_model, sources

from dali_lifecycle import PipelineManager

EPOCHS, STOPPED = 2, 3

# The handler only takes note, because it may run in the middle of a step.
signalled = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: signalled.set())

cards = torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ['SLURM_LOCALID']) % cards}" if cards else "cpu")
if cards:
    torch.cuda.set_device(device)
rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
dist.init_process_group("nccl" if cards else "gloo", rank=rank, world_size=ranks)

checkpoint = Path(sys.argv[2])
source, _ = sources()
torch.manual_seed(0)
model = small_model(len(source.classes)).to(device)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimiser = torch.optim.Adam(model.parameters())


def any_rank_was_signalled():
    """The signal reaches the ranks at different moments, and all must stop after the same step."""
    count = torch.tensor(int(signalled.is_set()), device=device)
    dist.all_reduce(count)
    return bool(count)


def save(parts):
    """Rank 0's state restores every rank. A kill during the write leaves the old checkpoint."""
    if rank == 0:
        draft = checkpoint.with_suffix(".part")
        torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
        draft.replace(checkpoint)
    dist.barrier()


def run(manager):
    """Train, and tell whether the last epoch was reached."""
    train = manager.add("train", source)
    parts = {"model": model, "optimiser": optimiser, "data": manager}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
    for epoch in range(train.epoch, EPOCHS):
        train.set_epoch(epoch)
        for batch in train:
            losses = torch.nn.functional.cross_entropy(
                parallel(batch["video"]), batch["label"], reduction="none"
            )
            optimiser.zero_grad()
            (losses * batch["valid"]).mean().backward()
            optimiser.step()
            if any_rank_was_signalled():
                save(parts)
                return False
        save(parts)
    return True


with PipelineManager(seed=0) as manager:
    finished = run(manager)
dist.destroy_process_group()
sys.exit(0 if finished else STOPPED)
