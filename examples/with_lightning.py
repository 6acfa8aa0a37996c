"""Lightning: pass the loaders to `fit`, and add one callback.

python examples/with_lightning.py [VIDEOS]
"""

import lightning as L
import torch
from common import scratch, small_model, sources

from dali_lifecycle import PipelineManager
from dali_lifecycle.lightning import LifecycleCallback


class Classifier(L.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.model = small_model(classes)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch["video"]), batch["label"])

    def validation_step(self, batch):
        right = self.model(batch["video"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), batch_size=len(right), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


train_source, val_source = sources()
with PipelineManager(seed=0) as manager:
    train, val = manager.add("train", train_source), manager.add("val", val_source)
    trainer = L.Trainer(
        max_epochs=2,
        devices=1,
        log_every_n_steps=4,
        default_root_dir=scratch.name,
        callbacks=[LifecycleCallback(manager)],
    )
    trainer.fit(Classifier(len(train_source.classes)), train, val)
    print(*manager.reports, sep="\n")
