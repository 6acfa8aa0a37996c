"""The index on disk: one SQLite file in the user's cache folder, shared between processes."""

import json
import logging
import os
import sqlite3
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import platformdirs

from .info import Stamp, VideoInfo

VERSION = 1
LOCK_WAIT_SECONDS = 60
_PATHS_A_QUERY = 500
_SCHEMA = """CREATE TABLE IF NOT EXISTS videos (
    path BLOB PRIMARY KEY, size INTEGER, changed_ns INTEGER,
    facts BLOB, keys BLOB, times BLOB, checksum INTEGER) WITHOUT ROWID"""

log = logging.getLogger("dali_lifecycle")
T = TypeVar("T")


def cache_file() -> Path:
    return platformdirs.user_cache_path("dali-lifecycle") / f"index-v{VERSION}.sqlite"


class IndexCache:
    """Never fails: a damaged file is replaced, and one that cannot be used only costs time."""

    def __init__(self) -> None:
        self._file = cache_file()
        self._usable = True

    def load(self, stamps: Mapping[str, Stamp]) -> dict[str, VideoInfo]:
        """The entries of those files that have not changed."""
        return self._attempt(lambda database: _select(database, stamps)) or {}

    def store(self, entries: Iterable[tuple[str, Stamp, VideoInfo]]) -> None:
        rows = []
        for path, stamp, info in entries:
            blobs = json.dumps(info[:-2]).encode(), info.packed_keys, info.packed_times
            rows.append((os.fsencode(path), *stamp, *blobs, zlib.crc32(b"".join(blobs))))
        statement = "INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?, ?, ?, ?)"
        self._attempt(lambda database: database.executemany(statement, rows).rowcount)

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        for last_try in (False, True) if self._usable else ():
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(self._file, LOCK_WAIT_SECONDS)) as database, database:
                    database.execute(_SCHEMA)
                    return work(database)
            except (sqlite3.Error, OSError, UnicodeError) as error:
                if last_try or "locked" in str(error):
                    log.warning("The video index is not cached in %s: %s", self._file, error)
                    self._usable = False
                    break
                with suppress(OSError):
                    self._file.unlink()
        return None


def _select(database: sqlite3.Connection, stamps: Mapping[str, Stamp]) -> dict[str, VideoInfo]:
    found = {}
    paths = list(stamps)
    for start in range(0, len(paths), _PATHS_A_QUERY):
        wanted = {os.fsencode(path): path for path in paths[start : start + _PATHS_A_QUERY]}
        query = f"SELECT * FROM videos WHERE path IN ({','.join('?' * len(wanted))})"
        for key, size, changed_ns, *blobs, checksum in database.execute(query, list(wanted)):
            whole = all(isinstance(blob, bytes) for blob in blobs) and key in wanted
            if not whole or zlib.crc32(b"".join(blobs)) != checksum:
                continue
            if stamps[wanted[key]] == (size, changed_ns):
                facts = [sys.intern(x) if isinstance(x, str) else x for x in json.loads(blobs[0])]
                found[wanted[key]] = VideoInfo._make([*facts, *blobs[1:]])
    return found
