"""A plain loop with epoch callbacks, and a checkpoint from which it resumes exactly.

python examples/plain_loop.py [VIDEOS [CHECKPOINT]]
"""

import sys
from pathlib import Path

import torch
from common import scratch, small_model, sources

from dali_lifecycle import Callback, PipelineManager


class Announce(Callback):
    def on_epoch_start(self, loader):
        print(f"{loader.name}: epoch {loader.epoch} starts, {len(loader)} batches")

    def on_teardown(self, loader, report):
        print(report)


checkpoint = Path(sys.argv[2] if len(sys.argv) > 2 else f"{scratch.name}/last.pt")
device = "cuda" if torch.cuda.is_available() else "cpu"
train_source, val_source = sources()
model = small_model(len(train_source.classes)).to(device)
optimiser = torch.optim.Adam(model.parameters())

with PipelineManager(seed=0, callbacks=[Announce()]) as manager:
    train = manager.add("train", train_source)
    val = manager.add("val", val_source)
    parts = {"model": model, "optimiser": optimiser, "data": manager}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    for epoch in range(train.epoch, 2):
        train.set_epoch(epoch)
        with manager.session("train"):
            for batch in train:
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(batch["video"]), batch["label"]).backward()
                optimiser.step()
                if train.position % 4 == 0:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(states, checkpoint.with_suffix(".part"))
                    checkpoint.with_suffix(".part").replace(checkpoint)
        val.set_epoch(epoch)
        with manager.session("val"), torch.no_grad():
            right = sum((model(b["video"]).argmax(1) == b["label"]).sum().item() for b in val)
        print(f"accuracy {right / val.num_samples:.0%}")
