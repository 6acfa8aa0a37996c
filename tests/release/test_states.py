"""States that a release saved in mid-epoch go on with the batches of its undisturbed run."""

import json
import shutil

import pytest
import torch

import dali_lifecycle as dl

from . import factories, iterators, recipes, states, trainers, video_reader
from .samples import RELEASES, SAMPLES, like, pairs, recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning)")


@pytest.fixture
def sample(release):
    return recorded(release, "states")


def test_a_manager(release, sample, numbered_arrays):
    assert states.resume(release, numbered_arrays, sample["state"]) == like(sample["follows"])


@pytest.mark.parametrize(("release", "name"), pairs(states.NAMES))
def test_a_loader(release, sample, numbered_arrays, name):
    with states.new_manager(release, numbered_arrays) as manager:
        manager[name].load_state_dict(sample["loaders"][name])
        assert states.what_follows(manager[name]) == like(sample["follows"][name])


def test_checkpoints_of_another_release_of_dali(release, sample, numbered_arrays):
    for name in ("function", "class", "external_source"):
        state = sample["state"]["loaders"][name]
        if state["version"] < 3:
            state["bookmark"]["dali"] = "2.0.0"
        else:
            state["bookmark"] = json.dumps(json.loads(state["bookmark"]) | {"dali": "2.0.0"})
    assert states.resume(release, numbered_arrays, sample["state"]) == like(sample["follows"])


def test_a_state_of_three_ranks_on_one(release, numbered_arrays):
    sample = recorded(release, "three-ranks-states")[0]
    found = states.resume(release, numbered_arrays, states.video_only(release, sample["state"]))
    assert found == like(sample["on one rank"])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"videos": recipes.ROWS[::-1]}, "order"), ({"weights": recipes.WEIGHTS[::-1]}, "weights")],
)
@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_state_since_version_2_notices_other_data(manager, release, change, message):
    name = "weights, several clips"
    state = recorded(release, "states")["loaders"][name]
    loader = recipes.add(manager, name, seed=state["seed"], **change)
    with pytest.raises(dl.StateError, match=message):
        loader.load_state_dict(state)


@pytest.mark.skipif(factories.DALI != (2, 4), reason="Only DALI 2.4 reads its checkpoints.")
@pytest.mark.parametrize("name", iterators.ITERATORS)
def test_the_checkpoint_of_an_iterator(name, numbered_arrays):
    sample = recorded("0.2.0", "iterators")[name]
    first, second = sample["epochs"]
    found = iterators.epochs(name, numbered_arrays, sample["checkpoint"])
    assert found == [first[iterators.SAVED_AFTER :], second]


@pytest.mark.skipif(factories.DALI != (2, 4), reason="Only DALI 2.4 reads its checkpoints.")
def test_the_checkpoint_of_the_video_reader():
    sample = recorded("0.3.0", "video-reader")
    (batches,) = sample["batches"]["shuffled"]
    assert video_reader.resume(sample["checkpoint"]) == batches[video_reader.SAVED_AFTER :]


def test_an_accelerate_checkpoint():
    pytest.importorskip("accelerate")
    found = trainers.under_accelerate(resume=SAMPLES["0.3.0"] / "accelerate")
    assert found == like(recorded("0.3.0", "trainers")["accelerate"])


def test_a_lightning_checkpoint(release):
    pytest.importorskip("lightning")
    found = trainers.under_lightning(resume=SAMPLES[release] / "lightning.ckpt")
    assert found == like(recorded("0.1.0", "trainers")["lightning"])


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_lightning_checkpoint_of_version_2_restores_the_global_generators(release):
    pytest.importorskip("lightning")
    trainers.under_lightning(resume=SAMPLES[release] / "lightning.ckpt")
    assert trainers.global_draws() == recorded(release, "trainers")["draws after lightning"]


def test_the_lightning_callback_finds_its_part_of_a_checkpoint(release, manager):
    """On one rank Lightning restores the loader too, so the batches alone would not show this."""
    pytest.importorskip("lightning")
    from dali_lifecycle.lightning import LifecycleCallback

    checkpoint = torch.load(SAMPLES[release] / "lightning.ckpt", weights_only=True)
    assert LifecycleCallback(manager).state_key in checkpoint["callbacks"]


@pytest.fixture
def trainer_checkpoint(release, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    return shutil.copytree(SAMPLES[release] / "transformers", tmp_path / "checkpoint")


def test_a_trainer_checkpoint(trainer_checkpoint, tmp_path):
    found = trainers.under_transformers(tmp_path / "run", resume=trainer_checkpoint)
    assert found == like(recorded("0.1.0", "trainers")["transformers"])


def test_the_trainer_reads_its_part_of_a_checkpoint(trainer_checkpoint, tmp_path):
    """Without it the epoch is read again, so the batches alone would not show this."""
    with pytest.raises(dl.StateError, match="seed"):
        trainers.under_transformers(tmp_path / "run", resume=trainer_checkpoint, seed=0)
