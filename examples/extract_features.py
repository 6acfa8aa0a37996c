"""Saves each video's features. A run that was killed goes on with the videos that are left.

python examples/extract_features.py VIDEOS FEATURES
torchrun --nproc-per-node 2 examples/extract_features.py VIDEOS FEATURES
python examples/extract_features.py VIDEOS FEATURES --ray

The last starts a cluster of its own on loopback, as with_ray.py does.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from common import scratch, small_model

from dali_lifecycle import PipelineManager, VideoSet, VideoSource, per_video


def extract(videos, features, device):
    def target(video):
        return features / f"{os.path.relpath(video.path, videos)}.pt"

    torch.manual_seed(0)
    model = small_model(8).to(device).eval()
    # Every rank makes the same list, since `add` waits for all of them before any saves a file.
    to_do = [video for video in VideoSet(videos, skip_bad=True) if not target(video).exists()]
    source = VideoSource(
        to_do,
        frames=16,
        clip_step=16,
        batch_size=8,
        resize=(64, 64),
        dtype=torch.float32,
        layout="CTHW",
        skip_bad=True,
        whole_videos=True,
    )

    def encode(batch):
        return {"features": model(batch["video"]), "start": batch["start"], "mask": batch["mask"]}

    with PipelineManager(device) as manager:
        for video, rows in per_video(manager.add("features", source), encode):
            # Only a whole file gets the name that marks a video as finished.
            draft = target(video).with_suffix(".part")
            draft.parent.mkdir(parents=True, exist_ok=True)
            torch.save(rows, draft)
            draft.replace(target(video))
            print(f"saved {target(video)}\n", end="", flush=True)


def alone_or_under_torchrun(videos, features):
    cards, rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")  # The ranks exchange no tensors of the model.
    extract(videos, features, f"cuda:{rank % cards}" if cards else "cpu")
    if dist.is_initialized():
        dist.destroy_process_group()


def on_ray(videos, features):
    """On a real cluster, call `ray.init()` and leave out `torch_config`."""
    from with_ray import WORKERS, LocalTorchConfig, local_cluster  # It sets Ray up, so it is first.

    # isort: split
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer, get_device

    use_gpu = torch.cuda.device_count() >= WORKERS
    with local_cluster():
        TorchTrainer(
            lambda: extract(videos, features, get_device()),
            scaling_config=ScalingConfig(num_workers=WORKERS, use_gpu=use_gpu),
            torch_config=LocalTorchConfig("gloo", folder=scratch.name),
            run_config=RunConfig(
                storage_path=f"{scratch.name}/runs", failure_config=FailureConfig(max_failures=3)
            ),
        ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=os.path.abspath, help="a folder of videos")
    parser.add_argument("features", type=os.path.abspath, help="the folder for the results")
    parser.add_argument("--ray", action="store_true", help="run on Ray Train")
    arguments = parser.parse_args()
    run = on_ray if arguments.ray else alone_or_under_torchrun
    run(arguments.videos, Path(arguments.features))
