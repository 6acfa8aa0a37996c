"""Runs that die of SIGKILL just after a checkpoint, at hooks drawn by seed."""

import os
import random
import signal
from collections import Counter

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from .fragile import TRAINER_HOOKS, AtEachHook, assert_goes_on, fit, save_just_in_time, train
from .processes import launch

# The processes are forked, which is safe only where there is no CUDA to start.
pytestmark = [pytest.mark.slow, pytest.mark.cpu]
KILLED = -signal.SIGKILL
IN_A_STEP = ["on_before_backward", "on_after_backward", "on_before_optimizer_step"]
BETWEEN_STEPS = ["on_train_batch_end", "on_validation_batch_start", "on_train_epoch_end"]


def dying(save, hook):
    """An action that saves and dies when a hook, given as a name and a count, comes."""
    counts = Counter()

    def action(trainer, name, _):
        counts[name] += 1
        if (name, counts[name]) == hook:
            save(trainer)
            if dist.is_initialized():
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    return action


def on_ranks():
    return {"strategy": "ddp", "devices": dist.get_world_size()} if dist.is_initialized() else {}


def in_lightning(kind, data, file, hook=None):
    killer = AtEachHook(dying(lambda trainer: trainer.save_checkpoint(file), hook))
    checkpoint = file if file.exists() else None
    return fit(kind, data, killer, checkpoint=checkpoint, max_epochs=4, **on_ranks()).outcome()


@pytest.mark.parametrize(("kind", "ranks"), [("clips", 1), ("factory", 2), ("video", 2)])
def test_lightning_killed_twice(kind, ranks, data, tmp_path):
    draws, file = random.Random(f"{kind} {ranks}"), tmp_path / "last.ckpt"
    whole = launch(ranks, in_lightning, kind, data, file)
    for hooks in (IN_A_STEP, BETWEEN_STEPS):
        hook = draws.choice(hooks), draws.randint(2, 3)
        launch(ranks, in_lightning, kind, data, file, hook, status=KILLED)
    resumed = launch(ranks, in_lightning, kind, data, file)
    for rank in range(ranks):
        assert len(resumed[rank][0]) < len(whole[rank][0])
        assert_goes_on(resumed[rank], whole[rank])


def in_trainer(kind, data, folder, hook=None):
    resume = any(folder.glob("checkpoint-*"))
    settings = {"use_cpu": True, "ddp_backend": "gloo"} if dist.is_initialized() else {}
    action = dying(save_just_in_time, hook)
    trainer = train(kind, data, folder, action, resume=resume, num_train_epochs=5, **settings)
    return trainer.model.weights()


@pytest.mark.parametrize(("kind", "ranks"), [("clips", 1), ("factory", 1), ("video", 2)])
def test_trainer_killed_twice(kind, ranks, data, tmp_path):
    draws = random.Random(f"{kind} {ranks}")
    whole = launch(ranks, in_trainer, kind, data, tmp_path)
    for name in ("on_pre_optimizer_step", draws.choice(TRAINER_HOOKS)):
        launch(ranks, in_trainer, kind, data, tmp_path, (name, draws.randint(2, 4)), status=KILLED)
    assert launch(ranks, in_trainer, kind, data, tmp_path) == whole


def under_slurm(data, folder, checkpoint=None):
    """Rank 1 is signalled in a backward pass, and rank 0 only in the next step."""
    rank = str(dist.get_rank())
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def send(trainer, name, _):
        if name == "on_after_backward" and trainer.global_step == 3 - trainer.global_rank:
            signal.raise_signal(signal.SIGUSR1)

    callbacks = [] if checkpoint else [AtEachHook(send)]
    settings = {"plugins": SLURMEnvironment(), "default_root_dir": folder, **on_ranks()}
    return fit("video", data, *callbacks, checkpoint=checkpoint, **settings).outcome()


def test_ranks_answer_slurms_signal_together_and_once(data, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    (tmp_path / "scontrol").chmod(0o755)
    whole = launch(2, under_slurm, data, tmp_path)
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"
    resumed = launch(2, under_slurm, data, tmp_path, "hpc")
    for rank in range(2):
        assert len(resumed[rank][0]) == 3
        assert_goes_on(resumed[rank], whole[rank])


def failing_alone(data, folder):
    """Rank 1 dies in a step. Rank 0 learns of it from a collective call that fails."""

    def die(trainer, name, _):
        if name == "on_before_backward" and (trainer.global_step, trainer.global_rank) == (3, 1):
            os._exit(0)

    callbacks = AtEachHook(die), OnExceptionCheckpoint(folder)
    with pytest.raises(RuntimeError):
        fit("factory", data, *callbacks, enable_checkpointing=True, **on_ranks())
    os._exit(7)


def test_the_rank_that_survives_saves_for_all(data, tmp_path):
    file = tmp_path / "on_exception.ckpt"
    whole = launch(2, in_lightning, "factory", data, file)
    launch(2, failing_alone, data, tmp_path, status=7)
    resumed = launch(2, in_lightning, "factory", data, file)
    assert [rank[0] for rank in resumed] == [dict(list(rank[0].items())[3:]) for rank in whole]


def test_lightning_resumes_on_more_ranks_with_no_clip_lost(data, tmp_path):
    file = tmp_path / "last.ckpt"
    whole = fit("video", data).trained
    launch(1, in_lightning, "video", data, file, ("on_after_backward", 7), status=KILLED)
    ranks = [rank[0] for rank in launch(2, in_lightning, "video", data, file)]
    assert [list(rank) for rank in ranks] == [[(1, 1), (2, 0), (2, 1), (3, 0), (3, 1)]] * 2
    rest = [index for rank in ranks for index in rank[1, 1][0][0]]
    assert rest == whole[1, 2][0][0] + whole[1, 3][0][0]
