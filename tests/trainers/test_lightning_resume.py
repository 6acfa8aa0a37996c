"""A checkpoint from any moment of a Lightning fit resumes as the undisturbed run."""

import os
import random
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import CombinedLoader

import dali_lifecycle as dl

from ..support import ROOT
from .fragile import KINDS, TRAIN, AtEachHook, Module, add, assert_goes_on, fit, new_trainer
from .runs import Stopped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning)")


def check_hooks(kind, data, folder, count, new_module=Module, **settings):
    """Save in every hook of one run. Resume from `count` of them, the rarest hooks first."""
    validated = {}

    def save(trainer, name, number):
        trainer.save_checkpoint(folder / f"{number}.ckpt")
        ending = name == "on_validation_end" and not trainer.sanity_checking
        validated[number] = len(trainer.lightning_module.validations) + ending

    saver = AtEachHook(save)
    whole = fit(kind, data, saver, module=new_module(), **settings).outcome()
    numbers = random.Random(str(settings.keys()) + kind).sample(list(validated), len(validated))
    turns = {n: [saver.names[m] for m in numbers[:at]].count(saver.names[n])
             for at, n in enumerate(numbers)}  # fmt: skip
    for number in sorted(numbers, key=turns.get)[:count]:
        checkpoint, note = folder / f"{number}.ckpt", f"hook {number}, {saver.names[number]}"
        resumed = fit(kind, data, module=new_module(), checkpoint=checkpoint, **settings).outcome()
        assert_goes_on(resumed, whole, note)
        again = validated[number] + len(resumed[1]) - len(whole[1])
        # A validation among the batches of an unfinished accumulation is done again with them.
        assert again == 0 or (again == 1 and "accumulate_grad_batches" in settings), note
    return whole


@pytest.mark.parametrize("kind", KINDS)
def test_a_save_in_any_hook(kind, data, tmp_path):
    whole = check_hooks(kind, data, tmp_path, 16)
    assert whole == fit(kind, data).outcome(), "Saving must not disturb the run."


@pytest.mark.parametrize(
    "settings",
    [
        {"val_check_interval": 3},
        {"accumulate_grad_batches": 3, "val_check_interval": 2},
        {"limit_train_batches": 2},
        {"max_steps": 11, "check_val_every_n_epoch": None, "val_check_interval": 3},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_save_in_any_hook_under_other_settings(data, tmp_path, settings):
    check_hooks("video", data, tmp_path, 8, **settings)


class Manual(Module):
    """Steps by itself, after every second batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


def test_a_save_in_any_hook_of_manual_optimisation(data, tmp_path):
    check_hooks("video", data, tmp_path, 8, Manual)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_save_between_the_optimiser_and_the_schedulers(data, tmp_path, batch):
    class Saving(Module):
        def optimizer_step(self, epoch, batch_idx, *args):
            super().optimizer_step(epoch, batch_idx, *args)
            if (epoch, batch_idx) == (1, batch):
                self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    whole = fit("video", data, module=Saving()).outcome()
    resumed = fit("video", data, checkpoint=tmp_path / "last.ckpt").outcome()
    assert_goes_on(resumed, whole)
    assert len(resumed[0]) == 7 - batch and len(resumed[1]) == 2


def test_a_save_that_cannot_be_exact_says_so(data, tmp_path):
    class Saving(Module):
        def lr_scheduler_step(self, scheduler, metric):
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")
            raise Stopped

    with pytest.warns(dl.LifecycleWarning, match="on_train_batch_end"), pytest.raises(Stopped):
        fit("video", data, module=Saving())


@pytest.mark.parametrize("hook", ["on_after_backward", "on_validation_batch_end"])
def test_the_checkpoint_of_an_exception(data, tmp_path, hook):
    def fail(trainer, name, _):
        if name == hook and trainer.current_epoch == 1 and trainer.is_last_batch:
            raise Stopped

    def run(*callbacks, **settings):
        with dl.PipelineManager(seed=5) as manager:
            trainer, module = new_trainer(manager, **settings), Module()
            trainer.callbacks += callbacks
            train, val = (add(manager, name, "video", data, 10) for name in ("train", "val"))
            trainer.fit(module, train, val)
        return module.outcome()

    with pytest.raises(Stopped):
        run(AtEachHook(fail), pl.callbacks.OnExceptionCheckpoint(tmp_path))
    resumed = run(pl.callbacks.OnExceptionCheckpoint(tmp_path))
    assert_goes_on(resumed, run())
    assert len(resumed[1]) == 2


def test_a_fit_that_max_steps_ends_in_mid_epoch_can_be_taken_further(data, tmp_path):
    first = fit("video", data, max_steps=6)
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit("video", data, checkpoint=tmp_path / "last.ckpt", max_steps=12).outcome()
    assert_goes_on(resumed, fit("video", data, max_steps=12).outcome())
    assert len(resumed[0]) == 6


def test_slurms_signal_waits_until_the_weights_are_whole(data, tmp_path, monkeypatch):
    """Lightning's handler calls scontrol, which here only notes its arguments."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    class Signalled(Module):
        def on_before_backward(self, loss):
            if self.global_step == 3:
                signal.raise_signal(signal.SIGUSR1)

        def configure_optimizers(self):
            optimisers, schedulers = super().configure_optimizers()
            optimisers[0].register_step_post_hook(self.in_the_optimiser)
            return optimisers, schedulers

        def in_the_optimiser(self, *_):
            if self.global_step == 5:
                signal.raise_signal(signal.SIGUSR1)

    before = signal.getsignal(signal.SIGUSR1)
    settings = {"plugins": SLURMEnvironment(), "default_root_dir": tmp_path}
    whole = fit("video", data, module=Signalled(), **settings).outcome()
    assert signal.getsignal(signal.SIGUSR1) == before
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n" * 2
    for number, batches, validations in ((1, 9, 3), (2, 6, 2)):
        resumed = fit("video", data, checkpoint=tmp_path / f"hpc_ckpt_{number}.ckpt").outcome()
        assert_goes_on(resumed, whole)
        assert (len(resumed[0]), len(resumed[1])) == (batches, validations)


def long_and_short(kind, data, mode):
    def train(manager):
        loaders = [
            add(manager, "long", kind, data, TRAIN + 4),
            add(manager, "short", kind, data, 8),
        ]
        return CombinedLoader(loaders, mode) if mode else loaders

    return train


@pytest.mark.parametrize(("kind", "mode"), [("video", "max_size_cycle"), ("factory", None)])
def test_a_short_loader_draws_anew_in_each_cycle(kind, data, tmp_path, mode):
    """A plain list of loaders cycles too."""
    trained = check_hooks(kind, data, tmp_path, 8, train=long_and_short(kind, data, mode))[0]
    with dl.PipelineManager(seed=5) as manager:
        short = add(manager, "short", kind, data, 8)
        cycles = [
            [(batch["index"].tolist(), batch["video"].cpu().sum().item()) for batch in short]
            for _ in range(9)
        ]
    # Five batches an epoch: two whole cycles, and half of a third.
    expected = [cycles[3 * epoch + n // 2][n % 2] for epoch in range(3) for n in range(5)]
    assert [batch[1] for batch in trained.values()] == expected


@pytest.mark.parametrize("mode", ["min_size", "max_size"])
def test_combined_loaders_that_do_not_cycle(data, tmp_path, mode):
    check_hooks("video", data, tmp_path, 4, train=long_and_short("video", data, mode))


def test_checkpoints_hold_only_plain_data(data, tmp_path):
    def save(trainer, name, _):
        if name == "on_after_backward":
            trainer.save_checkpoint(tmp_path / "last.ckpt")

    fit("factory", data, AtEachHook(save), max_epochs=1)
    state = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]["LifecycleCallback"]
    assert state["ranks"][0]["loaders"]["train"]["position"] == 3


def test_a_stored_checkpoint_from_mid_step(data):
    """It was saved in `on_after_backward` of the second epoch's third batch."""
    checkpoint = ROOT / "tests/samples/lightning-v2.ckpt"
    whole, resumed = fit("video", data).trained, fit("video", data, checkpoint=checkpoint).trained
    assert list(resumed.items()) == list(whole.items())[6:]
