"""Ray Train: a plain loop on two workers, which goes on exactly after one of them is killed.

python examples/with_ray.py [VIDEOS [WEIGHTS]]

It starts a cluster of its own on loopback, and kills the second worker in the third step.
"""

import os
import signal
import site
import sys
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# Ray reads these when it is imported. The first keeps the cluster on loopback, on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"

import ray
import torch
from common import scratch, small_model, sources
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device, prepare_model

from dali_lifecycle import PipelineManager

WORKERS = 2


def train_loop(config):
    """Ray runs this on each worker, and again on new workers after a failure."""
    rank = ray.train.get_context().get_world_rank()
    torch.manual_seed(0)
    model = small_model(config["classes"])
    parallel = prepare_model(model)
    optimiser = torch.optim.Adam(model.parameters())

    with PipelineManager(get_device(), seed=0) as manager:
        train = manager.add("train", config["source"])
        parts = {"model": model, "optimiser": optimiser, "data": manager}
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                for name, state in torch.load(f"{folder}/state.pt", "cpu").items():
                    parts[name].load_state_dict(state)
        metrics = {"started_at": train.position}

        for epoch in range(train.epoch, 2):
            train.set_epoch(epoch)
            for batch in train:
                losses = torch.nn.functional.cross_entropy(
                    parallel(batch["video"]), batch["label"], reduction="none"
                )
                optimiser.zero_grad()
                (losses * batch["valid"]).mean().backward()
                optimiser.step()
                if rank == 1 and not checkpoint and train.position == 3:
                    ray.train.get_all_reported_checkpoints()  # Waits until Ray has stored them.
                    os.kill(os.getpid(), signal.SIGKILL)
                if train.position % 2 == 0 or train.position == len(train):
                    report(metrics, parts, rank)


def report(metrics, parts, rank):
    """Every worker must report. Rank 0's state restores them all."""
    with tempfile.TemporaryDirectory() as folder:
        if rank == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states, f"{folder}/state.pt")
        ray.train.report(metrics, Checkpoint.from_directory(folder) if rank == 0 else None)


# From here to the main block is only for a cluster on one machine. On a real one, call
# `ray.init()`, and leave out `torch_config` and the variables at the top.


class MeetInAFile(TorchConfig().backend_cls):
    """Ray's workers would meet at torch's TCP store, which listens on every interface."""

    def on_start(self, workers, config):
        workers.execute(join, config.backend, Path(config.folder, uuid.uuid4().hex).as_uri())


def join(backend, store):
    rank = ray.train.get_context().get_world_rank()
    torch.distributed.init_process_group(backend, store, rank=rank, world_size=WORKERS)


@dataclass
class LocalTorchConfig(TorchConfig):
    folder: str = ""
    backend_cls = MeetInAFile


@contextmanager
def local_cluster():
    # Even with usage reporting off, Ray asks the clouds' metadata addresses where it runs, unless
    # its home folder has a cluster configuration. It also asks them about any TPU that it finds.
    Path(scratch.name, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=scratch.name, PYTHONUSERBASE=site.getuserbase())
    with ray.init(
        "local",
        num_cpus=WORKERS,
        resources={"TPU": 0},
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        dashboard_port=0,  # Ray Train would still poll the usual port, and log each failure.
        log_to_driver=False,
    ):
        print("Ray runs on", ray.util.get_node_ip_address())
        yield


if __name__ == "__main__":
    source, _ = sources()
    use_gpu = torch.cuda.device_count() >= WORKERS
    with local_cluster():
        result = TorchTrainer(
            train_loop,
            train_loop_config={"source": source, "classes": len(source.classes)},
            scaling_config=ScalingConfig(num_workers=WORKERS, use_gpu=use_gpu),
            torch_config=LocalTorchConfig("nccl" if use_gpu else "gloo", folder=scratch.name),
            run_config=RunConfig(
                storage_path=f"{scratch.name}/runs",
                failure_config=FailureConfig(max_failures=1),
                checkpoint_config=CheckpointConfig(num_to_keep=2),
            ),
        ).fit()
    print("The new workers went on at batch", result.metrics["started_at"])
    if len(sys.argv) > 2:
        with result.checkpoint.as_directory() as folder:
            torch.save(torch.load(f"{folder}/state.pt", "cpu")["model"], sys.argv[2])
