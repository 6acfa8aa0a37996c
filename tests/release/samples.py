"""Where the samples lie, and comparing with them."""

import json
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "samples" / "release-0.1.0"

EDGE_TOLERANCE = 0.45
"""In a video's own pixels. A crop that is one pixel off moves by 0.87 of these or more."""


def recorded(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


def like(sample):
    """Equal to what repeats a sample: exactly, but for the measured edges of clips."""
    if isinstance(sample, dict):
        return {key: like(value) for key, value in sample.items()}
    if isinstance(sample, list):
        return [like(value) for value in sample]
    # Edges are the only floats.
    return pytest.approx(sample, abs=EDGE_TOLERANCE) if isinstance(sample, float) else sample
