"""The one way to what is known about a collection's files.

It is kept in the user's cache or, with `index=`, in an index file. No other module needs to know
which. A file that has changed is scanned again into the cache in both cases.
"""

import functools
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.warn import Once
from ...errors import ConfigurationError, VideoError
from ..manifest.messages import printable
from ..scanning.info import DAMAGE, VideoInfo, timing_of
from ..scanning.packets import PacketTable
from ..scanning.scan import Scan, scan, with_damage
from ..storage import MemoryFile, Storage, StoredFile, Unreadable, is_url
from ..storage.kinds import NOT_ALLOWED, Access
from .build import Build
from .cache import CachedListings, IndexCache, whole_table
from .file import IndexFile

if TYPE_CHECKING:
    from .video import Video

TIMES_KEPT = 16
"""The times of so many videos stay in memory."""
FRAMES_WORTH_FETCHING = 10_000
"""The table of a longer video is not read ahead."""

_indexes: "weakref.WeakValueDictionary[bytes, Index]" = weakref.WeakValueDictionary()
"""Those of this process, by token."""
_rebuilt: "deque[Index]" = deque(maxlen=64)
"""The last that were made from tickets. They outlive a batch, and so do the files they read."""


class Ticket(NamedTuple):
    """Stands for an `Index` in a pickled video. Its size does not depend on the collection's."""

    token: bytes
    access: Access
    file: tuple[StoredFile, str] | None
    """The index file, and the folder at which its paths start."""

    def redeem(self) -> "Index":
        """The index itself, in a process that has it. Elsewhere, one that knows what it needs."""
        if (index := _indexes.get(self.token)) is None:
            index = Index(token=self.token)
            if self.file:
                index.use_file(self.file[0]).folder = self.file[1]
            if not isinstance(self.access, MemoryFile):
                _rebuilt.append(index)
        index.storage.grant(self.access)
        return index


class Index:
    """Takes a user's `storage_options` and `index`. It holds nothing open, so it can be pickled.

    Attributes:
        storage: It turns the collection's paths into files.
        trusts_copies: Whether a table may describe a file that has another time of change.
        keeps_videos: Whether the collection may keep an object in memory for each row.
        how_to_update: What a user must do about a file that has changed.
    """

    def __init__(self, storage_options: Any = None, file: Any = None, token: bytes = b"") -> None:
        self._token = token or os.urandom(16)
        self.storage = Storage(storage_options)
        self.storage.caches = [CachedListings()]
        self._file: IndexFile | None = None
        self.trusts_copies, self.keeps_videos = False, True
        self.how_to_update = "a new source will take it as it is now, and so will open_video"
        if file is not None:
            self.use_file(self.storage.locate(name_given(self.storage, file)))
        _indexes[self._token] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _indexes.setdefault(self._token, self)

    def use_file(self, located: StoredFile) -> IndexFile:
        self.storage.trusted = self._file = IndexFile(located)
        self.trusts_copies, self.keeps_videos = True, False
        self.how_to_update = "`dali-lifecycle index` updates the index"
        return self._file

    def ticket(self, path: str) -> Ticket:
        file = (self._file.stored, self._file.folder) if self._file else None
        return Ticket(self._token, self.storage.access_to(path), file)

    def facts(self, paths: Sequence[str]) -> list[VideoInfo | str]:
        """For each path its video's facts, or why it cannot be read."""
        return self._from_file(paths, self._file) if self._file else self._from_cache(paths)

    def mark_damaged(self, path: str) -> None:
        """Keep a file from the GPU, which would hide the damage that decoding has found in it."""
        found = with_damage(scan(self.storage.locate_anew(path)))
        with closing(IndexCache()) as cache:
            cache.store([(path, found)])

    def advice_on_damage(self) -> str:
        """What a user must do so that `mark_damaged` takes effect; empty if nothing."""
        advice = "Run `dali-lifecycle index` again, so that the index file records this damage too."
        return advice if self._file else ""

    @functools.lru_cache(TIMES_KEPT)  # noqa: B019
    def times(self, path: str, timing: int, packed: bytes = b"") -> NDArray[np.float64]:
        """The frames' times whose checksum is `timing`. Raises `Unreadable` if they have gone."""
        packed = packed or (self._file.load(path)[0] if self._file else b"")
        with closing(IndexCache()) as cache:
            with suppress(zlib.error, KeyError):
                times = np.frombuffer(zlib.decompress(packed or cache.load_times([path])[path]))
                if timing_of(times) == timing:
                    return times
            found = scan(self.storage.locate_anew(path))
            cache.store([(path, found)])
        if found.info.timing != timing:
            raise Unreadable("has changed since it was indexed")
        return np.frombuffer(zlib.decompress(found.packed_times))

    def _from_cache(self, paths: Sequence[str]) -> list[VideoInfo | str]:
        with closing(IndexCache()) as cache:
            build = Build(paths, self.storage, cache)
            build.complete()
        for path, info in build.infos.items():
            if info.variable_rate:
                build.infos[path] = self.with_times(path, info, build.unsaved_times.get(path, b""))
        return [build.causes.get(path) or build.infos[path] for path in paths]

    def _from_file(self, paths: Sequence[str], file: IndexFile) -> list[VideoInfo | str]:
        """No video is touched, unless an earlier release may have misread it."""
        file.place(paths)
        numbers = file.info_numbers(paths)
        # The last place stands for the paths that have no facts.
        facts: list[Any] = list(map([*file.infos, ""].__getitem__, numbers.data))

        def rows_where(flags: Iterable[bool]) -> list[int]:
            return np.array([*flags, False])[numbers].nonzero()[0].tolist()

        unknown = []
        for row in (numbers < 0).nonzero()[0].tolist():
            if cause := file.cause(paths[row]):
                facts[row] = f"{cause}, according to the index"
            else:
                unknown.append(paths[row])
        if unknown:
            raise VideoError(
                f'The index "{printable(file.name)}" lacks {len(unknown):,} of the {len(paths):,} '
                f'videos, such as "{printable(unknown[0])}". If it belongs to this collection, '
                "update it with `dali-lifecycle index VIDEOS --output FILE`."
            )
        for row in rows_where(info.variable_rate for info in file.infos):
            facts[row] = self.with_times(paths[row], facts[row])
        if outdated := rows_where(file.outdated):
            scanned = self._from_cache([paths[row] for row in outdated])
            for row, info in zip(outdated, scanned, strict=True):
                facts[row] = info
        for row in self.storage.forbidden(paths):
            facts[row] = NOT_ALLOWED
        return facts

    def with_times(self, path: str, info: VideoInfo, packed: bytes = b"") -> VideoInfo:
        return info._replace(load_times=_TimesLoader(path, info.timing, self, packed))


@dataclass(slots=True, unsafe_hash=True)
class _TimesLoader:
    """Times at a variable rate stay on the disk until a recipe needs them."""

    path: str
    timing: int
    index: Index = field(compare=False)
    packed: bytes = field(compare=False, repr=False)
    """The times themselves, where the cache could not take them."""

    def __call__(self) -> NDArray[np.float64]:
        return self.index.times(self.path, self.timing, self.packed)


class PacketTables:
    """Reads the tables of packets of any index's videos until `close`. Threads may share it."""

    def __init__(self) -> None:
        self._cache = IndexCache()
        self._expected: set[str] = set()
        self._fetched: dict[str, bytes] = {}
        self._fetching = threading.Lock()
        self._once = Once()

    def close(self) -> None:
        self._cache.close()
        self._fetched.clear()

    def rest(self) -> None:
        self._cache.rest()

    def expect(self, videos: Iterable["Video"]) -> None:
        """These tables will soon be asked for, so the next query reads them too."""
        paths = [
            video.path
            for video in videos
            if video.frames <= FRAMES_WORTH_FETCHING
            and video.index._file is None  # noqa: SLF001
            and not video.table
            and video.path not in self._fetched
        ]
        self._expected.update(paths)

    def stored(self, video: "Video") -> PacketTable | None:
        """The table as it was last stored, if it is whole. The file may have changed since."""
        path = video.path
        if video.table:
            return whole_table(video.table)
        if file := video.index._file:  # noqa: SLF001
            return file.table(path, video.index.storage)
        if path not in self._fetched:
            with self._fetching:
                if path not in self._fetched:
                    paths = self._expected | {path}
                    self._fetched.update(self._cache.load_tables(list(paths)))
                    self._expected -= paths
        return whole_table(self._fetched.pop(path, None))

    def current(self, video: "Video", file: StoredFile, old: PacketTable | None) -> PacketTable:
        """The table of the file as it is now, which is scanned again if need be.

        `old` is a table that the caller has found not to fit.
        """
        path = video.path
        damaged = old and old.info.cpu_reason == DAMAGE
        table = whole_table(self._cache.load_tables([path]).get(path))
        if table and table.facts.version == file.version():
            is_other = not old or table.facts != old.facts
            if is_other and (not damaged or table.info.cpu_reason == DAMAGE):
                return table
        found = scanned_again(file, old)
        self._cache.store([(path, found)])
        self._expected.discard(path)
        self._fetched.pop(path, None)
        if index_file := video.index._file:  # noqa: SLF001
            self._once.log(
                "scanned again",
                f'"{printable(path)}" is not as the index "{printable(index_file.name)}" has it, '
                "and was scanned again. `dali-lifecycle index` updates that.",
            )
        return PacketTable.unpack(found.packed_table)


def scanned_again(file: StoredFile, old: PacketTable | None) -> Scan:
    """A scan may not see the damage that `check --decode` found in these very packets."""
    found = scan(file)
    if old and old.info.cpu_reason == DAMAGE:
        same = old.checksums == PacketTable.unpack(found.packed_table).checksums
        return with_damage(found) if same else found
    return found


def name_given(storage: Storage, file: Any) -> str:
    """The name of an index file whose path or URL the user gave."""
    if not isinstance(file, str | os.PathLike):
        raise ConfigurationError(
            "index must be the path or URL of a file that `dali-lifecycle index` wrote, not a "
            f"{type(file).__name__}."
        )
    path = os.fsdecode(file)
    return storage.allow_file(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))
