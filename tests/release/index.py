"""Putting the recorded index, and the videos that it describes, in another place."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from . import pictures
from .samples import SAMPLES

SAMPLE = SAMPLES / "index-v1.sqlite"
PLACE = Path("dali-lifecycle/index-v1.sqlite")
RECORDED_FOLDER = Path("/videos")
CHANGED_NS = 1_700_000_000 * 10**9


def copy_videos(folder, blank=False):
    """Copies with the recorded size and time of change. Blank ones hold only zeros."""
    folder.mkdir(exist_ok=True)
    for name in pictures.VIDEOS:
        data = (SAMPLES / "videos" / name).read_bytes()
        (folder / name).write_bytes(bytes(len(data)) if blank else data)
        os.utime(folder / name, ns=(CHANGED_NS, CHANGED_NS))
    return [str(folder / name) for name in pictures.VIDEOS]


def move(file, old, new):
    """Make an index's entries those of the same files in another folder."""
    renamed = [(os.fsencode(new / name), os.fsencode(old / name)) for name in pictures.VIDEOS]
    with closing(sqlite3.connect(file)) as database, database:
        changed = database.executemany("UPDATE videos SET path = ? WHERE path = ?", renamed)
        assert changed.rowcount == len(renamed)


def install(cache, videos):
    (cache / PLACE).parent.mkdir(parents=True)
    shutil.copyfile(SAMPLE, cache / PLACE)
    move(cache / PLACE, RECORDED_FOLDER, videos)
