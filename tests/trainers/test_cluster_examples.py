"""The examples for SLURM and Ray end with the weights of an undisturbed run."""

import os
import runpy
import signal
import sys
import tempfile
from itertools import count
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dali_lifecycle.video.synthetic import make_clips

from ..support import ROOT, plain, python
from .processes import launch

pytestmark = [pytest.mark.slow, pytest.mark.cpu]


def slurm_example(videos, checkpoint, signal_in_step=None):
    """Its exit status, under the variables that srun sets. Only rank 1 gets the signal."""
    rank, steps = dist.get_rank(), count(1)
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NTASKS="2")
    sys.argv[1:] = str(videos), str(checkpoint)
    sys.path.insert(0, str(ROOT / "examples"))

    def before_step(*_):
        if next(steps) == signal_in_step and rank == 1:
            signal.raise_signal(signal.SIGUSR1)

    register_optimizer_step_pre_hook(before_step)
    # `launch` has started the process group, and still needs it afterwards.
    with (
        patch.object(dist, "init_process_group"),
        patch.object(dist, "destroy_process_group"),
        pytest.raises(SystemExit) as ended,
    ):
        runpy.run_path(str(ROOT / "examples/with_slurm.py"), run_name="__main__")
    return ended.value.code


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return make_clips(tmp_path_factory.mktemp("clips"), per_class=4)


@pytest.fixture(scope="module")
def undisturbed(clips, tmp_path_factory):
    """The two examples train the same model in the same way, so one run serves both."""
    checkpoint = tmp_path_factory.mktemp("undisturbed") / "last.pt"
    assert launch(2, slurm_example, clips, checkpoint) == [0, 0]
    return plain(dict(torch.load(checkpoint)["model"]))


def test_a_signalled_job_stops_and_goes_on(clips, undisturbed, tmp_path):
    checkpoint = tmp_path / "last.pt"
    assert launch(2, slurm_example, clips, checkpoint, 2) == [3, 3]
    assert torch.load(checkpoint)["data"]["loaders"]["train"]["position"] == 2
    assert launch(2, slurm_example, clips, checkpoint) == [0, 0]
    assert plain(dict(torch.load(checkpoint)["model"])) == undisturbed


def test_ray_recovers_from_a_killed_worker(clips, undisturbed, tmp_path):
    # The paths of Ray's sockets must be short, and tmp_path is not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as sockets:
        result = python("examples/with_ray.py", clips, tmp_path / "weights.pt", RAY_TMPDIR=sockets)
    assert "Ray runs on 127.0.0.1" in result.stdout and "went on at batch 2" in result.stdout
    assert plain(dict(torch.load(tmp_path / "weights.pt"))) == undisturbed
