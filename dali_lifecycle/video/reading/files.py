"""Opening videos for decoding, each with a table of packets that is true to it right now."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ..index.cache import IndexCache
from ..index.container import blaming_the_file, fingerprint
from ..index.info import DAMAGE, Stamp, VideoInfo, can_stand_in
from ..index.packets import PacketTable
from ..index.scan import scan
from ..index.video import Video
from ..storage import StoredFile, Unreadable, Version, locate
from .packets import PacketReader

FRAMES_WORTH_FETCHING = 10_000
TABLE_BYTES = 16 * 2**20
"""The tables that were used last stay in memory, up to this size."""


class VideoFiles:
    """One for a stream. Its threads share it."""

    def __init__(self) -> None:
        self._cache = IndexCache()
        self._tables: OrderedDict[tuple[str, Stamp, int], PacketTable] = OrderedDict()
        self._expected: set[str] = set()
        self._fetching = threading.Lock()
        self._fetched: dict[str, tuple[Stamp, bytes]] = {}
        self._bytes = 0
        self._lock = threading.Lock()
        self._scanning = [threading.Lock() for _ in range(64)]

    def stop_waiting(self) -> None:
        self._cache.give_up()

    def close(self) -> None:
        self._tables.clear()
        self._fetched.clear()
        self._cache.close()

    def expect(self, videos: Iterable[Video]) -> None:
        """These will soon be opened, so the next query reads their tables too."""
        paths = [video.path for video in videos if video.frames <= FRAMES_WORTH_FETCHING]
        with self._lock:
            self._expected.update(paths)

    @contextmanager
    def open(
        self, path: str, planned: VideoInfo, check_stop: Callable[[], None] = lambda: None
    ) -> Iterator[PacketReader]:
        """Raises `Unreadable`, also if the file cannot serve clips that were planned for it."""
        file = locate(path)
        version = file.version()
        with blaming_the_file("is damaged"):
            table = self._table(file, version, check_stop)
            if not can_stand_in(table.info, planned):
                raise Unreadable(
                    "has changed since it was indexed, or was indexed wrongly; a new source "
                    "will take it as it is now"
                )
            yield PacketReader(file, version, table, check_stop)

    def _table(
        self, file: StoredFile, version: Version, check_stop: Callable[[], None]
    ) -> PacketTable:
        path, stamp = file.name, Stamp(version.size, version.changed_ns)
        key = path, stamp, version.status_ns
        # Threads that want the same file wait for one scan.
        with self._scanning[hash(path) % len(self._scanning)]:
            known = self._tables.get(key)
            table = known or _unpacked(self._stored(path), stamp)
            if known is None and not _is_current(table, file, version):
                found = scan(path, check_stop)
                self._cache.store([(path, found)])
                table = PacketTable.unpack(found.packed_table)
                if table.facts.status_ns != version.status_ns:
                    raise Unreadable("was replaced while it was read")
            assert table is not None
            with self._lock:
                self._expected.discard(path)
                self._fetched.pop(path, None)
                self._bytes += 0 if key in self._tables else table.nbytes
                self._tables[key] = table
                self._tables.move_to_end(key)
                while self._bytes > TABLE_BYTES and len(self._tables) > 1:
                    self._bytes -= self._tables.popitem(last=False)[1].nbytes
        return table

    def _stored(self, path: str) -> tuple[Stamp, bytes] | None:
        if path not in self._fetched:
            with self._fetching:
                if path not in self._fetched:
                    with self._lock:
                        paths, self._expected = list(self._expected | {path}), set()
                    self._fetched.update(self._cache.load_tables(paths))
        return self._fetched.pop(path, None)


def _unpacked(stored: tuple[Stamp, bytes] | None, stamp: Stamp) -> PacketTable | None:
    with suppress(ValueError):
        return PacketTable.unpack(stored[1]) if stored and stored[0] == stamp else None
    return None


def _is_current(table: PacketTable | None, file: StoredFile, version: Version) -> bool:
    """Size and mtime can survive a change. The ctime cannot, but a plain copy changes it too."""
    if table is None or table.facts.status_ns == version.status_ns:
        return table is not None
    same = table.facts.fingerprint == fingerprint(file, version.size)
    return same and table.info.cpu_reason != DAMAGE
