"""One ClipSource of each kind, and its batches as plain data."""

# ruff: noqa: C408  # Sources read as the arguments that they are.

from pathlib import Path

import torch

import dali_lifecycle as dl

from . import media, pictures, recipes
from .samples import exactly

SIZE = (32, 40)


def facts(video, rng):
    """Every sample has these. `file` says which video its clips are to be read as."""
    file = video.columns.get("shows", Path(video.path).name)
    return {"file": file, "draw": int(rng.integers(10**6))}


def by_frames(video, rng):
    frames = [video.frames - 1, 0, 0, 2]
    return {**facts(video, rng), "clips": dl.Clip(video, frames, size=SIZE)}


def by_times(video, rng):
    times = [0, 1 / video.fps, 0.4 * video.seconds, video.seconds - 0.001]
    return {**facts(video, rng), "clips": dl.Clip(video, times=times, box=(9, 20, 33, 41))}


def whole(video, rng):
    return {**facts(video, rng), "clips": dl.Clip(video)}


def random_view(video, rng):
    frames = rng.integers(video.frames, size=2)
    box = (*rng.uniform(0, 30, 2), *rng.uniform(40, 60, 2))
    clip = dl.Clip(video, frames, box=box, size=SIZE, hflip=rng.random() < 0.5)
    return {**facts(video, rng), "clips": clip}


def nested(video, rng):
    """Two views that `augment` and `per_clip` can crop, and other values to collate."""
    views = [dl.Clip(video, [frame], box=(8, 16, 64, 64)) for frame in (1, 3)]
    about = {"label": video.label, "pair": [video.row, video.fps]}
    return {**facts(video, rng), "clips": {"views": views}, "about": about}


def with_sound(video, rng):
    first = int(rng.integers(20))
    start = video.time_of(first)
    sounds = [dl.Audio(video, start, 0.25), dl.Audio(video, start, 2, rate=media.RATE, channels=2)]
    clip = dl.Clip(video, [first], size=SIZE)
    return {**facts(video, rng), "clips": clip, "sounds": sounds, "has_audio": video.has_audio}


def with_times(video, rng):
    return {**whole(video, rng), "last": torch.tensor(video.time_of(video.frames - 1))}


def stored_values(video, rng):
    form = "gray16" if video.path == media.DEPTH else "gray"
    halved = dl.Clip(video, [0], size=(2, 3), format=form, interpolation="nearest")
    return {"whole": dl.Clip(video, [0], format=form), "halved": halved}


def with_label(video, rng):
    return {**random_view(video, rng), "label": video.label, "row": video.row}


def own_shape(video, rng):
    frames = range(rng.integers(1, 4))
    return {**facts(video, rng), "clips": dl.Clip(video, frames, size=(32, rng.integers(32, 48)))}


def as_lists(samples):
    return {key: [sample[key] for sample in samples] for key in samples[0]}


DEFAULTS = dict(videos=recipes.ROWS, sample=random_view, batch_size=4)
FLOATS = dict(dtype=torch.float32, mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3), layout="CTHW")
MANY = recipes.ROWS * 3 + recipes.ROWS[:2]
CHANGES = {
    "frames": dict(sample=by_frames),
    "times, normalised": dict(sample=by_times, **FLOATS),
    "a whole segment": dict(
        videos=[(recipes.ROTATED, 0, 5, 8)] * 3, segments="frames", sample=whole
    ),
    "shuffled": dict(videos=MANY[:7], shuffle=True),
    "weighted": dict(weights=recipes.WEIGHTS),
    "buckets in order": dict(videos=MANY[:9], bucket=lambda video: video.fps > 27, batch_size=2),
    "buckets": dict(videos=MANY, bucket=lambda video: video.label % 3, shuffle=True, batch_size=2),
    "weighted buckets, drop_last": dict(
        videos=MANY[:12], weights=recipes.WEIGHTS * 2, bucket=lambda video: video.label % 2,
        batch_size=2, drop_last=True,
    ),
    "augmented views": dict(
        videos=recipes.ROWS[:3], sample=nested, augment=recipes.crop_and_flip_in_dali
    ),
    "per_clip on views": dict(
        videos=recipes.ROWS[:3], sample=nested,
        transform=dl.per_clip(recipes.crop_and_flip_in_python, key=("clips", "views")),
    ),
}  # fmt: skip
SHOWING = dict(columns=dict(path="path", shows="shows"))
SHARDS = dict(videos=media.SHARDS, columns=dict(label="cls", shows="txt"), sample=with_label)
BY_LABEL = dict(videos=MANY[:14], bucket=lambda video: video.label % 2, shuffle=True)
CHANGES_SINCE_0_3 = {
    "sound": dict(
        videos=media.rows(media.SOUND, recipes.STEADY, media.SOUND), sample=with_sound, **SHOWING
    ),
    "images": dict(videos=media.rows(*media.STILLS), sample=whole, shuffle=True, **SHOWING),
    "a folder of frames": dict(
        videos=media.rows(media.FRAMES), sample=with_times, folder_fps=8, **SHOWING
    ),
    "depth": dict(videos=[media.DEPTH], sample=stored_values),
    "a mask": dict(videos=[media.MASK], sample=stored_values),
    "shards": dict(**SHARDS, shuffle=True),
    "shards with their index file": dict(**SHARDS, index=media.INDEX),
    "batch sizes by bucket": dict(**BY_LABEL, batch_size={0: 3, 1: 1}),
    "batch sizes by a function": dict(**BY_LABEL, batch_size=lambda key: 2 + key, drop_last=True),
    "buckets with epoch_size": dict(**BY_LABEL, batch_size={0: 2, 1: 1}, epoch_size=7),
    "weighted buckets with epoch_size": dict(
        weights=recipes.WEIGHTS, bucket=lambda video: video.label % 2, batch_size=2, epoch_size=7
    ),
    "collate": dict(videos=recipes.ROWS[:4], sample=own_shape, shuffle=True, collate=as_lists),
}  # fmt: skip
SOURCES = {name: {**DEFAULTS, **changes} for name, changes in (CHANGES | CHANGES_SINCE_0_3).items()}
NAMES = {"0.1.0": [], "0.2.0": list(CHANGES), "0.3.0": list(CHANGES_SINCE_0_3)}
OF_SET = ("videos", "segments", "columns", "folder_fps", "index")


def add(manager, name):
    settings = dict(SOURCES[name])
    options = {key: settings.pop(key) for key in recipes.OF_ADD if key in settings}
    videos = dl.VideoSet(**{key: settings.pop(key) for key in OF_SET if key in settings})
    return manager.add(name, dl.ClipSource(videos, **settings), **options)


def describe(name, batch):
    """A batch, with its form and each clip's [frames, edges] in the place of pixels."""

    def read(part, files=None):
        if isinstance(part, dict):
            return {key: read(value) for key, value in part.items()}
        if isinstance(part, list):
            return [read(value) for value in part]
        clips = zip(files or batch["file"], pictures.levels(part, SOURCES[name]), strict=True)
        return [f"{part.dtype} {list(part.shape)}", *(list(pictures.read(*it)) for it in clips)]

    def read_each(clips):
        pairs = zip(batch["file"], clips, strict=True)
        return [read(clip[None], [file]) for file, clip in pairs]

    readers = {
        "clips": read_each if "collate" in SOURCES[name] else read,
        "sounds": lambda sounds: [media.read_sound(sound) for sound in sounds],
    }
    return {key: readers.get(key, exactly)(part) for key, part in batch.items()}


def epochs(name):
    """This rank's batches of two epochs."""
    with dl.PipelineManager(seed=recipes.SEED) as manager:
        loader = add(manager, name)
        return {f"epoch {n}": [describe(name, batch) for batch in loader] for n in range(2)}
