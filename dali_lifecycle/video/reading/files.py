"""Opening videos for decoding, each with its table of packets.

No file is asked for its version beforehand. The read that fetches a clip tells whether the table
still holds, and only if it does not is the file looked at again.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from ..index.cache import IndexCache
from ..index.video import Video
from ..manifest.messages import printable
from ..scanning.container import blaming_the_file
from ..scanning.info import DAMAGE, can_stand_in
from ..scanning.packets import PacketTable
from ..scanning.scan import scan, with_damage
from ..storage import Changed, StoredFile, Unreadable, interruptible
from .known import KnownFile
from .packets import Block, PacketReader

FRAMES_WORTH_FETCHING = 10_000
TABLE_BYTES = 16 * 2**20
"""The tables that were used last stay in memory, up to this size."""

log = logging.getLogger("dali_lifecycle")
T = TypeVar("T")


class VideoFiles:
    """One for a stream. Its threads share it. `check_stop` may raise to end their waiting."""

    def __init__(self, check_stop: Callable[[], None] = lambda: None) -> None:
        self.check_stop = check_stop
        self._cache = IndexCache()
        self._known: OrderedDict[str, KnownFile] = OrderedDict()
        self._expected: set[str] = set()
        self._fetching = threading.Lock()
        self._fetched: dict[str, bytes] = {}
        self._bytes = 0
        self._lock = threading.Lock()
        self._scanning = [threading.Lock() for _ in range(64)]
        self._warned = False

    def stop_waiting(self) -> None:
        self._cache.give_up()

    def close(self) -> None:
        self._known.clear()
        self._fetched.clear()
        self._cache.close()

    def expect(self, videos: Iterable[Video]) -> None:
        """These will soon be opened, so the next query reads their tables too."""
        paths = [
            video.path
            for video in videos
            if video.frames <= FRAMES_WORTH_FETCHING
            and video.access.index is None
            and video.path not in self._known
        ]
        with self._lock:
            self._expected.update(paths)

    def use(
        self, video: Video, work: Callable[[PacketReader], T], blocks: Sequence[Block] = ()
    ) -> T:
        """Do `work`, and do it again if the file turns out to have changed.

        Raises `Unreadable`, also if the file cannot serve the clips that were planned for it.
        """
        with interruptible(self.check_stop), blaming_the_file("is damaged"):
            known = self._stored(video)
            if known and not known.stale and can_stand_in(known.table.info, video.info):
                try:
                    return work(PacketReader(_located(video), known, self.check_stop, blocks))
                except Changed:
                    known.stale = True
            # A new link to a file changes its version too, so this may take another try.
            with suppress(Changed):
                return work(self._open_anew(video))
            return work(self._open_anew(video))

    def _stored(self, video: Video) -> KnownFile | None:
        path, index = video.path, video.access.index
        if (known := self._known.get(path)) is None:
            table = _unpacked(self._cached(path) if index is None else index.load(path)[1])
            known = KnownFile(table, moves=index is not None) if table else None
        return known and self._keep(path, known)

    def _cached(self, path: str) -> bytes | None:
        if path not in self._fetched:
            with self._fetching:
                if path not in self._fetched:
                    with self._lock:
                        paths, self._expected = list(self._expected | {path}), set()
                    self._fetched.update(self._cache.load_tables(paths))
        return self._fetched.pop(path, None)

    def _open_anew(self, video: Video) -> PacketReader:
        path = video.path
        # Threads that want the same file wait for one scan.
        with self._scanning[hash(path) % len(self._scanning)]:
            file = video.access.storage.locate_anew(path)
            version, known = file.version(), self._known.get(path)
            if known is None or known.stale or known.table.facts.version != version:
                table = _unpacked(self._cache.load_tables([path]).get(path))
                failed = known and table and known.table.facts == table.facts
                # A scan may not see the damage that `check --decode` found in these very packets.
                damaged = known.table if known and known.table.info.cpu_reason == DAMAGE else None
                failed = failed or (damaged and table and table.info.cpu_reason != DAMAGE)
                if table is None or failed or table.facts.version != version:
                    table = self._scan(video, file, damaged)
                known = self._keep(path, KnownFile(table), replace=True)
        if not can_stand_in(known.table.info, video.info):
            fix = "a new source will take it as it is now"
            fix = fix if video.access.index is None else "`dali-lifecycle index` updates the index"
            raise Unreadable(f"has changed since it was indexed, or was indexed wrongly; {fix}")
        return PacketReader(file, known, self.check_stop)

    def _scan(self, video: Video, file: StoredFile, damaged: PacketTable | None) -> PacketTable:
        found = scan(file, self.check_stop)
        if damaged and damaged.checksums == PacketTable.unpack(found.packed_table).checksums:
            found = with_damage(found)
        self._cache.store([(video.path, found)])
        if video.access.index is not None and not self._warned:
            self._warned = True
            log.warning(
                '"%s" is not as the index "%s" has it, and was scanned again. `dali-lifecycle '
                "index` updates that.", printable(video.path), printable(video.access.index.name),
            )  # fmt: skip
        return PacketTable.unpack(found.packed_table)

    def _keep(self, path: str, known: KnownFile, replace: bool = False) -> KnownFile:
        with self._lock:
            self._expected.discard(path)
            self._fetched.pop(path, None)
            if (before := self._known.pop(path, None)) is not None:
                self._bytes -= before.table.nbytes
                known = known if replace else before
            self._known[path] = known
            self._bytes += known.table.nbytes
            while self._bytes > TABLE_BYTES and len(self._known) > 1:
                self._bytes -= self._known.popitem(last=False)[1].table.nbytes
        return known


def _located(video: Video) -> StoredFile:
    try:
        return video.access.storage.locate(video.path)
    except Unreadable:  # Its archive may have been mended since it was listed.
        return video.access.storage.locate_anew(video.path)


def _unpacked(packed: bytes | None) -> PacketTable | None:
    with suppress(ValueError):
        return PacketTable.unpack(packed) if packed else None
    return None
