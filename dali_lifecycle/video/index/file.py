"""The index file, which belongs to a collection and moves with it. It is never changed in place.

It has a header, a record for each video and each archive, and a directory. Opening it reads the
header and the directory. A record is read when its video is decoded.
"""

import bisect
import hashlib
import json
import os
import struct
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigurationError
from ..scanning.info import VideoInfo
from ..scanning.packets import PacketTable
from ..storage import Storage, StoredFile, Unreadable
from .cache import whole_table
from .migration import may_be_misread, table_is_in_doubt

VERSION = 2
"""Version 1 differs only within its records, which still unpack."""
WHOLE_BYTES = 64 * 2**20
"""An index up to this size is held in memory, which spares a read for each clip."""
MISSING = -1
MARK = b"dali-lifecycle index\n"
_HEADER = struct.Struct(f"<{len(MARK)}sIQII")
"""The mark, the version, where the directory starts, the length of its JSON, and its checksum."""
_RECORD = struct.Struct("<II")
"""A checksum of the name and of both parts, and the length of the first part."""
_COLUMNS = ("<u8", "<u8", "<u4", "<u4")
"""Each video's key, in rising order; its record's start and length; and its place in `infos`."""
_PATHS_TRIED = 200

Record = tuple[str, VideoInfo, bytes, bytes]
"""A video's path, facts, packed times and packed table."""


class IndexFile:
    """Raises `ConfigurationError` if the file is no index. Threads may share it."""

    def __init__(self, file: StoredFile) -> None:
        self.name = file.name
        self.folder = ""
        """Where its relative paths start, with a slash. `place` finds that."""
        self.stored = file
        self._whole = b""
        try:
            directory, text_length, self.version = self._read_directory()
        except Unreadable as error:
            raise ConfigurationError(
                f'The index "{file.name}" {error}. Write one with '
                "`dali-lifecycle index VIDEOS --output FILE`."
            ) from None
        infos, self._causes, self._archives, count = json.loads(directory[:text_length])
        self.infos = [VideoInfo(*info) for info in infos]
        """Each only once, since many videos are alike."""
        self.outdated = [self.version == 1 and may_be_misread(info) for info in self.infos]
        """For each of `infos`, whether its videos must be scanned again."""
        self._confirmed: set[str] = set()
        """The videos whose records of version 1 gave no reason for doubt."""
        columns, at = [], text_length
        for kind in _COLUMNS:
            columns.append(np.frombuffer(directory, kind, count, at))
            at += columns[-1].nbytes
        self._keys, self._starts, self._lengths, self._info_numbers = columns

    def place(self, paths: Sequence[str]) -> None:
        """Find the folder from which most of these paths lead to videos of the index."""
        some = paths[:: len(paths) // _PATHS_TRIED + 1]
        cuts = [(path[:at], path[at:]) for path in some for at in _name_starts(path)]
        rows = self._rows(name for _, name in cuts)
        hits = Counter(
            folder
            for (folder, name), row in zip(cuts, rows, strict=True)
            if row != MISSING or name in self._causes
        )
        self.folder = min(hits, key=lambda folder: (-hits[folder], len(folder)), default="")

    def info_numbers(self, paths: Iterable[str]) -> NDArray[np.int32]:
        """Each video's place in `infos`, or `MISSING`."""
        rows = self._rows(map(self._relative, paths))
        return np.append(self._info_numbers.astype(np.int32), np.int32(MISSING))[rows]

    def cause(self, path: str) -> str | None:
        """Why a video could not be indexed."""
        return self._causes.get(self._relative(path))  # type: ignore[no-any-return]

    def load(self, path: str) -> tuple[bytes, bytes]:
        """A video's packed times and table. Both are empty if its record is missing or damaged."""
        name = self._relative(path)
        # NumPy's own search would hand over the GIL.
        key = int.from_bytes(_key(name), "little")
        row = bisect.bisect_left(self._keys, key, key=int)
        is_there = row < len(self._keys) and int(self._keys[row]) == key
        if not is_there or self.outdated[self._info_numbers[row]]:
            return b"", b""
        return self._record(name, int(self._starts[row]), int(self._lengths[row]))

    def table(self, path: str, storage: Storage) -> PacketTable | None:
        """None if the video must be scanned. Only version 1 has it look at the file, and once."""
        table = whole_table(self.load(path)[1])
        if table and self.version == 1 and path not in self._confirmed:
            with suppress(Unreadable):
                if not table_is_in_doubt(storage.locate(path), table):
                    self._confirmed.add(path)
            return table if path in self._confirmed else None
        return table

    def load_listing(self, archive: str) -> bytes | None:
        """None also where two archives fit, as a.tar and val/a.tar both fit data/val/a.tar."""
        names = [archive[at:] for at in _name_starts(archive) if archive[at:] in self._archives]
        return self._record(names[0], *self._archives[names[0]])[1] if len(names) == 1 else None

    def store_listing(self, archive: str, packed: bytes) -> None:
        """It takes none, but can stand where a cache of listings is asked for."""

    def _relative(self, path: str) -> str:
        return path[len(self.folder) :] if path.startswith(self.folder) else ""

    def _rows(self, names: Iterable[str]) -> NDArray[np.intp]:
        keys = np.fromiter(map(_key, names), "S8").view("<u8")
        if not len(self._keys):
            return np.full(len(keys), MISSING)
        rows = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        rows[self._keys[rows] != keys] = MISSING
        return rows

    def _record(self, name: str, start: int, length: int) -> tuple[bytes, bytes]:
        # The file may have been replaced by a newer index, or removed. Videos are then scanned.
        with suppress(Unreadable, struct.error):
            record = self._read(start, start + length)
            checksum, first = _RECORD.unpack_from(record)
            if checksum == zlib.crc32(os.fsencode(name) + record[4:]):
                return record[_RECORD.size : _RECORD.size + first], record[_RECORD.size + first :]
        return b"", b""

    def _read(self, start: int, end: int) -> bytes:
        return self._whole[start:end] if self._whole else self.stored.read(start, end)[0]

    def _read_directory(self) -> tuple[bytes, int, int]:
        size = self.stored.version().size
        if 0 < size <= WHOLE_BYTES:
            self._whole = self.stored.read(0, size)[0]
        header = self._read(0, _HEADER.size).ljust(_HEADER.size, b"\0")
        mark, version, start, text_length, checksum = _HEADER.unpack(header)
        if mark != MARK:
            raise Unreadable("is a file of another kind")
        if not 1 <= version <= VERSION:
            raise Unreadable(f"has version {version}, and this release reads 1 to {VERSION}")
        directory = self._read(min(start, size), size)
        if not directory or zlib.crc32(directory, text_length) != checksum:
            raise Unreadable("is cut off or damaged")
        return directory, text_length, version


def write_file(
    file: BinaryIO,
    folder: str,
    videos: Iterable[Record],
    causes: Mapping[str, str],
    listings: Iterable[tuple[str, bytes]],
) -> None:
    """Write an index, whose paths are relative to `folder`, into an empty file."""

    def write_record(name: str, first: bytes, second: bytes) -> tuple[int, int]:
        body = len(first).to_bytes(4, "little") + first + second
        checksum = zlib.crc32(os.fsencode(name) + body).to_bytes(4, "little")
        return file.tell(), file.write(checksum + body)

    skip, cells = len(folder), array("Q")
    infos: dict[tuple[object, ...], int] = {}
    file.write(bytes(_HEADER.size))
    for path, info, times, table in videos:
        name, number = path[skip:], infos.setdefault(info[:-1], len(infos))
        key = int.from_bytes(_key(name), "little")
        cells.extend((key, *write_record(name, times, table), number))
    archives = {path[skip:]: write_record(path[skip:], b"", packed) for path, packed in listings}
    causes = {path[skip:]: cause for path, cause in causes.items()}

    rows = np.array(cells, np.uint64).reshape(-1, len(_COLUMNS))
    rows = rows[rows[:, 0].argsort()]
    text = json.dumps([list(infos), causes, archives, len(rows)]).encode()
    text += b" " * (-len(text) % 8)  # NumPy is slow on numbers that are not aligned.
    columns = (rows[:, place].astype(kind).tobytes() for place, kind in enumerate(_COLUMNS))
    directory, start = b"".join([text, *columns]), file.tell()
    file.write(directory)
    file.seek(0)
    file.write(_HEADER.pack(MARK, VERSION, start, len(text), zlib.crc32(directory, len(text))))


def _key(name: str) -> bytes:
    return hashlib.blake2s(name.encode("utf-8", "surrogateescape"), digest_size=8).digest()


def _name_starts(path: str) -> Iterator[int]:
    """Where a relative path may start in this one, the longest first."""
    return (at for at in range(len(path)) if not at or path[at - 1] == "/")
