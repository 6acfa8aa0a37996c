"""Checkpoints that resume under another batch size, in each of the three trainers."""

from contextlib import suppress

import lightning.pytorch as pl
import pytest
import torch
from accelerate import Accelerator, skip_first_batches

import dali_lifecycle as dl
from dali_lifecycle.accelerate import prepare

from . import fragile, runs
from .test_transformers import new_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning)")


def add(manager, name, videos, batch_size, **settings):
    rows = [(path, number % 2) for number, path in enumerate(videos[:16])]
    source = dl.VideoSource(
        rows, batch_size=batch_size, shuffle=True, dtype=torch.float32, decoders=1, **settings
    )
    return manager.add(name, source)


@pytest.mark.parametrize("jobs", [[(2, 5), (4, 1)], [(2, 1), (6, 0), (1, 3)], [(4, 4)]], ids=str)
def test_lightning(videos, tmp_path, jobs):
    """Each job has a batch size, and is stopped after so many batches. One of 3 goes on."""
    file, seen, validated = tmp_path / "last.ckpt", [], []
    for batch_size, batches in [*jobs, (3, None)]:
        module = fragile.Module()

        def stop(trainer, name, _, batches=batches):
            if name == "on_train_batch_start" and len(trainer.model.trained) == batches:
                trainer.save_checkpoint(file)
                raise runs.Stopped

        with dl.PipelineManager(seed=5) as manager, suppress(runs.Stopped):
            clips = {"frames": 1, "resize": 8, "crop": 4}
            train, val = (add(manager, name, videos, batch_size, **clips) for name in "tv")
            trainer = fragile.new_trainer(
                manager, fragile.AtEachHook(stop), max_epochs=2, limit_val_batches=1
            )
            trainer.fit(module, train, val, ckpt_path=file if file.exists() else None)
        seen += [(epoch, n) for (epoch, _), parts in module.trained.items() for n in parts[0][0]]
        validated += [epoch for epoch, *_ in module.validations]
    assert sorted(seen) == [(epoch, n) for epoch in (0, 1) for n in range(16)]
    assert validated == [0, 1]


@pytest.mark.parametrize("loop_module", ["fit_loop", "renamed"])
def test_lightning_without_the_callback_is_refused(videos, tmp_path, monkeypatch, loop_module):
    monkeypatch.setattr(pl.loops.fit_loop, "__name__", f"lightning.pytorch.loops.{loop_module}")

    def fit(batch_size, steps, checkpoint=None):
        trainer = pl.Trainer(
            max_steps=steps, devices=1, limit_val_batches=0, logger=False,
            enable_checkpointing=False, enable_progress_bar=False,
        )  # fmt: skip
        module = fragile.Module()
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0.1)
        with dl.PipelineManager(seed=5) as manager:
            train = add(manager, "train", videos, batch_size, frames=1, resize=8, crop=4)
            trainer.callbacks.append(fragile.AtEachHook(save))
            trainer.fit(module, train, ckpt_path=checkpoint)

    def save(trainer, name, _):
        if name == "on_train_batch_end":
            trainer.save_checkpoint(tmp_path / "last.ckpt")

    fit(2, 3)
    with pytest.raises(dl.StateError, match="LifecycleCallback"):
        fit(4, 9, tmp_path / "last.ckpt")


def test_transformers_goes_on_if_a_step_keeps_its_samples(videos, tmp_path):
    def train(batch_size, model, resume, **settings):
        with dl.PipelineManager(seed=5) as manager:
            for name in ("train", "val"):
                add(manager, name, videos, batch_size, frames=2, resize=32)
            trainer = new_trainer(manager, tmp_path, model, num_train_epochs=2, **settings)
            trainer.train(resume_from_checkpoint=resume)
        return [number for batch in model.trained for number in batch]

    whole = train(4, runs.Model(), None, save_strategy="steps", save_steps=1)
    for step in (3, 4):
        checkpoint = tmp_path / f"checkpoint-{step}"
        rest = train(2, runs.Model(), checkpoint, gradient_accumulation_steps=2)
        assert rest == whole[4 * step :]
        with pytest.raises(dl.StateError, match="gradient_accumulation_steps"):
            train(2, runs.Model(), checkpoint)


def test_accelerate_goes_on_and_refuses_an_old_count_of_batches(videos, tmp_path):
    with dl.PipelineManager(seed=5) as manager:
        accelerator = Accelerator()
        batches = iter(prepare(accelerator, add(manager, "train", videos, 2, frames=1)))
        seen = [n for _ in range(5) for n in next(batches)["index"].tolist()]
        accelerator.save_state(tmp_path)
        manager.remove("train")
        batches = prepare(accelerator, add(manager, "train", videos, 4, frames=1))
        accelerator.load_state(tmp_path)
        for skipped in (3, 5):
            with pytest.raises(dl.StateError, match="skip_first_batches"):
                next(iter(skip_first_batches(batches, skipped)))
        seen += [n for batch in batches for n in batch["index"].tolist()]
    assert sorted(seen) == list(range(16))
