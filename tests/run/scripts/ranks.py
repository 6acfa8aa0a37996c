"""Each of two ranks writes the labels of its shuffled shard to a file: LAUNCHER VIDEO ..."""

import json
import os
import sys
from pathlib import Path

import torch
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

launcher, *files = sys.argv[1:]


@pipeline_def(batch_size=2, num_threads=1, device_id=None)
def clips(rank):
    video, label = fn.readers.video(
        device="cpu", filenames=files, labels=[], sequence_length=12, random_shuffle=True,
        shard_id=rank, num_shards=2, name="Reader",
    )  # fmt: skip
    return video, label


def loader(rank):
    return DALIGenericIterator(clips(rank, seed=rank), ["video", "label"], reader_name="Reader")


seen = []
if launcher == "torchrun":
    rank = int(os.environ["RANK"])
    for (batch,) in loader(rank):
        seen += batch["label"].flatten().tolist()
else:
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return loader(self.global_rank)

        def training_step(self, batch):
            seen.extend(batch[0]["label"].flatten().tolist())
            return self.layer(batch[0]["label"].float()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
    )
    trainer.fit(Model())
    rank = trainer.global_rank
Path(f"{rank}.json").write_text(json.dumps(seen))
if launcher == "lightning":
    trainer.strategy.barrier()
