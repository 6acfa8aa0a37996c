"""Trainers on batches that `collate` packs, in buckets of different sizes."""

import lightning
import pytest
import torch
from torch import nn
from transformers import TrainingArguments

import dali_lifecycle as dl
from dali_lifecycle.lightning import LifecycleCallback
from dali_lifecycle.transformers import LifecycleTrainer

pytestmark = pytest.mark.parametrize("damaged", ["libx264"], indirect=True)
DAMAGED = 2


def sample(video, rng):
    frames = video.segment if video.row == DAMAGED else range(1 + video.row % 3)
    return {"video": dl.Clip(video, frames, size=8), "row": video.row}


def pack(samples):
    return {
        "frames": torch.cat([sample["video"] for sample in samples]),
        "lengths": [len(sample["video"]) for sample in samples],
        "labels": torch.tensor([sample["row"] for sample in samples]),
    }


def add(manager, videos, damaged, name="train", batch_size=3, **settings):
    source = dl.ClipSource(
        dl.VideoSet([*videos[:DAMAGED], damaged, *videos[3:9]]), sample, collate=pack,
        bucket=lambda video: video.row % 2, batch_size={0: batch_size, 1: 2},
        dtype=torch.float32, skip_bad=True,
    )  # fmt: skip
    return manager.add(name, source, **settings)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.seen = nn.Linear(3 * 8 * 8, 9), []

    def forward(self, frames, lengths, labels):
        self.seen.append(labels.tolist())
        logits = torch.stack(
            [part.mean(0) for part in self.linear(frames.flatten(1)).split(lengths)]
        )
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("batch_size", [1, 3])
def test_trainer_counts_no_stand_in(manager, videos, damaged, tmp_path, batch_size):
    loader, model = add(manager, videos, damaged, batch_size=batch_size), Model()
    arguments = TrainingArguments(
        tmp_path, num_train_epochs=1, save_strategy="no", disable_tqdm=True, logging_steps=1
    )
    trainer = LifecycleTrainer(model, arguments, train_dataset=loader)
    loader.build()
    loader.peek_sample()  # What a peek has collated must not reach the trainer.
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    spoilt = [
        (rows, loss) for rows, loss in zip(model.seen, losses, strict=True) if DAMAGED in rows
    ]
    assert spoilt == ([([DAMAGED], 0)] if batch_size == 1 else [])
    result = trainer.predict(loader)
    assert sorted(result.label_ids) == [0, 1, 3, 4, 5, 6, 7, 8]
    loss = nn.functional.cross_entropy(*map(torch.tensor, (result.predictions, result.label_ids)))
    assert result.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert sum(len(batch["labels"]) for batch in loader) == 9


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


def test_lightning_resumes_in_an_epoch_of_a_chosen_size(videos, damaged, tmp_path):
    def fit(resume=None):
        with dl.PipelineManager() as manager:
            saver = lightning.pytorch.callbacks.ModelCheckpoint(
                tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1
            )
            trainer = lightning.Trainer(
                max_epochs=3, devices=1, callbacks=[LifecycleCallback(manager), saver],
                logger=False, enable_progress_bar=False, enable_model_summary=False,
            )  # fmt: skip
            module, loader = Module(), add(manager, videos, damaged, epoch_size=7)
            trainer.fit(module, loader, ckpt_path=resume)
        return module.model

    whole, resumed = fit(), fit(tmp_path / "step=5.ckpt")
    assert sum(map(len, whole.seen)) == 21 and resumed.seen == whole.seen[5:]
    assert torch.equal(resumed.linear.weight, whole.linear.weight)
