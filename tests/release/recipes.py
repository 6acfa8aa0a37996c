"""One VideoSource of each kind, and its batches as plain data."""

# ruff: noqa: C408  # Recipes read as the arguments that they are.

import random
from pathlib import Path

import numpy as np
import torch
from nvidia.dali import fn

import dali_lifecycle as dl

from . import pictures
from .samples import VIDEO_FOLDER, exactly

SEED = 7
FILES = [str(VIDEO_FOLDER / name) for name in pictures.VIDEOS]
STEADY, VARIABLE, ROTATED, AVI, TS, SHORT = FILES
ROWS = [(path, number % 4) for number, path in enumerate(FILES)]
BY_FRAMES = [(STEADY, 0, 10, 30), (STEADY, 1, -9, 0), (TS, 2, 5, -5), (VARIABLE, 3, 12, 14)]
BY_SECONDS = [(STEADY, 0, 0.5, 1.2), (VARIABLE, 1, 0.3, 1.1), (AVI, 2, -0.4, 0), (TS, 3, 0, 0.5)]
DEFAULTS = {"videos": ROWS, "frames": 3, "batch_size": 4, "crop": 32}
OF_ADD = ("drop_last", "pad_shards", "transform", "seed", "epoch_size")

WEIGHTS = [5, 0, 1, 2.5, 1, 3]
EXTRAS = ("frames", "times", "mask", "box", "flipped")
TABLE = [
    dict(
        file=path, verb=["walk", "run", "sit"][n % 3], tags=["run;sit", "walk", ""][n % 3],
        listed=[[2], [0, 1]][n % 2], text=f"clip {n}", take=n, score=n / 8, kept=n > 2,
        point=[n, n + 1], notes=["a"] * n,
    )
    for n, path in enumerate(FILES)
]  # fmt: skip
CARRIED = dict(caption="text", take="take", score="score", kept="kept", at="point", notes="notes")


def with_draws(batch, generator):
    return {**batch, "draws": torch.randint(10**6, (2,), generator=generator)}


def crop_and_flip_in_dali(clips):
    """Its draws show in the clips' edges. One operator has a seed of its own."""
    top, left = fn.random.uniform(range=(0, 1)), fn.random.uniform(range=(0, 1), seed=3)
    clips = fn.crop(clips, crop=(32, 32), crop_pos_y=top, crop_pos_x=left)
    return fn.flip(clips, horizontal=fn.random.coin_flip())


def crop_and_flip_in_python(clip):
    """A draw from each global generator shows in the clip's edges."""
    top, left = int(torch.randint(33, ())), np.random.randint(33)
    clip = clip[..., top : top + 32, left : left + 32]
    return clip.flip(-1) if random.random() < 0.5 else clip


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

FIXED_SINCE_0_2 = {
    "extras": dict(fps=10, frames=4, resize=50, extras=EXTRAS),
    "carried columns": dict(videos=TABLE, columns=dict(path="file", label="verb", **CARRIED)),
    "multi_label": dict(videos=TABLE, columns=dict(path="file", label="tags"), multi_label=";"),
    "multi_label of lists": dict(
        videos=TABLE, columns=dict(path="file", label="listed"), multi_label=True
    ),
}

SEEDED_SINCE_0_2 = {
    "weights": dict(weights=WEIGHTS),
    "weights, several clips": dict(
        weights=WEIGHTS, shuffle=True, clips_per_video=3, batch_size=2, crop_mode="random"
    ),
    "random extras": dict(shuffle=True, crop_mode="random_resized", hflip=0.5, extras=EXTRAS),
    "augment": dict(crop=64, augment=crop_and_flip_in_dali),
    "per_clip": dict(crop=64, transform=dl.per_clip(crop_and_flip_in_python)),
    "own seed": dict(shuffle=True, crop_mode="random", transform=with_draws, seed=21),
}

SEEDED_SINCE_0_3 = {
    "epoch_size": dict(shuffle=True, batch_size=2, crop_mode="random", epoch_size=5),
    "epoch_size in order": dict(epoch_size=4),
    "epoch_size above the data's": dict(videos=ROWS[:3], shuffle=True, epoch_size=7),
    "epoch_size, drop_last": dict(shuffle=True, clips_per_video=2, epoch_size=5, drop_last=True),
    "epoch_size, weights": dict(weights=WEIGHTS, epoch_size=4),
}

NAMES = {
    "0.1.0": [*FIXED, *SEEDED],
    "0.2.0": [*FIXED_SINCE_0_2, *SEEDED_SINCE_0_2],
    "0.3.0": [*SEEDED_SINCE_0_3],
}
ALL_SEEDED = SEEDED | SEEDED_SINCE_0_2 | SEEDED_SINCE_0_3
RECIPES = {
    name: {**DEFAULTS, **changes}
    for name, changes in (FIXED | FIXED_SINCE_0_2 | ALL_SEEDED).items()
}


def add(manager, name, **changes):
    settings = {**RECIPES[name], **changes}
    options = {key: settings.pop(key) for key in OF_ADD if key in settings}
    return manager.add(name, dl.VideoSource(**settings), **options)


def describe(name, batch):
    """A batch's form, and [index, label, start, valid, frames, edges] for each of its clips."""
    settings = RECIPES[name]
    video, rows = batch["video"], settings["videos"]
    levels = pictures.levels(video, settings)
    facts = zip(*(batch[key].tolist() for key in ("index", "label", "start", "valid")), strict=True)
    clips = [
        [*row, *pictures.read(_file_name(rows[row[0]]), clip)]
        for row, clip in zip(facts, levels, strict=True)
    ]
    draws = {"draws": batch["draws"].tolist()} if settings.get("transform") is with_draws else {}
    asked = [*settings.get("extras", ()), *settings.get("columns", ())]
    further = {key: exactly(batch[key]) for key in asked if key != "path"}
    return {"video": f"{video.dtype} {list(video.shape)}", **draws, **further, "clips": clips}


def _file_name(row):
    path = row["file"] if isinstance(row, dict) else row if isinstance(row, str) else row[0]
    return Path(path).name


def one_pass(loader):
    return [describe(loader.name, batch) for batch in loader]


def epochs(name, **settings):
    """This rank's batches: of two epochs if they can differ, and else of one."""
    count = 2 if name in ALL_SEEDED else 1
    with dl.PipelineManager(seed=SEED, **settings) as manager:
        loader = add(manager, name)
        return {f"epoch {n}": one_pass(loader) for n in range(count)}
