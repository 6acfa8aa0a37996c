"""From what `bench` measured to what limits a loader. These are pure functions."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

BUSY = 0.5
"""A stage with a smaller share of the time is no limit."""
AS_BUSY = 0.8
"""CPU threads help the GPU's decoders, so these are the limit even where they trail a little."""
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
    return Verdict("the CPU route", _cpu_advice(stage, measured.cpu_reasons))


def _cpu_advice(stage: str, reasons: Mapping[str, int]) -> str:
    ranked = sorted(reasons.items(), key=lambda entry: -entry[1])
    why = ", ".join(f"{reason} ({count})" for reason, count in ranked)
    advice = (
        f"Videos that the CPU must decode: {why}."
        if reasons
        else "The memory_budget has no room for a decoder on the GPU. Raise it."
    )
    if stage == "Python decoding":
        advice += " They are decoded in Python; `dali-lifecycle doctor` checks the compiled core."
    return (
        f"{advice} Give the process more cores, or use a GPU with videos that are encoded as "
        "H.264 in yuv420p, near the size that you train on."
    )
