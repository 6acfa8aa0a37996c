"""The cached index: one SQLite file in the user's cache folder, shared between processes."""

import fcntl
import itertools
import json
import os
import re
import sqlite3
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import platformdirs

from ..._core.warn import Once
from ..scanning.info import Stamp, VideoInfo
from ..scanning.packets import PacketTable
from ..scanning.scan import Scan
from ..workers import check_cancelled, lock_for_forks

VERSION = 4
LOCK_WAIT_SECONDS = 60
_BUSY_SECONDS = 0.2
"""SQLite's own wait for a lock is kept short, because Ctrl-C cannot end it."""
_POLL_SECONDS = 0.002
_RETRIES = 3
_PATHS_A_QUERY = 500
_CELLS_A_ROW = 64
"""In a longer row, each takes longer."""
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

T = TypeVar("T")

_AS_BYTES = "dali_lifecycle_bytes"
sqlite3.register_converter(_AS_BYTES, bytes)

_in_sqlite = lock_for_forks()
"""SQLite's own locks would stay held in a child."""


def cache_file(version: int = VERSION) -> Path:
    return platformdirs.user_cache_path("dali-lifecycle") / f"index-v{version}.sqlite"


class IndexCache:
    """It raises no errors: a damaged file is replaced, and without one each run scans again.

    Threads may share it. It keeps the file open until `close`.
    """

    def __init__(self, file: Path | None = None) -> None:
        self.file = file or cache_file()
        self.writable = True
        self._database: sqlite3.Connection | None = None
        self._inode: int | None = None
        """Of the file that was opened last. Another process may since have replaced it."""
        self._lock_file: BinaryIO | None = None
        self._has_tables = self._closed = False
        self._lock = threading.Lock()
        self._once = Once()

    def close(self) -> None:
        """This also ends any thread's wait for another process."""
        self._closed = True
        self.rest()

    def rest(self) -> None:
        """Keep nothing open until the next query."""
        with self._lock:
            self._disconnect()
            if self._lock_file is not None:
                self._lock_file.close()
                self._lock_file = None

    def load(self, stamps: Mapping[str, Stamp]) -> dict[str, VideoInfo]:
        """The facts of those files that have not changed."""
        found: dict[str, VideoInfo] = {}
        # Sorted, each query stays within a few pages of the file.
        for paths in in_queries(sorted(stamps)):
            wanted = {os.fsencode(path): path for path in paths}
            query = "SELECT path, size, changed_ns, facts, checksum FROM videos WHERE path IN (%s)"
            rows = self._select(query % ",".join("?" * len(wanted)), list(wanted))
            current = {
                wanted[key]: facts
                for key, size, time_ns, facts, checksum in rows
                if key in wanted
                and (size, time_ns) == stamps[wanted[key]]
                and is_whole(checksum, key, facts)
            }
            parsed = json.loads(b"[%b]" % b",".join(current.values()))
            found.update(zip(current, _infos(parsed), strict=True))
        return found

    def load_tables(self, paths: list[str]) -> dict[str, bytes]:
        """The packed tables of packets. Each tells which version of its file it describes."""
        return self._cells("packets FROM details", paths)

    def load_times(self, paths: list[str]) -> dict[str, bytes]:
        """The packed times. They may be of another version of the file; `timing_of` tells."""
        return self._cells("times FROM details", paths)

    def load_listing(self, archive: str) -> bytes | None:
        return self._cells("listing FROM archives", [archive]).get(archive)

    def store_listing(self, archive: str, packed: bytes) -> None:
        query, row = "INSERT OR REPLACE INTO archives VALUES (?, ?)", [os.fsencode(archive), packed]
        self._attempt(lambda database: database.execute(query, row), writes=True)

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

    def paths(self) -> list[str]:
        """Of all videos and archives."""
        rows = self._select("SELECT path FROM videos UNION SELECT path FROM archives", [])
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

    def _cells(self, column: str, paths: list[str]) -> dict[str, bytes]:
        """sqlite3 hands over the GIL for each row, and for each cell that has no converter."""
        cell = f'(SELECT {column} WHERE path = ?) AS "[{_AS_BYTES}]"'

        def select(database: sqlite3.Connection) -> dict[str, bytes]:
            cells = []
            for some in in_queries(paths, _CELLS_A_ROW):
                query = "SELECT " + ",".join([cell] * len(some))
                cells += database.execute(query, list(map(os.fsencode, some))).fetchall()[0]
            return {path: data for path, data in zip(paths, cells, strict=True) if data}

        return (self._attempt(select) if paths else None) or {}

    def _select(self, query: str, keys: list[bytes]) -> list[Any]:
        return self._attempt(lambda database: database.execute(query, keys).fetchall()) or []

    def _attempt(self, work: Callable[[sqlite3.Connection], T], writes: bool = False) -> T | None:
        """Do `work` in one transaction. None if that cannot be done."""
        deadline, retries = time.monotonic() + LOCK_WAIT_SECONDS, _RETRIES

        def may_wait() -> bool:
            check_cancelled()
            return not self._closed and time.monotonic() < deadline

        with self._lock:
            while not self._closed:
                try:
                    with (
                        self._in_use(fcntl.LOCK_SH, may_wait),
                        _in_sqlite,
                        self._connection() as db,
                    ):
                        return work(db)
                except (sqlite3.Error, OSError, UnicodeError) as error:
                    if self._closed or ("locked" in str(error) and may_wait()):
                        continue
                    # Whoever is still in a file that the user deleted may take the new journal.
                    may_pass = self._remove_if_damaged(error, may_wait) or "disk I/O" in str(error)
                    self._disconnect()
                    if may_pass and retries:
                        retries -= 1
                        continue
                    self.writable &= not writes
                    self._once.log("", f"The video index is not cached in {self.file}: {error}")
                    break
        return None

    def _remove_if_damaged(self, error: Exception, may_wait: Callable[[], bool]) -> bool:
        """True if the file that failed has gone, whichever process removed it."""

        def is_there() -> bool:
            """Others find the same damage, and the file that one of them made must stay."""
            return _inode(self.file) == self._inode

        if _shows_damage(error):
            with suppress(OSError), self._in_use(fcntl.LOCK_EX, lambda: is_there() and may_wait()):
                if is_there():
                    self.file.unlink()
        with suppress(OSError):
            return self._database is not None and not is_there()
        return False

    @contextmanager
    def _in_use(self, mode: int, may_wait: Callable[[], bool]) -> Iterator[None]:
        """Queries share this lock, and removing the file takes it alone.

        SQLite finds a journal by its name, and would play that of a removed file back into the new
        one, or the other way round. Where locks do not work, each process goes ahead.
        """
        while not self._flock(mode):
            if not may_wait():
                raise BlockingIOError("another process keeps it locked")
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._flock(fcntl.LOCK_UN)

    def _flock(self, operation: int) -> bool:
        try:
            if self._lock_file is None:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                self._lock_file = self.file.with_suffix(".lock").open("a+b", buffering=0)
            fcntl.flock(self._lock_file, operation | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _connection(self) -> sqlite3.Connection:
        # Noted before it is opened, so that a newer file is never blamed for this one's damage.
        inode = _inode(self.file)
        if self._database is None or inode != self._inode:
            self._disconnect()
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self.file,
                _BUSY_SECONDS,
                detect_types=sqlite3.PARSE_COLNAMES,
                check_same_thread=False,
            )
            self._inode, self._has_tables = inode or _inode(self.file), False
        if not self._has_tables:
            self._database.executescript(_SCHEMA)
            self._has_tables = True
        return self._database

    def _disconnect(self) -> None:
        if self._database is not None:
            with _in_sqlite:
                self._database.close()
            self._database = None


class CachedListings(NamedTuple):
    """The listings of archives in an `IndexCache`. Unlike that, it holds nothing open."""

    file: Path | None = None

    def load_listing(self, archive: str) -> bytes | None:
        with closing(IndexCache(self.file)) as cache:
            return cache.load_listing(archive)

    def store_listing(self, archive: str, packed: bytes) -> None:
        with closing(IndexCache(self.file)) as cache:
            cache.store_listing(archive, packed)


def in_queries(paths: list[str], most: int = _PATHS_A_QUERY) -> Iterator[list[str]]:
    return (paths[at : at + most] for at in range(0, len(paths), most))


def is_whole(checksum: int, *blobs: Any) -> bool:
    try:
        return zlib.crc32(b"".join(blobs)) == checksum
    except TypeError:  # Damage has changed a cell's type.
        return False


def whole_table(packed: bytes | None) -> PacketTable | None:
    try:
        return PacketTable.unpack(packed) if packed else None
    except ValueError:
        return None


def _shows_damage(error: Exception) -> bool:
    """A full disk or a limit raises a subclass of `DatabaseError`, as does a damaged schema."""
    # SQLite's message quotes a damaged schema, which may not be text any more.
    if type(error) in (sqlite3.DatabaseError, UnicodeDecodeError):
        return True
    return isinstance(error, sqlite3.Error) and bool(_WRONG_SCHEMA.search(str(error)))


def _inode(file: Path) -> int | None:
    try:
        return file.stat().st_ino
    except FileNotFoundError:
        return None


def _infos(facts: list[list[Any]]) -> Iterator[VideoInfo]:
    """Make them a column at a time, which is quicker, and let equal texts share their memory."""
    columns = [
        map(sys.intern, column) if isinstance(column[0], str) else column
        for column in zip(*facts, strict=True)
    ]
    return itertools.starmap(VideoInfo, zip(*columns, strict=True))
