"""Several ranks. Training takes equal steps on each; validation sees each clip exactly once.

torchrun --nproc-per-node 2 examples/with_torchrun.py [VIDEOS]
"""

import os

import torch
import torch.distributed as dist
from common import small_model, sources

from dali_lifecycle import PipelineManager

cards = torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % cards}" if cards else "cpu")
if cards:
    torch.cuda.set_device(device)
# NCCL needs a card for each rank; with gloo, ranks can share one.
dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

train_source, val_source = sources()
model = small_model(len(train_source.classes)).to(device)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimiser = torch.optim.Adam(model.parameters())

with PipelineManager(seed=0) as manager:
    manager.add("train", train_source)
    manager.add("val", val_source, pad_shards=False)
    for epoch in range(2):
        with manager.session("train") as train:
            for batch in train:
                losses = torch.nn.functional.cross_entropy(
                    parallel(batch["video"]), batch["label"], reduction="none"
                )
                optimiser.zero_grad()
                (losses * batch["valid"]).mean().backward()
                optimiser.step()
        # Ranks may differ in length here, so nothing inside the loop may wait for the others.
        counts = torch.zeros(2, device=device)
        with manager.session("val") as val, torch.no_grad():
            for batch in val:
                counts[0] += (model(batch["video"]).argmax(1) == batch["label"]).sum()
                counts[1] += len(batch["label"])
        dist.all_reduce(counts)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {counts[0]:.0f} of {counts[1]:.0f} right")
            print(*manager.reports[-2:], sep="\n")
dist.destroy_process_group()
