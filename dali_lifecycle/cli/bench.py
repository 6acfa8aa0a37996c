"""`dali-lifecycle bench`: it measures a loader, and says what limits it."""

import bisect
import itertools
import resource
import textwrap
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

import torch

from .._core.sizes import format_size
from ..loader import Loader
from ..manager import PipelineManager
from ..video.decoding.capabilities import query_card
from ..video.engine.files import VideoFiles
from ..video.index.video import Video
from ..video.index.videoset import VideoSet, infos_of
from ..video.planning.runs import plan_runs
from ..video.scanning.info import count_kinds
from ..video.source import VideoSource

CLIPS_EXAMINED = 64
"""They warm the loader up, and show how far clips lie from key frames."""
LONG_EPOCH = 10**9
"""The run stays within one epoch, however few the videos."""
BUSY = 0.5
"""A stage with a smaller share of the time is no limit."""
AS_BUSY = 0.8
"""The GPU's decoders are the limit if they are this nearly as busy as the CPU's threads."""
CLOSE_KEYS = 30
"""The distance between key frames that the advice names."""
WORTH_ENCODING = 2
"""Key frames are blamed if closer ones would cut the decoding by this factor."""


@dataclass(frozen=True)
class Measured:
    shares: Mapping[str, float]
    """For each stage of `SessionReport.busy_seconds`, its share of the session."""
    cpu_reasons: Mapping[str, int] = field(default_factory=dict)
    """The videos that only the CPU can decode, counted by the reason."""
    decoded_frames: float = 0.0
    """For an average clip."""
    frames_with_close_keys: float = 0.0
    """The same, if key frames were `CLOSE_KEYS` apart."""


class Verdict(NamedTuple):
    limit: str
    advice: str


def run(
    videos: str, seconds: float, memory_budget: str | None, listing: dict[str, Any], **clips: Any
) -> bool:
    """`clips` are arguments of `VideoSource`, as the command line gives them."""
    clips["stride"] = int(clips["stride"]) if clips["stride"].isdecimal() else clips["stride"]
    clips["resize"], clips["crop"] = clips["resize"] or None, clips["crop"] or None
    clips["dtype"] = getattr(torch, clips["dtype"])
    found = VideoSet(videos, skip_bad=True, **listing)
    verdict = diagnose(measure(found, seconds, memory_budget, **clips))
    print(f"Limit: {verdict.limit}.")
    print(textwrap.fill(verdict.advice, 88))
    return True


def measure(found: VideoSet, seconds: float, budget: str | None, **clips: Any) -> Measured:
    """Take batches as fast as they come, and print the figures."""
    source = VideoSource(found, skip_bad=True, **clips)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    with PipelineManager(device, memory_budget=budget) as manager:
        trial = VideoSource(found, extras=["frames"], skip_bad=True, **clips)
        examined = _clips_of(manager.add("bench", trial, epoch_size=CLIPS_EXAMINED), found)
        manager.remove("bench")
        manager.add("bench", source, epoch_size=LONG_EPOCH)
        with manager.session("bench") as loader:
            end, batches = time.perf_counter() + seconds, iter(loader)
            shape = tuple(next(batches)["video"].shape)
            while time.perf_counter() < end:
                next(batches)
        report = manager.reports[-1]

    shares = {stage: busy / report.seconds for stage, busy in report.busy_seconds.items()}
    decoded, with_close_keys = _decoding_costs(examined) if examined else (0.0, 0.0)
    if not clips.get("shuffle"):  # A clip may then follow the one before without a key frame.
        decoded = min(decoded, sum(len(video.segment) for video in found) / len(source))

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    host = format_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    gpu = "" if report.peak_bytes is None else f"{format_size(report.peak_bytes)} on the GPU, "
    print(f"{len(found)} video{'s' * (len(found) > 1)}, in batches of {shape}, on {where}.")
    print(f"  {'clips a second':<17}{report.batches * shape[0] / report.seconds:.1f}")
    print(f"  {'peak memory':<17}{gpu}{host} in the process")
    for stage, share in shares.items():
        # Reading adds up several sets of threads, so it can pass the whole time.
        print(f"  {stage:<17}{min(share, 1):.0%} busy")
    card, reasons = query_card(device), Counter[str]()
    for kind, count in count_kinds(infos_of(found)).items():
        reasons[card.cpu_reason(kind)] += count
    del reasons[""]
    return Measured(shares, reasons, decoded, with_close_keys)


def _clips_of(loader: Loader, videos: VideoSet) -> list[tuple[Video, list[int]]]:
    """Each undamaged clip's video, and its different frames in rising order."""
    keys = "index", "frames", "valid"
    return [
        (videos[bisect.bisect_left(videos, row, key=attrgetter("row"))], sorted(set(frames)))
        for batch in loader
        for row, frames, valid in zip(*(batch[key].tolist() for key in keys), strict=True)
        if valid
    ]


def _decoding_costs(clips: Sequence[tuple[Video, list[int]]]) -> tuple[float, float]:
    """The frames that an average clip decodes: as the videos are, and with close key frames."""
    with closing(VideoFiles()) as files:
        runs = [plan_runs(files.use(video, attrgetter("table")), frames) for video, frames in clips]
    decoded = sum(len(run.packets) for each in runs for run in each) / len(clips)
    return decoded, fmean(frames_with_close_keys(frames) for _, frames in clips)


def frames_with_close_keys(frames: Sequence[int]) -> float:
    """A frame is reached from the one before it or from a key frame, whichever is nearer."""
    from_key = (CLOSE_KEYS + 1) / 2
    return from_key + sum(min(b - a, from_key) for a, b in itertools.pairwise(frames))


def diagnose(measured: Measured) -> Verdict:
    """The busiest stage is the limit. If it decodes mostly unwanted frames, the key frames are."""
    shares = measured.shares
    stage = max(shares, key=shares.__getitem__, default=None)
    if stage is None or shares[stage] < BUSY:
        return Verdict(
            "no single stage",
            "Too few clips are under way to keep any stage busy, or other programs take the "
            "cores. Raise any memory_budget, or try another batch size.",
        )
    if stage == "reading":
        return Verdict(
            "reading",
            "The decoders wait for the disk or the server. Move the videos to a local SSD or a "
            "nearer store, or encode them smaller.",
        )
    if not stage.endswith("decoding"):
        return Verdict(
            stage,
            "Python's work for each clip takes longer than decoding it. Take more frames in each "
            "clip, or larger batches.",
        )
    if measured.decoded_frames >= WORTH_ENCODING * measured.frames_with_close_keys > 0:
        return Verdict(
            "key frames that lie far apart",
            f"A clip takes the decoding of {measured.decoded_frames:.0f} frames. With a key frame "
            f"every {CLOSE_KEYS} it would take about {measured.frames_with_close_keys:.0f}. Encode "
            f"the videos again with `ffmpeg -g {CLOSE_KEYS}`.",
        )
    on_gpu = shares.get("GPU decoding", 0)
    only_helps = stage == "CPU decoding" and not measured.cpu_reasons
    if on_gpu >= AS_BUSY * shares[stage] or (on_gpu and only_helps):
        return Verdict(
            "the decoder engines",
            "Their pace depends on the pixels that they decode. Encode the videos again near the "
            "size that you train on, or give the process more cores, whose threads help.",
        )
    ranked = Counter(measured.cpu_reasons).most_common()
    advice = "The memory_budget has no room for a decoder on the GPU. Raise it."
    if why := ", ".join(f"{reason} ({count})" for reason, count in ranked):
        advice = f"Videos that the CPU must decode: {why}."
    if stage == "Python decoding":
        advice += " They are decoded in Python; `dali-lifecycle doctor` checks the compiled core."
    return Verdict(
        "the CPU route",
        f"{advice} Give the process more cores, or use a GPU with videos that are encoded as "
        "H.264 in yuv420p, near the size that you train on.",
    )
