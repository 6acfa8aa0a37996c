"""The index on disk: one SQLite file in the user's cache folder, shared between processes."""

import functools
import itertools
import json
import logging
import os
import sqlite3
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from .info import Stamp, VideoInfo
from .released import convert_facts
from .scan import Scan

VERSION = 3
LOCK_WAIT_SECONDS = 60
CLAIM_SECONDS = 20
"""After so long without a sign of life, another process takes a claimed file over."""
_LOCK_POLL_SECONDS = 0.2
_PATHS_A_QUERY = 500
_SCHEMA = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS videos (
        path BLOB PRIMARY KEY, size INTEGER, changed_ns INTEGER, facts BLOB, checksum INTEGER
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS details (
        path BLOB PRIMARY KEY, size INTEGER, changed_ns INTEGER, times BLOB, packets BLOB);
    CREATE TABLE IF NOT EXISTS claims (
        path BLOB PRIMARY KEY, owner TEXT, until REAL) WITHOUT ROWID;
"""

log = logging.getLogger("dali_lifecycle")
T = TypeVar("T")
_Row = tuple[str, tuple[int, int], tuple[Any, ...]]
"""The path, the stamp and the other columns."""


def cache_file(version: int = VERSION) -> Path:
    return platformdirs.user_cache_path("dali-lifecycle") / f"index-v{version}.sqlite"


class IndexCache:
    """Never fails: a damaged file is replaced, and one that cannot be used only costs time.

    Threads may share it. It keeps the file open until `close`.
    """

    def __init__(self) -> None:
        self._file = cache_file()
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._owner = os.urandom(8).hex()
        self.writable = True
        self._warned = self._given_up = False

    def give_up(self) -> None:
        """End any thread's wait for a lock, and use the file no more."""
        self._given_up = True

    def close(self) -> None:
        self.give_up()
        with self._lock:
            self._disconnect()

    def load(self, stamps: Mapping[str, Stamp]) -> dict[str, VideoInfo]:
        """The facts of those files that have not changed."""
        found: dict[str, VideoInfo] = {}
        # Sorted, each query stays within a few pages of the file.
        for paths in _in_queries(sorted(stamps)):
            rows = self._rows("videos", "facts, checksum", paths)
            current = {
                path: facts
                for path, stamp, (facts, checksum) in rows
                if stamp == stamps[path] and _is_whole(checksum, facts)
            }
            parsed = json.loads(b"[%b]" % b",".join(current.values()))
            found.update(zip(current, _infos(parsed), strict=True))
        return found

    def load_released(self, stamps: Mapping[str, Stamp]) -> Iterator[tuple[str, Scan]]:
        """The entries that an index of version 1 or 2 has. They lack their tables of packets."""
        for version, table, columns in (
            (1, "videos", "facts, keys, times, checksum"),
            (2, "videos JOIN details USING (path, size, changed_ns)", "facts, times, checksum"),
        ):
            old = f"{cache_file(version).as_uri()}?mode=ro"
            with suppress(sqlite3.Error), closing(sqlite3.connect(old, uri=True)) as database:
                for paths in _in_queries(list(stamps)):
                    for path, stamp, (*blobs, checksum) in _select(database, table, columns, paths):
                        checked = blobs if version == 1 else blobs[:1]
                        if stamp == stamps[path] and _is_whole(checksum, *checked):
                            facts, times = json.loads(blobs[0]), blobs[-1]
                            (info,) = _infos(
                                [convert_facts(facts, times) if version == 1 else facts]
                            )
                            yield path, Scan(stamps[path], info, times, b"")

    def load_times(self, path: str, stamp: Stamp) -> bytes | None:
        for _, stored, (packed,) in self._rows("details", "times", [path]):
            with suppress(zlib.error, TypeError):
                return zlib.decompress(packed) if stored == stamp else None
        return None

    def load_tables(self, paths: list[str]) -> dict[str, tuple[Stamp, bytes]]:
        """The packed tables of packets, each with the stamp of the file that it was made from."""
        found = {}
        for some in _in_queries(paths):
            wanted = {os.fsencode(path).hex().upper(): path for path in some}
            for row in self._attempt(functools.partial(_select_tables, paths=some)) or ():
                key, size, changed_ns, packed = row.split(" ")
                found[wanted[key]] = Stamp(int(size), int(changed_ns)), bytes.fromhex(packed)
        return found

    def store(self, scans: Iterable[tuple[str, Scan]]) -> None:
        videos, details = [], []
        for path, scan in scans:
            key, facts = (os.fsencode(path), *scan.stamp), json.dumps(scan.info[:-1]).encode()
            videos.append((*key, facts, zlib.crc32(facts)))
            details.append((*key, scan.packed_times, scan.packed_table))

        def insert(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?, ?)", videos)
            database.executemany("INSERT OR REPLACE INTO details VALUES (?, ?, ?, ?, ?)", details)

        if videos:
            self._write(insert)

    def claim(self, paths: Sequence[str], finished: Sequence[str] = ()) -> list[str]:
        """Those of `paths` that no other process is scanning. The others now leave them alone.

        It also gives up the claims on `finished`, and renews the rest.
        """

        def claim(database: sqlite3.Connection) -> list[str]:
            now = time.time()
            until, owner = now + CLAIM_SECONDS, self._owner
            database.execute("UPDATE claims SET until = ? WHERE owner = ?", (until, owner))
            database.execute("DELETE FROM claims WHERE until < ?", (now,))
            keys = [(os.fsencode(path), owner) for path in finished]
            database.executemany("DELETE FROM claims WHERE path = ? AND owner = ?", keys)
            insert = "INSERT OR IGNORE INTO claims VALUES (?, ?, ?)"
            return [
                path
                for path in paths
                if database.execute(insert, (os.fsencode(path), owner, until)).rowcount
            ]

        claimed = self._write(claim)
        return list(paths) if claimed is None else claimed

    def _rows(self, table: str, columns: str, paths: list[str]) -> list[_Row]:
        return self._attempt(lambda database: _select(database, table, columns, paths)) or []

    def _write(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        return self._attempt(work, writes=True) if self.writable else None

    def _attempt(self, work: Callable[[sqlite3.Connection], T], writes: bool = False) -> T | None:
        deadline, replaced = time.monotonic() + LOCK_WAIT_SECONDS, False
        with self._lock:
            while not self._given_up:
                try:
                    with self._connection() as database:
                        return work(database)
                except (sqlite3.Error, OSError, UnicodeError) as error:
                    # SQLite's own wait for a lock is kept short, because Ctrl-C cannot end it.
                    if "locked" in str(error) and time.monotonic() < deadline:
                        continue
                    self._disconnect()
                    # Only damage raises this very class. A full disk or a limit raises another.
                    if type(error) is sqlite3.DatabaseError and not replaced:
                        replaced = True
                        with suppress(OSError):
                            self._file.unlink()
                        continue
                    self.writable &= not writes
                    if not self._warned:
                        self._warned = True
                        log.warning("The video index is not cached in %s: %s", self._file, error)
                    break
        return None

    def _connection(self) -> sqlite3.Connection:
        if self._database is None:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self._file, _LOCK_POLL_SECONDS, check_same_thread=False)
            try:
                database.executescript(_SCHEMA)
            except BaseException:
                database.close()
                raise
            self._database = database
        return self._database

    def _disconnect(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None


def _in_queries(paths: list[str]) -> Iterator[list[str]]:
    return (paths[at : at + _PATHS_A_QUERY] for at in range(0, len(paths), _PATHS_A_QUERY))


def _select(database: sqlite3.Connection, table: str, columns: str, paths: list[str]) -> list[_Row]:
    wanted = {os.fsencode(path): path for path in paths}
    marks = ",".join("?" * len(wanted))
    query = f"SELECT path, size, changed_ns, {columns} FROM {table} WHERE path IN ({marks})"
    rows = database.execute(query, list(wanted))
    return [(wanted[row[0]], row[1:3], row[3:]) for row in rows if row[0] in wanted]


def _select_tables(database: sqlite3.Connection, paths: list[str]) -> list[str]:
    """As one row of text, because Python's sqlite3 hands over the GIL for each row."""
    row = "printf('%s %d %d %s', hex(path), size, changed_ns, hex(packets))"
    query = f"SELECT group_concat({row}) FROM details WHERE path IN ({','.join('?' * len(paths))})"
    ((text,),) = database.execute(query, list(map(os.fsencode, paths)))
    return text.split(",") if text else []


def _is_whole(checksum: int, *blobs: Any) -> bool:
    try:
        return zlib.crc32(b"".join(blobs)) == checksum
    except TypeError:  # Damage has changed a cell's type.
        return False


def _infos(facts: list[list[Any]]) -> Iterator[VideoInfo]:
    """A column at a time, which is quicker. Equal texts share their memory."""
    columns = [
        map(sys.intern, column) if isinstance(column[0], str) else column
        for column in zip(*facts, strict=True)
    ]
    return itertools.starmap(VideoInfo, zip(*columns, strict=True))
