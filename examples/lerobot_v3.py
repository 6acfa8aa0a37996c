"""A policy learns from a LeRobot v3 data set with a colour camera and a depth camera.

python examples/lerobot_v3.py [DATASET [CHECKPOINTS]]

Many episodes share a video file, and each camera starts a new file at its own pace. So an
episode's row in meta/episodes says, for each camera, which file has it and from what time.
Run again with the same CHECKPOINTS, it goes on exactly from the last one.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from common import scratch, train_with_checkpoints
from lerobot_v3_data import make_dataset
from torch import nn

from dali_lifecycle import Clip, ClipSource, VideoSet

HISTORY = np.array([-2, 0])
"""The steps that the policy sees, counted from the present one."""
HORIZON = np.arange(4)
"""The steps whose actions it predicts."""
SIZE = (48, 64)

root = Path(sys.argv[1] if len(sys.argv) > 1 else make_dataset(Path(scratch.name, "robot")))
info = json.loads((root / "meta/info.json").read_text())
episodes = pq.read_table(root / "meta/episodes").sort_by("episode_index").to_pylist()
steps = pq.read_table(root / "data").sort_by("index")
episode_of, timestamps = steps["episode_index"].to_numpy(), steps["timestamp"].to_numpy()
states, actions = (np.stack(steps[key].to_numpy()) for key in ("observation.state", "action"))
cameras = {key: each["info"] for key, each in info["features"].items() if each["dtype"] == "video"}
depth_camera = next(key for key in cameras if cameras[key].get("is_depth_map"))
colour_camera = next(key for key in cameras if not cameras[key].get("is_depth_map"))


def path_of(episode, camera):
    place = {name: episode[f"videos/{camera}/{name}"] for name in ("chunk_index", "file_index")}
    return info["video_path"].format(video_key=camera, **place)


paths = sorted({path_of(episode, camera) for episode in episodes for camera in cameras})
videos = dict(zip(paths, VideoSet(paths, root=root), strict=True))


def sample(step, rng):
    episode = episodes[episode_of[step]]
    # Steps beyond the episode's ends repeat its first or last, and never show a neighbour's.
    ends = episode["dataset_from_index"], episode["dataset_to_index"] - 1
    seen, planned = (step + HISTORY).clip(*ends), (step + HORIZON).clip(*ends)

    def clip(camera, **settings):
        # `timestamp` counts from the episode's start, and `times` from the file's.
        times = episode[f"videos/{camera}/from_timestamp"] + timestamps[seen].astype(float)
        return Clip(videos[path_of(episode, camera)], times=times, size=SIZE, **settings)

    return {
        "colour": clip(colour_camera),
        # Averaging depths across an edge would invent points in mid-air.
        "depth": clip(depth_camera, format="gray16", interpolation="nearest"),
        "state": states[step],
        "actions": actions[planned],
    }


def metres(codes):
    """LeRobot stores depth as 12-bit codes, which are by default spaced logarithmically."""
    near, far, shift, is_log = (
        cameras[depth_camera][f"video.{name}"]
        for name in ("depth_min", "depth_max", "shift", "use_log")
    )
    share = codes.float() / 4095
    if is_log:
        return (near + shift) * torch.exp(share * math.log((far + shift) / (near + shift))) - shift
    return near + share * (far - near)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.see = nn.Sequential(
            nn.Conv2d(4 * len(HISTORY), 16, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        )
        self.act = nn.Linear(64 + states.shape[1], len(HORIZON) * actions.shape[1])

    def forward(self, batch):
        """The loss."""
        pictures = torch.cat([batch["colour"], metres(batch["depth"])], 2).flatten(1, 2)
        predicted = self.act(torch.cat([self.see(pictures), batch["state"]], 1))
        return nn.functional.l1_loss(predicted, batch["actions"].flatten(1))


source = ClipSource(range(len(steps)), sample, batch_size=16, shuffle=True, dtype=torch.float32)
torch.manual_seed(0)
model = Policy()
train_with_checkpoints(model, source, Path(sys.argv[2] if len(sys.argv) > 2 else scratch.name))
