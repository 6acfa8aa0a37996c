"""One VideoSource of each kind, and its batches as plain data."""

# ruff: noqa: C408  # Recipes read as the arguments that they are.

from pathlib import Path

import torch

import dali_lifecycle as dl

from . import pictures
from .samples import SAMPLES

SEED = 7
FILES = [str(SAMPLES / "videos" / name) for name in pictures.VIDEOS]
STEADY, VARIABLE, ROTATED, AVI, TS, SHORT = FILES
ROWS = [(path, number % 4) for number, path in enumerate(FILES)]
BY_FRAMES = [(STEADY, 0, 10, 30), (STEADY, 1, -9, 0), (TS, 2, 5, -5), (VARIABLE, 3, 12, 14)]
BY_SECONDS = [(STEADY, 0, 0.5, 1.2), (VARIABLE, 1, 0.3, 1.1), (AVI, 2, -0.4, 0), (TS, 3, 0, 0.5)]
DEFAULTS = {"videos": ROWS, "frames": 3, "batch_size": 4, "crop": 32}
OF_ADD = ("drop_last", "pad_shards", "transform")


def with_draws(batch, generator):
    return {**batch, "draws": torch.randint(10**6, (2,), generator=generator)}


FIXED = {
    "defaults": dict(videos=[STEADY, VARIABLE, AVI, TS, SHORT], crop=None),
    "stride": dict(stride=4),
    "spread": dict(stride="spread", frames=6),
    "spread, several clips": dict(stride="spread", clips_per_video=2),
    "fps": dict(fps=10, stride=2),
    "fps above the video's": dict(fps=50, frames=6),
    "fps with clip_step": dict(videos=[VARIABLE, AVI, TS], fps=12.5, clip_step=4),
    "clips_per_video": dict(clips_per_video=3, stride=2),
    "clip_step": dict(clip_step=13, stride=2),
    "segments in frames": dict(videos=BY_FRAMES, segments="frames", clips_per_video=2),
    "segments in seconds": dict(videos=BY_SECONDS, segments="seconds", clips_per_video=2),
    "short side": dict(resize=50),
    "short side, no crop": dict(resize=50, crop=None, batch_size=1),
    "stretched": dict(resize=(40, 56), crop=None),
    "odd centre crop": dict(crop=(33, 41)),
    "three crops": dict(resize=48, crop=40, crop_mode="three"),
    "always mirrored": dict(hflip=1.0),
    "rotated": dict(videos=[ROTATED], crop=None, clips_per_video=2),
    "floats, THWC": dict(dtype=torch.float16, layout="THWC"),
    "normalised, CTHW": dict(
        dtype=torch.float32, mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3), layout="CTHW"
    ),
}
"""Every epoch of these is the same."""

SEEDED = {
    "shuffle": dict(shuffle=True, stride=2, clips_per_video=2),
    "shuffle, fixed starts": dict(shuffle=True, random_start=False, clips_per_video=2),
    "shuffle, many clips": dict(shuffle=True, frames=1, clip_step=2, batch_size=16),
    "random starts in order": dict(random_start=True),
    "random spread": dict(shuffle=True, stride="spread", frames=6),
    "random starts at an fps": dict(shuffle=True, fps=10),
    "random starts in segments": dict(videos=BY_FRAMES, segments="frames", shuffle=True),
    "random crop with clip_step": dict(shuffle=True, clip_step=20, crop_mode="random"),
    "random crop in order": dict(crop=(32, 40), crop_mode="random"),
    "random flip in order": dict(hflip=0.5),
    "scale jitter": dict(shuffle=True, resize=range(48, 111), crop_mode="random", hflip=0.5),
    "random_resized": dict(shuffle=True, crop_mode="random_resized", hflip=0.5),
    "random_resized, own bounds": dict(
        resize=64, crop=(32, 40), crop_mode="random_resized", scale=(0.4, 0.9), ratio=(0.5, 2)
    ),
    "random_resized, no box fits": dict(crop_mode="random_resized", scale=(0.9, 1), ratio=(2, 3)),
    "three crops, mirrored": dict(
        videos=[STEADY, ROTATED], shuffle=True, resize=48, crop=40, crop_mode="three", hflip=0.5
    ),
    "rotated, random": dict(
        videos=[ROTATED], shuffle=True, clips_per_video=5, resize=64, crop_mode="random", hflip=0.5
    ),
    "drop_last": dict(videos=ROWS[:5], shuffle=True, clips_per_video=3, drop_last=True),
    "padded shards": dict(videos=ROWS + ROWS[:1], shuffle=True, batch_size=2),
    "unpadded shards": dict(videos=ROWS + ROWS[:1], shuffle=True, batch_size=2, pad_shards=False),
    "unpadded, drop_last": dict(
        videos=ROWS[:5], shuffle=True, batch_size=2, pad_shards=False, drop_last=True
    ),
    "transform": dict(batch_size=1, transform=with_draws),
    "training": dict(
        shuffle=True, clips_per_video=3, batch_size=2, stride=2, resize=range(48, 65),
        crop_mode="random", hflip=0.5, transform=with_draws,
    ),
}  # fmt: skip

RECIPES = {name: {**DEFAULTS, **changes} for name, changes in {**FIXED, **SEEDED}.items()}


def add(manager, name, **changes):
    settings = {**RECIPES[name], **changes}
    options = {key: settings.pop(key) for key in OF_ADD if key in settings}
    return manager.add(name, dl.VideoSource(**settings), **options)


def describe(name, batch):
    """A batch's form, and [index, label, start, valid, frames, edges] for each of its clips."""
    settings = RECIPES[name]
    paths = [row if isinstance(row, str) else row[0] for row in settings["videos"]]
    video, layout = batch["video"].cpu(), settings.get("layout", "TCHW")
    levels = video.permute(0, *(1 + layout.index(axis) for axis in "THWC")).double().numpy()
    if video.is_floating_point():
        levels = 255 * (levels * settings.get("std", 1) + settings.get("mean", 0))
    facts = zip(*(batch[key].tolist() for key in ("index", "label", "start", "valid")), strict=True)
    clips = [
        [*row, *pictures.read(Path(paths[row[0]]).name, clip)]
        for row, clip in zip(facts, levels, strict=True)
    ]
    draws = {"draws": batch["draws"].tolist()} if "transform" in settings else {}
    return {"video": f"{video.dtype} {list(video.shape)}", **draws, "clips": clips}


def one_pass(loader):
    return [describe(loader.name, batch) for batch in loader]


def epochs(name, **settings):
    """This rank's batches: of two epochs if they can differ, and else of one."""
    with dl.PipelineManager(seed=SEED, **settings) as manager:
        loader = add(manager, name)
        return {f"epoch {n}": one_pass(loader) for n in range(2 if name in SEEDED else 1)}
