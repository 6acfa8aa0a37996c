"""A source passed straight to a trainer, or a loader to the wrong one, is refused with the fix."""

import lightning.pytorch as pl
import pytest
import transformers

import dali_lifecycle as dl
from dali_lifecycle.transformers import LifecycleTrainer

from .fragile import Model, Module, described

ADD_IT = r"Add it to a .*anager first.*manager\.add\("


@pytest.fixture(params=["video", "clips"])
def source(request, videos):
    if request.param == "video":
        return dl.VideoSource(videos[:4], frames=1, batch_size=2)
    return dl.ClipSource(dl.VideoSet(videos[:4]), described, batch_size=2)


@pytest.mark.parametrize("stage", ["fit", "validate", "predict"])
@pytest.mark.parametrize("in_a_list", [False, True])
def test_in_lightning(source, stage, in_a_list):
    trainer = pl.Trainer(devices=1, max_epochs=1, barebones=True)
    with pytest.raises(dl.UsageError, match=ADD_IT):
        getattr(trainer, stage)(Module(), [source] if in_a_list else source)


@pytest.mark.parametrize("stage", ["train", "evaluate", "predict"])
@pytest.mark.parametrize("kind", [transformers.Trainer, LifecycleTrainer])
def test_in_transformers(source, kind, stage, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True)
    trainer = kind(Model(), arguments, train_dataset=source)
    with pytest.raises(dl.UsageError, match=ADD_IT):
        trainer.train() if stage == "train" else getattr(trainer, stage)(source)


@pytest.mark.parametrize("stage", ["train", "evaluate", "predict"])
def test_a_loader_in_a_plain_trainer(manager, source, stage, tmp_path):
    loader = manager.add("train", source)
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True)
    trainer = transformers.Trainer(Model(), arguments, train_dataset=loader)
    with pytest.raises(dl.UsageError, match="LifecycleTrainer"):
        trainer.train() if stage == "train" else getattr(trainer, stage)(loader)


def test_a_video_set_in_transformers(videos, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True)
    trainer = LifecycleTrainer(Model(), arguments, train_dataset=dl.VideoSet(videos[:4]))
    with pytest.raises(dl.UsageError, match=r"manager\.add\(.*VideoSource"):
        trainer.train()
