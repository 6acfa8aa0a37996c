"""The index on disk: one SQLite file in the user's cache folder, shared between processes."""

import functools
import itertools
import json
import logging
import os
import re
import sqlite3
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from ..scanning.info import Stamp, VideoInfo
from ..scanning.scan import Scan
from .locks import SharedLock

VERSION = 4
LOCK_WAIT_SECONDS = 60
_LOCK_POLL_SECONDS = 0.2
_RETRIES = 3
_PATHS_A_QUERY = 500
_WRONG_SCHEMA = re.compile("no such column|columns but|unsupported file format")
_SCHEMA = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS videos (
        path BLOB PRIMARY KEY, size INTEGER, changed_ns INTEGER, facts BLOB, checksum INTEGER
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS details (
        path BLOB PRIMARY KEY, size INTEGER, changed_ns INTEGER, times BLOB, packets BLOB);
    CREATE TABLE IF NOT EXISTS archives (path BLOB PRIMARY KEY, listing BLOB);
"""

log = logging.getLogger("dali_lifecycle")
T = TypeVar("T")
_Row = tuple[str, tuple[int, int], tuple[Any, ...]]
"""The path, the stamp and the other columns."""


def cache_file(version: int = VERSION) -> Path:
    return platformdirs.user_cache_path("dali-lifecycle") / f"index-v{version}.sqlite"


class IndexCache:
    """It raises no errors: a damaged file is replaced, and without one each run scans again.

    Threads may share it. It keeps the file open until `close`.
    """

    def __init__(self, file: Path | None = None) -> None:
        self.file = file or cache_file()
        self._database: sqlite3.Connection | None = None
        self._inode: int | None = None
        """Of the file that was opened last. Another process may since have replaced it."""
        self._lock = threading.Lock()
        self._users = SharedLock(self.file.with_suffix(".lock"))
        """No one may be using a file when it is removed. SQLite finds a journal by its name, and
        would play that of the old file back into the new one, or the other way round."""
        self.writable = True
        self._warned = self._has_tables = self._given_up = False

    def give_up(self) -> None:
        """End any thread's wait for a lock, and use the file no more."""
        self._given_up = True

    def close(self) -> None:
        self.give_up()
        with self._lock:
            self._disconnect()
            self._users.close()

    def load(self, stamps: Mapping[str, Stamp]) -> dict[str, VideoInfo]:
        """The facts of those files that have not changed."""
        found: dict[str, VideoInfo] = {}
        # Sorted, each query stays within a few pages of the file.
        for paths in _in_queries(sorted(stamps)):
            rows = self._rows("videos", "facts, checksum", paths)
            current = {
                path: facts
                for path, stamp, (facts, checksum) in rows
                if stamp == stamps[path] and is_whole(checksum, os.fsencode(path), facts)
            }
            parsed = json.loads(b"[%b]" % b",".join(current.values()))
            found.update(zip(current, _infos(parsed), strict=True))
        return found

    def load_times(self, path: str, stamp: Stamp) -> bytes | None:
        for _, stored, (packed,) in self._rows("details", "times", [path]):
            with suppress(zlib.error, TypeError):
                return zlib.decompress(packed) if stored == stamp else None
        return None

    def load_tables(self, paths: list[str]) -> dict[str, bytes]:
        """The packed tables of packets. Each tells which version of its file it describes."""
        found: dict[str, bytes] = {}
        for some in _in_queries(paths):
            cells = self._attempt(functools.partial(_select_tables, paths=some)) or ()
            pairs = zip(some, cells, strict=False)
            found |= {path: cell for path, cell in pairs if isinstance(cell, bytes)}
        return found

    def load_details(self, paths: list[str]) -> dict[str, tuple[Any, ...]]:
        """The packed times and the packed table of each."""
        return {path: cells for path, _, cells in self._rows("details", "times, packets", paths)}

    def load_listing(self, archive: str) -> bytes | None:
        query, key = "SELECT listing FROM archives WHERE path = ?", [os.fsencode(archive)]
        row = self._attempt(lambda database: database.execute(query, key).fetchone())
        return row[0] if row else None

    def store_listing(self, archive: str, packed: bytes) -> None:
        query, row = "INSERT OR REPLACE INTO archives VALUES (?, ?)", [os.fsencode(archive), packed]
        self._attempt(lambda database: database.execute(query, row), writes=True)

    def paths(self) -> list[str]:
        """Of all videos and archives."""
        query = "SELECT path FROM videos UNION SELECT path FROM archives"
        rows = self._attempt(lambda database: database.execute(query).fetchall()) or []
        return [os.fsdecode(path) for (path,) in rows if isinstance(path, bytes)]

    def remove(self, paths: list[str]) -> bool:
        """Also gives their room on the disk back. Returns whether it worked."""

        def delete(database: sqlite3.Connection) -> bool:
            keys = [[os.fsencode(path)] for path in paths]
            for table in ("videos", "details", "archives"):
                database.executemany(f"DELETE FROM {table} WHERE path = ?", keys)
            database.commit()
            database.execute("VACUUM")
            return True

        return not paths or bool(self._attempt(delete, writes=True))

    def store(self, scans: Iterable[tuple[str, Scan]]) -> None:
        videos, details = [], []
        for path, scan in scans:
            key, facts = (os.fsencode(path), *scan.stamp), json.dumps(scan.info[:-1]).encode()
            videos.append((*key, facts, zlib.crc32(key[0] + facts)))
            details.append((*key, scan.packed_times, scan.packed_table))

        def insert(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?, ?)", videos)
            database.executemany("INSERT OR REPLACE INTO details VALUES (?, ?, ?, ?, ?)", details)

        if videos and self.writable:
            self._attempt(insert, writes=True)

    def _rows(self, table: str, columns: str, paths: list[str]) -> list[_Row]:
        return self._attempt(lambda database: select_rows(database, table, columns, paths)) or []

    def _attempt(self, work: Callable[[sqlite3.Connection], T], writes: bool = False) -> T | None:
        deadline, retries = time.monotonic() + LOCK_WAIT_SECONDS, _RETRIES

        def may_wait() -> bool:
            return not self._given_up and time.monotonic() < deadline

        with self._lock:
            while not self._given_up:
                try:
                    with self._users.held(may_wait), self._connection() as database:
                        return work(database)
                except (sqlite3.Error, OSError, UnicodeError) as error:
                    # SQLite's own wait for a lock is kept short, because Ctrl-C cannot end it.
                    if self._given_up or ("locked" in str(error) and may_wait()):
                        continue
                    # Whoever is still in a file that the user deleted may take the new journal.
                    may_pass = self._remove_if_damaged(error, may_wait) or "disk I/O" in str(error)
                    self._disconnect()
                    if may_pass and retries:
                        retries -= 1
                        continue
                    self.writable &= not writes
                    if not self._warned:
                        self._warned = True
                        log.warning("The video index is not cached in %s: %s", self.file, error)
                    break
        return None

    def _remove_if_damaged(self, error: Exception, may_wait: Callable[[], bool]) -> bool:
        """True if the file that failed has gone, whichever process removed it."""

        def is_there() -> bool:
            """Others find the same damage, and the file that one of them made must stay."""
            return _inode(self.file) == self._inode

        if _shows_damage(error):
            with suppress(OSError), self._users.held(lambda: is_there() and may_wait(), alone=True):
                if is_there():
                    self.file.unlink()
        with suppress(OSError):
            return self._database is not None and not is_there()
        return False

    def _connection(self) -> sqlite3.Connection:
        # Noted before it is opened, so that a newer file is never blamed for this one's damage.
        inode = _inode(self.file)
        if self._database is None or inode != self._inode:
            self._disconnect()
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.file, _LOCK_POLL_SECONDS, check_same_thread=False)
            self._inode, self._has_tables = inode or _inode(self.file), False
        if not self._has_tables:
            self._database.executescript(_SCHEMA)
            self._has_tables = True
        return self._database

    def _disconnect(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None


def _shows_damage(error: Exception) -> bool:
    """A full disk or a limit raises a subclass of `DatabaseError`, as does a damaged schema."""
    # SQLite's message quotes a damaged schema, which may not be text any more.
    if type(error) in (sqlite3.DatabaseError, UnicodeDecodeError):
        return True
    return isinstance(error, sqlite3.Error) and bool(_WRONG_SCHEMA.search(str(error)))


def _in_queries(paths: list[str]) -> Iterator[list[str]]:
    return (paths[at : at + _PATHS_A_QUERY] for at in range(0, len(paths), _PATHS_A_QUERY))


def select_rows(
    database: sqlite3.Connection, table: str, columns: str, paths: Iterable[str]
) -> list[_Row]:
    found = []
    for some in _in_queries(list(paths)):
        wanted = {os.fsencode(path): path for path in some}
        marks = ",".join("?" * len(wanted))
        query = f"SELECT path, size, changed_ns, {columns} FROM {table} WHERE path IN ({marks})"
        rows = database.execute(query, list(wanted))
        found += [(wanted[row[0]], row[1:3], row[3:]) for row in rows if row[0] in wanted]
    return found


def _inode(file: Path) -> int | None:
    try:
        return file.stat().st_ino
    except FileNotFoundError:
        return None


def _select_tables(database: sqlite3.Connection, paths: list[str]) -> tuple[Any, ...]:
    """As the columns of one row, because Python's sqlite3 hands over the GIL for each row."""
    query = "SELECT " + ",".join(["(SELECT packets FROM details WHERE path = ?)"] * len(paths))
    return database.execute(query, list(map(os.fsencode, paths))).fetchall()[0]  # type: ignore[no-any-return]


def is_whole(checksum: int, *blobs: Any) -> bool:
    try:
        return zlib.crc32(b"".join(blobs)) == checksum
    except TypeError:  # Damage has changed a cell's type.
        return False


def _infos(facts: list[list[Any]]) -> Iterator[VideoInfo]:
    """Make them a column at a time, which is quicker, and let equal texts share their memory."""
    columns = [
        map(sys.intern, column) if isinstance(column[0], str) else column
        for column in zip(*facts, strict=True)
    ]
    return itertools.starmap(VideoInfo, zip(*columns, strict=True))
