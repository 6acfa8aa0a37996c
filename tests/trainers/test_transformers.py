"""Loaders under the real transformers.Trainer."""

import pytest
import torch
from transformers import TrainingArguments

import dali_lifecycle as dl
from dali_lifecycle.transformers import LifecycleTrainer

from .runs import VAL, Model, Stopped, assert_exact_epochs, new_manager, passes


def new_trainer(manager, folder, model=None, **settings):
    model = model or Model()
    defaults = {"num_train_epochs": 3, "save_strategy": "no", "disable_tqdm": True}
    return LifecycleTrainer(
        model,
        TrainingArguments(folder, **{**defaults, **settings}),
        train_dataset=manager["train"],
        eval_dataset={"val": manager["val"]},
        compute_metrics=lambda result: {"clips": len(result.label_ids)},
    )


def train(videos, folder, model=None, resume=None, **settings):
    with new_manager(videos) as manager:
        trainer = new_trainer(manager, folder, model, **settings)
        try:
            trainer.train(resume_from_checkpoint=resume)
        finally:
            assert manager.live == []
    return trainer.model


@pytest.mark.parametrize(
    ("settings", "evaluations"),
    [
        ({"eval_strategy": "epoch"}, 3),
        ({"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}, 5),
        ({"eval_strategy": "steps", "eval_steps": 1, "gradient_accumulation_steps": 3}, 6),
    ],
)
def test_every_pass_is_whole(videos, tmp_path, settings, evaluations):
    model = train(videos, tmp_path, **settings)
    assert_exact_epochs(model.trained, 3)
    assert passes(model.evaluated, 3) == [list(range(VAL))] * evaluations


def test_evaluate_and_predict(videos, tmp_path):
    with new_manager(videos) as manager:
        trainer = new_trainer(manager, tmp_path)
        metrics = trainer.evaluate()
        result = trainer.predict(manager["val"])
        assert manager.live == []
    assert metrics["eval_val_clips"] == VAL and result.label_ids.tolist() == [0, 1] * 5
    logits = torch.from_numpy(result.predictions)
    mean = -logits.log_softmax(1)[range(VAL), result.label_ids].mean()
    assert metrics["eval_val_loss"] == pytest.approx(mean.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "stop_after", "goes_on_at"),
    [
        pytest.param({"save_steps": 6}, 7, 6, id="mid-epoch"),
        pytest.param({"save_steps": 4}, 5, 4, id="last batch"),
        pytest.param({"save_strategy": "epoch"}, 6, 4, id="epoch's end"),
        pytest.param({"save_steps": 3, "gradient_accumulation_steps": 3}, 7, 7, id="accumulating"),
    ],
)
def test_a_resumed_run_is_the_run_never_stopped(videos, tmp_path, settings, stop_after, goes_on_at):
    settings = {"save_strategy": "steps", "eval_strategy": "epoch", **settings}
    whole = train(videos, tmp_path / "whole", **settings)
    with pytest.raises(Stopped):
        train(videos, tmp_path / "cut", Model(stop_after), **settings)
    resumed = train(videos, tmp_path / "cut", resume=True, **settings)
    assert resumed.trained == whole.trained[goes_on_at:]
    assert resumed.weights() == whole.weights()


def test_uint8_video_is_refused_with_the_fix(videos, tmp_path):
    with new_manager(videos) as manager, pytest.raises(dl.ConfigurationError, match="float32"):
        levels = manager.add("levels", dl.VideoSource(videos, frames=2, batch_size=2))
        new_trainer(manager, tmp_path).predict(levels)
