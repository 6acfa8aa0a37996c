"""Whole videos on real ranks, under the trainers, and in the example that extracts features."""

import signal
import tempfile
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import dali_lifecycle as dl
from dali_lifecycle._core import interrupts

from .. import clips
from ..support import python, script, torchrun
from ..video.test_whole_videos import LENGTHS, whole
from .processes import launch

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
EXAMPLE = "examples/extract_features.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each subfolder has the same file names."""
    folder = tmp_path_factory.mktemp("videos")
    for number, length in enumerate(LENGTHS):
        clips.write(folder / "ab"[number // 3] / f"{number % 3}.mp4", number, 2 * length)
    return folder


def list_late(folder, done):
    """Rank 1 lists the videos once rank 0 has finished one, if that happens within two seconds."""
    for _ in range(20 * dist.get_rank()):
        time.sleep(0 if any(done.iterdir()) else 0.1)
    to_do = [video for video in dl.VideoSet(folder) if not (done / str(video.frames)).exists()]
    with dl.PipelineManager() as manager:
        for video, _ in dl.per_video(manager.add("all", whole(to_do)), lambda b: b["start"]):
            (done / str(video.frames)).touch(exist_ok=False)
        with pytest.raises(dl.ConfigurationError, match="different videos"):
            manager.add("other", whole(to_do[dist.get_rank() :]))
        if len(loader := manager.add("one", whole(to_do[:1]))):
            assert len(list(dl.per_video(loader, lambda batch: batch["start"]))) == 1
        return len(loader)


def add_on_rank_0(folder):
    """Rank 1 waits at a barrier that rank 0 reaches only in the end."""
    brief = dist.new_group(timeout=timedelta(seconds=1))
    if dist.get_rank():
        return None
    with dl.PipelineManager(data_group=brief) as manager:
        with (
            patch.object(interrupts, "STALL_SECONDS", 0.1),
            pytest.warns(dl.LifecycleWarning, match="waits for the other ranks.*data_group="),
            pytest.raises(dl.ConfigurationError, match="every rank must add it"),
        ):
            manager.add("all", whole(folder))
        assert "all" not in manager
    own = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    with dl.PipelineManager(data_group=own) as manager:
        results = dl.per_video(manager.add("all", whole(folder)), lambda batch: batch["mask"])
        return [int(mask.sum()) for _, mask in results]


def test_a_source_on_one_rank_alone(folder):
    assert launch(2, add_on_rank_0, folder) == [[2 * n for n in LENGTHS], None]


def test_a_rank_that_lists_late_or_gets_nothing(folder, tmp_path):
    assert launch(2, list_late, folder, tmp_path) == [1, 0]
    assert {int(path.name) for path in tmp_path.iterdir()} == {2 * n for n in LENGTHS}


def under_trainers(folder):
    import lightning
    from accelerate import Accelerator

    from dali_lifecycle.accelerate import prepare
    from dali_lifecycle.lightning import LifecycleCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.norm, self.rows = torch.nn.BatchNorm1d(1), []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch):
            return self.norm(torch.rand(2, 1)).sum()

        def validation_step(self, batch):
            self.rows += batch["index"].tolist()

        test_step = predict_step = validation_step

    with dl.PipelineManager() as manager:
        loader = manager.add("all", whole(dl.VideoSet(folder)[:3], batch_size=2))
        train = manager.add("train", dl.VideoSource(folder, frames=2, batch_size=2))

        def trainer():
            return lightning.Trainer(
                accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, logger=False,
                enable_checkpointing=False, enable_progress_bar=False, num_sanity_val_steps=0,
                callbacks=[LifecycleCallback(manager)],
            )  # fmt: skip

        model = Model()
        trainer().fit(model, train, loader)
        trainer().test(model, loader)
        trainer().predict(model, loader)
        with pytest.raises(dl.ConfigurationError, match="whole_videos"):
            trainer().fit(Model(), loader)
        with pytest.raises(dl.ConfigurationError, match="whole_videos"):
            prepare(Accelerator(cpu=True), loader)
        return model.rows


def test_no_trainer_hangs(folder):
    assert launch(2, under_trainers, folder) == [[2] * 12 * 4, ([0] * 5 + [1]) * 4]


def saved(features):
    files = sorted(path for path in features.rglob("*") if path.is_file())
    return {str(path.relative_to(features)): torch.load(path) for path in files}


def assert_same(features, expected):
    torch.testing.assert_close(saved(features), expected)


@pytest.fixture(scope="module")
def alone(folder, tmp_path_factory):
    features = tmp_path_factory.mktemp("features")
    python(EXAMPLE, folder, features)
    found = saved(features)
    assert [int(rows["mask"].sum()) for rows in found.values()] == [2 * n for n in LENGTHS]
    return found


def test_the_example_goes_on_after_a_kill(folder, alone, tmp_path):
    killed_in_the_third_save = """
        import os, runpy, signal, sys, torch

        def save(rows, path, real=torch.save, saves=[]):
            real(rows, path)
            saves.append(path)
            if len(saves) == 3:
                os.truncate(path, 100)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save, sys.argv = save, sys.argv[1:]
        sys.path.insert(0, "examples")
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    script(killed_in_the_third_save, EXAMPLE, folder, tmp_path, status=-signal.SIGKILL)
    assert python(EXAMPLE, folder, tmp_path).stdout.count("saved") == 4
    assert_same(tmp_path, alone)
    assert "saved" not in python(EXAMPLE, folder, tmp_path).stdout


def test_the_example_under_torchrun(folder, alone, tmp_path):
    assert torchrun(2, EXAMPLE, folder, tmp_path).stdout.count("saved") == 6
    assert_same(tmp_path, alone)


def test_the_example_on_ray(folder, alone, tmp_path):
    # The paths of Ray's sockets must be short, and tmp_path is not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as sockets:
        result = python(EXAMPLE, folder, tmp_path, "--ray", RAY_TMPDIR=sockets)
    assert "Ray runs on 127.0.0.1" in result.stdout
    assert_same(tmp_path, alone)
