"""Putting a recorded index, and the videos that it describes, in another place."""

import os
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

from . import pictures
from .samples import SAMPLES, VIDEO_FOLDER

FILES = {"0.1.0": "index-v1.sqlite", "0.2.0": "index-v2.sqlite", "0.3.0": "index-v3.sqlite"}
TABLES = {"0.1.0": ["videos"], "0.2.0": ["videos", "details"], "0.3.0": ["videos", "details"]}
RECORDED_FOLDER = Path("/videos")
CHANGED_NS = 1_700_000_000 * 10**9


def copy_videos(folder, blank=False):
    """Copies with the recorded size and time of change. Blank ones hold only zeros."""
    folder.mkdir(exist_ok=True)
    for name in pictures.VIDEOS:
        data = (VIDEO_FOLDER / name).read_bytes()
        (folder / name).write_bytes(bytes(len(data)) if blank else data)
        os.utime(folder / name, ns=(CHANGED_NS, CHANGED_NS))
    return [str(folder / name) for name in pictures.VIDEOS]


def move(release, file, old, new):
    """Make an index's entries those of the same files in another folder."""
    renamed = [(os.fsencode(new / name), os.fsencode(old / name)) for name in pictures.VIDEOS]
    with closing(sqlite3.connect(file)) as database, database:
        for table in TABLES[release]:
            changed = database.executemany(f"UPDATE {table} SET path = ? WHERE path = ?", renamed)
            assert changed.rowcount == len(renamed)
        if release == "0.3.0":  # Its checksums cover the paths.
            database.create_function("crc", 2, lambda path, facts: zlib.crc32(path + facts))
            database.execute("UPDATE videos SET checksum = crc(path, facts)")


def place(release, cache):
    return cache / "dali-lifecycle" / FILES[release]


def install(release, cache, videos):
    file = place(release, cache)
    file.parent.mkdir(parents=True)
    shutil.copyfile(SAMPLES[release] / FILES[release], file)
    move(release, file, RECORDED_FOLDER, videos)
