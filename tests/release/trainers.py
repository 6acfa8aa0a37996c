"""A tiny model under each trainer, for two epochs of nine batches. The trainers are optional."""

import random

import numpy as np
import torch

import dali_lifecycle as dl

from . import recipes

RECIPE = "training"
KEYS = ("video", "label", "index", "start", "valid", "draws")
SEED = 13
SAVED_AFTER = 12
"""Steps before the checkpoint: three into the second epoch."""


class Model(torch.nn.Module):
    """It has one weight, and notes its batches."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.batches = []

    def forward(self, video, label, index, start, valid, draws):
        batch = dict(zip(KEYS, (video, label, index, start, valid, draws), strict=True))
        self.batches.append(recipes.describe(RECIPE, batch))
        return {"loss": self.weight.square().sum()}


def global_draws():
    return [int(torch.randint(10**6, ())), int(np.random.randint(10**6)), random.randrange(10**6)]


def under_lightning(*, save_to=None, resume=None):
    """The batches that the model trains on."""
    import lightning.pytorch as pl

    from dali_lifecycle.lightning import LifecycleCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**{key: batch[key] for key in KEYS})["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class Saver(pl.Callback):
        """ModelCheckpoint saves at this point too, but writes its folder into the file."""

        def on_train_batch_end(self, trainer, *_):
            if save_to and trainer.global_step == SAVED_AFTER:
                trainer.save_checkpoint(save_to)

    module = Module()
    with dl.PipelineManager(seed=SEED) as manager:
        trainer = pl.Trainer(
            max_epochs=2, devices=1, callbacks=[LifecycleCallback(manager), Saver()], logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(module, recipes.add(manager, RECIPE), ckpt_path=resume)
    return module.model.batches


def under_transformers(folder, *, resume=None, seed=SEED):
    """The batches that the model trains on. Checkpoints go to `folder`."""
    from transformers import TrainingArguments

    from dali_lifecycle.transformers import LifecycleTrainer

    model = Model()
    arguments = TrainingArguments(
        str(folder), num_train_epochs=2, save_steps=SAVED_AFTER, optim="sgd", report_to="none",
        disable_tqdm=True,
    )  # fmt: skip
    with dl.PipelineManager(seed=seed) as manager:
        trainer = LifecycleTrainer(model, arguments, train_dataset=recipes.add(manager, RECIPE))
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.batches


def under_accelerate(*, save_to=None, resume=None):
    """The batches that the model trains on."""
    from accelerate import Accelerator

    from dali_lifecycle.accelerate import prepare

    accelerator, model = Accelerator(), Model()
    with dl.PipelineManager(seed=SEED) as manager:
        batches = prepare(accelerator, recipes.add(manager, RECIPE))
        if resume:
            accelerator.load_state(resume)
        for epoch in range(batches.iteration, 2):
            batches.set_epoch(epoch)
            for batch in batches:
                model(**{key: batch[key] for key in KEYS})
                if save_to and len(model.batches) == SAVED_AFTER:
                    accelerator.save_state(save_to)
    return model.batches
