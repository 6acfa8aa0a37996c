"""VideoSource on the CPU alone, beside torchcodec's workers and an earlier release.

python benchmarks/make_collections.py FOOTAGE kinetics
EARLIER=FOLDER python benchmarks/no_gpu.py [part of a case's name ...]

FOLDER is a checkout of the release to compare with. Without it, that case is left out.
"""

import os
import subprocess
import sys
from functools import partial

import peers
from harness import DATA, collection, main
from real_data import draw, files, rate_of, video_source

from dali_lifecycle import PipelineManager, VideoSet

WHOLE_FRAMES = """
import sys, time
from dali_lifecycle import PipelineManager, VideoSource

with PipelineManager("cpu") as manager:
    source = VideoSource(sys.argv[1:], frames=16, clip_step=16, batch_size=8)
    loader = manager.add("data", source)
    loader.run(), loader.reset()
    started = time.perf_counter()
    print(round(sum(len(batch["video"]) for batch in loader) / (time.perf_counter() - started)))
"""


def whole_frames(checkout):
    """Every clip of 340x256 video, in order. It is a script, so that any release can run it."""
    paths = collection("256p", 8 * len(os.sched_getaffinity(0)))
    variables = {**os.environ, "XDG_CACHE_HOME": str(DATA / "earlier-cache")}
    command = [sys.executable, "-c", WHOLE_FRAMES, *paths]
    return {"clips/s": int(subprocess.check_output(command, cwd=checkout, env=variables))}


def ours():
    with PipelineManager("cpu") as manager:
        loader = manager.add("data", video_source("kinetics"))
        return {"clips/s": rate_of(batch["video"] for batch in loader)}


def torchcodec():
    videos = VideoSet(files("kinetics"))
    batches = peers.torchcodec_cpu(videos, partial(draw, "kinetics"), device="cpu")
    return {"clips/s": rate_of(batches, 5, 2)}


CASES = {
    "kinetics, VideoSource": ours,
    "kinetics, torchcodec": torchcodec,
    "whole frames": partial(whole_frames, os.path.dirname(os.path.dirname(__file__))),
}
if "EARLIER" in os.environ:
    CASES["whole frames, earlier release"] = partial(whole_frames, os.environ["EARLIER"])

if __name__ == "__main__":
    main(CASES, gpu=False)
