"""Opening videos for decoding, each with its table of packets.

No file is asked for its version beforehand. A read that finds the table outdated ends in `Changed`.
Only then is the index asked for a new table, which may take a scan, and the read is done again.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from typing import TypeVar

from ..decoding.pyav import decode_frames
from ..index.index import PacketTables
from ..index.video import Video
from ..reading.packets import Block, KnownFile, PacketReader
from ..scanning.container import blaming_the_file
from ..scanning.info import can_stand_in
from ..storage import Changed, StoredFile, Unreadable, is_url

TABLE_BYTES = 16 * 2**20
"""The tables that were used last stay in memory, up to this size."""
_SMALL_TABLE_BYTES = 2**15
_TABLES_KEPT_AT_ONCE = 256
"""Beyond so many, a local file's small table is kept only if the file comes up again soon. In a
large collection it seldom does, and the table would only give the garbage collector work."""
_MOST_SEEN = 1024

T = TypeVar("T")


class VideoFiles:
    """One for a stream. Its threads share it."""

    def __init__(self) -> None:
        self._tables = PacketTables()
        self._known: OrderedDict[str, KnownFile] = OrderedDict()
        self._seen: set[str] = set()
        self._bytes = 0
        self._lock = threading.Lock()
        self._scanning = [threading.Lock() for _ in range(64)]

    def close(self) -> None:
        self._known.clear()
        self._tables.close()

    def rest(self) -> None:
        """Keep the tables, and nothing open."""
        self._tables.rest()

    def expect(self, videos: Iterable[Video]) -> None:
        """These will soon be opened, so the next query reads their tables too."""
        self._tables.expect([video for video in videos if video.path not in self._known])

    def use(
        self, video: Video, work: Callable[[PacketReader], T], blocks: Sequence[Block] = ()
    ) -> T:
        """Do `work`, and do it again if the file turns out to have changed.

        Raises `Unreadable`, also if the file cannot serve the clips that were planned for it.
        """
        try:
            known = self._stored(video)
            if known and not known.stale and can_stand_in(known.table.info, video.info):
                try:
                    return work(PacketReader(_located(video), known, blocks))
                except Changed:
                    known.stale = True
            # A new link to a file changes its version too, so this may take another try.
            with suppress(Changed):
                return work(self._open_anew(video))
            return work(self._open_anew(video))
        except Exception:
            with blaming_the_file("is damaged"):  # Entering it takes too long for every clip.
                raise

    def _stored(self, video: Video) -> KnownFile | None:
        path = video.path
        if (known := self._known.get(path)) is None:
            if (table := self._tables.stored(video)) is None:
                return None
            known = KnownFile(table, video.index.trusts_copies)
            is_cheap = table.nbytes < _SMALL_TABLE_BYTES and not is_url(path)
            if is_cheap and len(self._known) >= _TABLES_KEPT_AT_ONCE and path not in self._seen:
                if len(self._seen) >= _MOST_SEEN:
                    self._seen.clear()
                self._seen.add(path)
                return known
        return self._keep(path, known)

    def _open_anew(self, video: Video) -> PacketReader:
        path = video.path
        # Threads that want the same file wait for one scan.
        with self._scanning[hash(path) % len(self._scanning)]:
            file = video.index.storage.locate_anew(path)
            version, known = file.version(), self._known.get(path)
            if known is None or known.stale or known.table.facts.version != version:
                table = self._tables.current(video, file, known.table if known else None)
                known = self._keep(path, KnownFile(table), replace=True)
        if not can_stand_in(known.table.info, video.info):
            fix = video.index.how_to_update
            raise Unreadable(f"has changed since it was indexed, or was indexed wrongly; {fix}")
        return PacketReader(file, known)

    def _keep(self, path: str, known: KnownFile, replace: bool = False) -> KnownFile:
        with self._lock:
            if (before := self._known.pop(path, None)) is not None:
                self._bytes -= before.table.nbytes
                known = known if replace else before
            self._known[path] = known
            self._bytes += known.table.nbytes
            while self._bytes > TABLE_BYTES and len(self._known) > 1:
                self._bytes -= self._known.popitem(last=False)[1].table.nbytes
        return known


class VersionsRead:
    """Notices the files whose frames have come from more than one version."""

    def __init__(self) -> None:
        self._first: dict[str, int] = {}
        self._mixed: set[str] = set()

    def note_after(self, work: Callable[[PacketReader], T], reader: PacketReader) -> T:
        result, version = work(reader), hash(reader.table.facts.version)
        if self._first.setdefault(reader.path, version) != version:
            self._mixed.add(reader.path)
        return result

    def forget_if_mixed(self, path: str) -> bool:
        """If it was mixed, the caller must drop all that has been read of the file."""
        if is_mixed := path in self._mixed:
            del self._first[path]
            self._mixed.remove(path)
        return is_mixed


def find_damage(video: Video) -> str:
    """Decode every frame. Returns what is wrong, or nothing. The index learns of damage."""
    try:
        with closing(VideoFiles()) as files:
            faults = files.use(
                video, lambda reader: decode_frames(reader, video.segment, lambda *_: None)
            )
        if faults and not video.info.cpu_reason:
            video.index.mark_damaged(video.path)
    except Unreadable as error:
        return str(error)
    return faults[min(faults)] if faults else ""


def _located(video: Video) -> StoredFile:
    try:
        return video.index.storage.locate(video.path)
    except Unreadable:  # Its archive may have been mended since it was listed.
        return video.index.storage.locate_anew(video.path)
