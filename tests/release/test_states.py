"""States that the release saved in mid-epoch go on with the batches of its undisturbed run."""

import shutil

import pytest
import torch

import dali_lifecycle as dl

from . import states, trainers
from .samples import SAMPLES, like, recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning)")


@pytest.fixture
def sample():
    return recorded("states")


def test_a_manager(sample, numbered_arrays):
    assert states.resume(numbered_arrays, sample["state"]) == like(sample["follows"])


@pytest.mark.parametrize("name", states.NAMES)
def test_a_loader(sample, numbered_arrays, name):
    with states.new_manager(numbered_arrays) as manager:
        manager[name].load_state_dict(sample["loaders"][name])
        assert states.what_follows(manager[name]) == like(sample["follows"][name])


def test_checkpoints_of_another_release_of_dali(sample, numbered_arrays):
    for name in ("function", "class", "external_source"):
        sample["state"]["loaders"][name]["bookmark"]["dali"] = "2.0.0"
    assert states.resume(numbered_arrays, sample["state"]) == like(sample["follows"])


def test_a_state_of_three_ranks_on_one(numbered_arrays):
    sample = recorded("three-ranks-states")[0]
    found = states.resume(numbered_arrays, states.video_only(sample["state"]))
    assert found == like(sample["on one rank"])


def test_a_lightning_checkpoint():
    pytest.importorskip("lightning")
    found = trainers.under_lightning(resume=SAMPLES / "lightning.ckpt")
    assert found == like(recorded("trainers")["lightning"])


def test_the_lightning_callback_finds_its_part_of_a_checkpoint(manager):
    """On one rank Lightning restores the loader too, so the batches alone would not show this."""
    pytest.importorskip("lightning")
    from dali_lifecycle.lightning import LifecycleCallback

    checkpoint = torch.load(SAMPLES / "lightning.ckpt", weights_only=True)
    assert LifecycleCallback(manager).state_key in checkpoint["callbacks"]


@pytest.fixture
def trainer_checkpoint(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    return shutil.copytree(SAMPLES / "transformers", tmp_path / "checkpoint")


def test_a_trainer_checkpoint(trainer_checkpoint, tmp_path):
    found = trainers.under_transformers(tmp_path / "run", resume=trainer_checkpoint)
    assert found == like(recorded("trainers")["transformers"])


def test_the_trainer_reads_its_part_of_a_checkpoint(trainer_checkpoint, tmp_path):
    """Without it the epoch is read again, so the batches alone would not show this."""
    with pytest.raises(dl.StateError, match="seed"):
        trainers.under_transformers(tmp_path / "run", resume=trainer_checkpoint, seed=0)
