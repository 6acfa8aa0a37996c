"""Trainers on a user's `Dataset` of tuples, with workers."""

import random

import lightning
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers import TrainingArguments

import dali_lifecycle as dl
from dali_lifecycle.accelerate import prepare
from dali_lifecycle.lightning import LifecycleCallback
from dali_lifecycle.transformers import LifecycleTrainer


class Pairs(torch.utils.data.Dataset):
    def __init__(self, videos):
        self.videos = videos

    def __len__(self):
        return 7

    def __getitem__(self, number):
        video = dl.open_video(self.videos[number])
        return dl.Clip(video, [random.randrange(video.frames)], size=4), number


def add(manager, videos, name, workers=2, **settings):
    source = dl.DatasetSource(
        Pairs(videos), batch_size=2, shuffle=True, num_workers=workers, dtype=torch.float32
    )
    return manager.add(name, source, seed=1, **settings)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = nn.Linear(3 * 4 * 4, 7), []

    def forward(self, video, labels):
        self.seen.append((video.tolist(), labels.tolist()))
        return {"loss": nn.functional.cross_entropy(self.linear(video.flatten(1)), labels)}

    def training_step(self, batch):
        return self(*batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def expected(manager, videos):
    loader = add(manager, videos, "plain", workers=0)
    return [(video.tolist(), labels.tolist()) for video, labels in [*loader, *loader]]


def test_lightning_resumes_in_mid_epoch(videos, expected, tmp_path):
    def fit(steps, checkpoint=None):
        with dl.PipelineManager() as manager:
            trainer = lightning.Trainer(
                max_steps=steps, devices=1, callbacks=[LifecycleCallback(manager)], logger=False,
                enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
            )  # fmt: skip
            trainer.fit(model, add(manager, videos, "train"), ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "last.ckpt")

    model = Model()
    fit(3)
    fit(8, tmp_path / "last.ckpt")
    assert model.seen == expected


def test_transformers_needs_names(manager, videos, expected, tmp_path):
    def train(loader):
        settings = {"num_train_epochs": 2, "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(tmp_path, **settings)
        LifecycleTrainer(model, arguments, train_dataset=loader).train()

    model = Model()
    with pytest.raises(dl.ConfigurationError, match="Have the data set or the transform return"):
        train(add(manager, videos, "tuples"))
    train(add(manager, videos, "named", transform=lambda b: {"video": b[0], "label": b[1]}))
    assert model.seen == expected


def test_accelerate_takes_tuples(manager, videos, expected):
    accelerator = Accelerator()
    batches = prepare(accelerator, add(manager, videos, "train"))
    gathered = [accelerator.gather_for_metrics(batch) for _ in range(2) for batch in batches]
    assert [(video.tolist(), labels.tolist()) for video, labels in gathered] == expected
