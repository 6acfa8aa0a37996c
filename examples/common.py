"""The data and the model that the examples share."""

import sys
import tempfile

import torch
from torch import nn

from dali_lifecycle import VideoSource
from dali_lifecycle.video.synthetic import make_clips

scratch = tempfile.TemporaryDirectory()


def sources(layout="CTHW"):
    """Training and validation clips from the folder on the command line, or from generated ones.

    Both come from the same videos, to keep the examples short.
    """
    folder = sys.argv[1] if len(sys.argv) > 1 else make_clips(scratch.name, per_class=4)
    clips = {"frames": 8, "stride": 2, "batch_size": 4, "resize": 72, "crop": 64, "layout": layout}
    clips |= {"dtype": torch.float32, "mean": 0.45, "std": 0.225}
    train = VideoSource(folder, shuffle=True, clips_per_video=2, crop_mode="random", **clips)
    return train, VideoSource(folder, **clips)


def small_model(classes):
    return nn.Sequential(
        nn.Conv3d(3, 16, 3, stride=(1, 2, 2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )
