"""Reading a long group of frames in order from a server."""

import os
import re

import numpy as np
import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import config

from .. import clips

FRAMES = 1200


@pytest.mark.parametrize(("clip_step", "most_times"), [(20, 3), (10, 8)])
def test_the_bytes_do_not_grow_after_a_lone_key_frame(
    web, site, monkeypatch, clip_step, most_times
):
    monkeypatch.setattr(config, "AHEAD_BYTES", 1)
    path = clips.write(site / "a.mp4", 0, FRAMES, options={"g": "9999"})
    settings = {"frames": 20, "clip_step": clip_step, "batch_size": 2, "decoders": 3}
    source = dl.VideoSource(f"{web.url}/a.mp4", **settings)
    web.requests.clear()
    with dl.PipelineManager("cpu") as manager:
        found = [clips.numbers(c) for batch in manager.add("data", source) for c in batch["video"]]
    starts = np.arange(0, FRAMES - 19, clip_step)
    assert found[: len(starts)] == ((starts[:, None] + np.arange(20)) % 256).tolist()
    ranges = [list(map(int, re.findall(r"\d+", asked))) for _, asked, _ in web.requests if asked]
    assert sum(last + 1 - first for first, last in ranges) < most_times * os.path.getsize(path)
