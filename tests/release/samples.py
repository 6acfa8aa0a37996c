"""Where the samples lie, and comparing with them."""

import json
from pathlib import Path

import pytest
import torch

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
SAMPLES = {it: Path(__file__).parents[1] / "samples" / f"release-{it}" for it in RELEASES}
VIDEO_FOLDER = SAMPLES["0.1.0"] / "videos"
MEDIA_FOLDER = SAMPLES["0.3.0"] / "media"

EDGE_TOLERANCE = 0.45
"""In a video's own pixels. A crop that is one pixel off moves by 0.87 of these or more."""


def recorded(release, name):
    return json.loads((SAMPLES[release] / f"{name}.json").read_text())


def pairs(names):
    """Each release with each of its names, for `parametrize`."""
    return [(release, name) for release, listed in names.items() for name in listed]


def exactly(value):
    """A part of a batch as plain data. Tensors become text, which `like` compares exactly."""
    if isinstance(value, dict):
        return {key: exactly(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [exactly(part) for part in value]
    if not isinstance(value, torch.Tensor):
        return value
    numbers = value.double().round(decimals=3) if value.is_floating_point() else value
    return f"{value.dtype} {numbers.tolist()}"


def like(sample):
    """Equal to what repeats a sample: exactly, but for the measured edges of clips."""
    if isinstance(sample, dict):
        return {key: like(value) for key, value in sample.items()}
    if isinstance(sample, list):
        return [like(value) for value in sample]
    # The only floats are edges, and the milliseconds of sounds.
    return pytest.approx(sample, abs=EDGE_TOLERANCE) if isinstance(sample, float) else sample
