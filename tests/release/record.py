"""Writes the samples. It was run once, on the code of release 0.1.0 (commit bdb3f85).

    python -m tests.release.record

It is kept to show how they were made, and refuses to replace them.
"""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from itertools import accumulate, cycle, islice
from pathlib import Path

import numpy as np

import dali_lifecycle as dl

from ..clips import encode
from . import factories, index, pictures, ranks_run, recipes, states, surface, trainers
from .samples import SAMPLES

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
    (SAMPLES / f"{name}.json").write_text(layout(value) + "\n")


def record_videos():
    for name, (count, settings) in ENCODINGS.items():
        frames = [np.rint(pictures.draw(name, n)).astype(np.uint8) for n in range(count)]
        encode(SAMPLES / "videos" / name, frames, **settings)


def record_index(scratch):
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    paths = index.copy_videos(scratch / "videos")
    dl.VideoSource(paths, frames=1, batch_size=1)
    shutil.copyfile(scratch / "cache" / index.PLACE, index.SAMPLE)
    index.move(index.SAMPLE, scratch / "videos", index.RECORDED_FOLDER)
    with closing(sqlite3.connect(index.SAMPLE)) as database:
        database.execute("VACUUM")  # The old paths would linger in free space.


def record_states(arrays):
    state, follows = states.stop_in_mid_epoch(arrays)
    loaders = {}
    with states.new_manager(arrays) as manager:
        for name in manager:
            manager[name].set_epoch(2)
            manager[name].run()
            loaders[name] = manager[name].state_dict()
    write("states", {"state": state, "loaders": loaders, "follows": follows})


def record_ranks(scratch, arrays):
    (scratch / "ranks").mkdir()
    seen = ranks_run.launch(scratch / "ranks", "--record")
    for part in ("recipes", "factories"):
        by_case = {name: [rank[part][name] for rank in seen] for name in seen[0][part]}
        write(f"three-ranks-{part}", by_case)
    kept = [{key: rank[key] for key in ("state", "follows", "from one rank")} for rank in seen]
    kept[0]["on one rank"] = states.resume(arrays, states.video_only(seen[0]["state"]))
    write("three-ranks-states", kept)


def record_trainers(scratch):
    whole = {
        "lightning": trainers.under_lightning(save_to=SAMPLES / "lightning.ckpt"),
        "transformers": trainers.under_transformers(scratch / "trainer"),
    }
    saved = scratch / "trainer" / f"checkpoint-{trainers.SAVED_AFTER}"
    (SAMPLES / "transformers").mkdir()
    for name in CHECKPOINT_FILES:
        shutil.copyfile(saved / name, SAMPLES / "transformers" / name)
    write("trainers", {name: batches[trainers.SAVED_AFTER :] for name, batches in whole.items()})


def main(scratch):
    SAMPLES.mkdir()
    record_videos()
    record_index(scratch)
    parts = (surface.core, surface.commands, surface.lightning, surface.transformers)
    write("names", {part.__name__: part() for part in parts})
    arrays = factories.write_arrays(Path(tempfile.mkdtemp(dir=scratch)))
    write("recipes", {name: recipes.epochs(name) for name in recipes.RECIPES})
    write("factories", {name: factories.epochs(name, arrays) for name in factories.NAMES})
    record_states(arrays)
    record_ranks(scratch, arrays)
    record_trainers(scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
