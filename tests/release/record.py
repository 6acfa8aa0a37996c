"""Writes a release's samples. It was run once, on the code of release 0.3.0 (commit 03591bf).

    python -m tests.release.record

It is kept to show how they were made, and refuses to replace them. The samples of the earlier
releases came from this file as it was in their day. `record_videos` made the videos of 0.1.0, and
`record_iterators` and `record_video_sets` those parts of 0.2.0.
"""

import json
import os
import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from itertools import accumulate, cycle, islice
from pathlib import Path

import numpy as np
import torch

import dali_lifecycle as dl

from ..clips import encode
from ..support import python
from . import (
    clip_sources,
    factories,
    index,
    iterators,
    media,
    pictures,
    ranks_run,
    recipes,
    states,
    surface,
    trainers,
    video_reader,
    video_sets,
)
from .samples import SAMPLES, VIDEO_FOLDER, like, recorded

RELEASE, EARLIER = "0.3.0", ["0.1.0", "0.2.0"]
FOLDER = SAMPLES[RELEASE]
WIDTH = 100
H264 = {"crf": "11", "bf": "2", "x264-params": "b-adapt=0:aq-mode=0"}
VARIABLE_TICKS = list(islice(accumulate(cycle([1, 1, 3, 1, 2, 5, 1]), initial=0), 26))
ENCODINGS = {
    "steady.mp4": (47, {"options": H264}),
    "variable.mp4": (26, {"options": H264, "ticks": VARIABLE_TICKS}),
    "rotated.mp4": (22, {"options": H264, "rate": 25, "turns": 1, "bt709": True}),
    "mpeg4.avi": (25, {"codec": "mpeg4", "rate": 25}),
    "stream.ts": (31, {"options": H264}),
    "short.mp4": (4, {"options": H264}),
}
# The Trainer's other files hold paths or random generators, and a resume does without them.
CHECKPOINT_FILES = """dali_lifecycle_0.json model.safetensors optimizer.pt scheduler.pt
    trainer_state.json""".split()
PARTS = "core commands estimates plugin readers lightning transformers accelerate".split()


def layout(value, indent="", used=0):
    """JSON in which whatever fits on a line takes one."""
    line, inner = json.dumps(value), indent + " "
    if len(indent) + used + len(line) < WIDTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        items, ends = [layout(item, inner) for item in value], "[]"
    else:
        items = [f'"{key}": {layout(item, inner, len(key) + 4)}' for key, item in value.items()]
        ends = "{}"
    return f"{ends[0]}\n" + ",\n".join(inner + item for item in items) + f"\n{indent}{ends[1]}"


def write(name, value):
    (FOLDER / f"{name}.json").write_text(layout(value) + "\n")


def record_videos():
    for name, (count, settings) in ENCODINGS.items():
        frames = [np.rint(pictures.draw(name, n)).astype(np.uint8) for n in range(count)]
        encode(VIDEO_FOLDER / name, frames, **settings)


def record_index(scratch):
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    paths, sample = index.copy_videos(scratch / "videos"), FOLDER / index.FILES[RELEASE]
    dl.VideoSource(paths, frames=1, batch_size=1)
    shutil.copyfile(index.place(RELEASE, scratch / "cache"), sample)
    index.move(RELEASE, sample, scratch / "videos", index.RECORDED_FOLDER)
    with closing(sqlite3.connect(sample)) as database:
        database.execute("VACUUM")  # The old paths would linger in free space.


def record_names():
    """Those that are new, or have changed since the earlier releases."""
    earlier, names = [recorded(release, "names") for release in EARLIER], {}
    for part in PARTS:
        for name, facts in getattr(surface, part)().items():
            if name.endswith(("Error", "Warning", "SessionReport")):
                facts.pop("parameters", None)  # Users are given these, and do not make them.
            known = [sample.get(part, {}).get(name) for sample in earlier]
            if surface.is_promised(name) and facts not in known:
                names.setdefault(part, {})[name] = facts
    write("names", names)


def record_media():
    media.write()
    python("-m", "dali_lifecycle", "index", media.SHARDS, "--output", media.INDEX)


def record_video_sets():
    write("video-sets", {name: video_sets.describe(name) for name in video_sets.SETS})


def record_video_reader():
    batches = {name: video_reader.by_shard(name) for name in video_reader.READERS}
    write("video-reader", {"batches": batches, "checkpoint": video_reader.stop()})


def record_iterators(arrays):
    found = {
        name: {"epochs": iterators.epochs(name, arrays), "checkpoint": iterators.stop(name, arrays)}
        for name in iterators.ITERATORS
    }
    write("iterators", found)


def record_states(arrays):
    state, follows = states.stop_in_mid_epoch(RELEASE, arrays)
    loaders = {}
    with states.new_manager(RELEASE, arrays) as manager:
        for name in manager:
            manager[name].set_epoch(2)
            manager[name].run()
            loaders[name] = manager[name].state_dict()
    write("states", {"state": state, "loaders": loaders, "follows": follows})


def record_ranks(scratch, arrays):
    (scratch / "ranks").mkdir()
    seen = [rank[RELEASE] for rank in ranks_run.launch(scratch / "ranks", RELEASE)]
    for part, names in seen[0]["batches"].items():
        by_case = {name: [rank["batches"][part][name] for rank in seen] for name in names}
        write(f"three-ranks-{part}", by_case)
    kept = [{key: rank[key] for key in ("state", "follows", "from one rank")} for rank in seen]
    state = states.video_only(RELEASE, seen[0]["state"])
    kept[0]["on one rank"] = states.resume(RELEASE, arrays, state)
    write("three-ranks-states", kept)


def record_trainers(scratch):
    """The checkpoints are new. The batches after them are those of the first release."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(trainers.SEED)
    whole = {"lightning": trainers.under_lightning(save_to=FOLDER / "lightning.ckpt")}
    draws = trainers.global_draws()
    whole["transformers"] = trainers.under_transformers(scratch / "trainer")
    saved = scratch / "trainer" / f"checkpoint-{trainers.SAVED_AFTER}"
    (FOLDER / "transformers").mkdir()
    for name in CHECKPOINT_FILES:
        shutil.copyfile(saved / name, FOLDER / "transformers" / name)
    rest = {name: batches[trainers.SAVED_AFTER :] for name, batches in whole.items()}
    assert rest == like(recorded(EARLIER[0], "trainers"))
    batches = trainers.under_accelerate(save_to=scratch / "accelerate")[trainers.SAVED_AFTER :]
    only_ours = shutil.ignore_patterns("random_states_*")
    shutil.copytree(scratch / "accelerate", FOLDER / "accelerate", ignore=only_ours)
    write("trainers", {"draws after lightning": draws, "accelerate": batches})


def main(scratch):
    FOLDER.mkdir()
    record_index(scratch)
    record_media()
    record_names()
    arrays = factories.write_arrays(Path(tempfile.mkdtemp(dir=scratch)))
    write("recipes", {name: recipes.epochs(name) for name in recipes.NAMES[RELEASE]})
    write("clip-sources", {name: clip_sources.epochs(name) for name in clip_sources.NAMES[RELEASE]})
    write("factories", {name: factories.epochs(name, arrays) for name in factories.NAMES[RELEASE]})
    record_video_reader()
    record_states(arrays)
    record_ranks(scratch, arrays)
    record_trainers(scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
