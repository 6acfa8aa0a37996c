"""`dali-lifecycle bench`."""

import resource
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from operator import attrgetter
from statistics import fmean
from typing import Any

import torch

from .._core.sizes import format_size
from ..loader import Loader
from ..manager import PipelineManager
from ..video.decoding.capabilities import query_card
from ..video.index.video import Video
from ..video.index.videoset import VideoSet, infos_of
from ..video.planning.runs import plan_runs
from ..video.reading.files import VideoFiles
from ..video.scanning.info import count_kinds
from ..video.source import VideoSource
from .diagnosis import Measured, diagnose, frames_with_close_keys

CLIPS_EXAMINED = 64
"""They warm the loader up, and show how far clips lie from key frames."""
LONG_EPOCH = 10**9
"""The run stays within one epoch, however few the videos."""


def run(
    videos: str, seconds: float, budget: str | None, listing: dict[str, Any], clips: dict[str, Any]
) -> None:
    """`listing` has `VideoSet`'s arguments, and `clips` the other ones of `VideoSource`."""
    found = VideoSet(videos, skip_bad=True, **listing)
    clips = {**clips, "dtype": getattr(torch, clips["dtype"]), "skip_bad": True}
    source = VideoSource(found, **clips)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    with PipelineManager(device, memory_budget=budget) as manager:
        trial = VideoSource(found, extras=["frames"], **clips)
        examined = _clips_of(manager.add("bench", trial, epoch_size=CLIPS_EXAMINED), found)
        manager.remove("bench")
        manager.add("bench", source, epoch_size=LONG_EPOCH)
        with manager.session("bench") as loader:
            shape = _drain(loader, seconds)
        report = manager.reports[-1]

    shares = {stage: busy / report.seconds for stage, busy in report.busy_seconds.items()}
    decoded, with_close_keys = _decoding_costs(examined) if examined else (0.0, 0.0)
    if not source.shuffle:  # A clip may then go on from the one before, and need no key frame.
        decoded = min(decoded, sum(len(video.segment) for video in found) / len(source))
    verdict = diagnose(Measured(shares, _cpu_reasons(found, device), decoded, with_close_keys))

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    host = format_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    gpu = "" if report.peak_bytes is None else f"{format_size(report.peak_bytes)} on the GPU, "
    print(f"{len(found)} video{'s' * (len(found) > 1)}, in batches of {shape}, on {where}.")
    print(f"  {'clips a second':<17}{report.batches * shape[0] / report.seconds:.1f}")
    print(f"  {'peak memory':<17}{gpu}{host} in the process")
    for stage, share in shares.items():
        # Reading adds up several sets of threads, so it can pass the whole time.
        print(f"  {stage:<17}{min(share, 1):.0%} busy")
    print(f"Limit: {verdict.limit}.")
    print(textwrap.fill(verdict.advice, 88))


def _clips_of(loader: Loader, videos: VideoSet) -> list[tuple[Video, list[int]]]:
    """Each undamaged clip's video, and its different frames in rising order."""
    rows = [
        (row, sorted(set(frames)))
        for batch in loader
        for row, frames, valid in zip(
            *(batch[key].tolist() for key in ("index", "frames", "valid")), strict=True
        )
        if valid
    ]
    wanted = {row for row, _ in rows}
    by_row = {video.row: video for video in videos if video.row in wanted}
    return [(by_row[row], frames) for row, frames in rows]


def _drain(loader: Loader, seconds: float) -> tuple[int, ...]:
    """Take batches as fast as they come. Returns their shape."""
    end = time.perf_counter() + seconds
    batches = iter(loader)
    shape = tuple(next(batches)["video"].shape)
    while time.perf_counter() < end:
        next(batches)
    return shape


def _decoding_costs(clips: Sequence[tuple[Video, list[int]]]) -> tuple[float, float]:
    """The frames that an average clip decodes: as the videos are, and with close key frames."""
    with closing(VideoFiles()) as files:
        runs = [plan_runs(files.use(video, attrgetter("table")), frames) for video, frames in clips]
    decoded = sum(len(run.packets) for each in runs for run in each) / len(clips)
    return decoded, fmean(frames_with_close_keys(frames) for _, frames in clips)


def _cpu_reasons(videos: VideoSet, device: torch.device) -> Counter[str]:
    card = query_card(device)
    reasons: Counter[str] = Counter()
    for kind, count in count_kinds(infos_of(videos)).items():
        reasons[card.cpu_reason(kind)] += count
    del reasons[""]
    return reasons
