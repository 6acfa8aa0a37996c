"""Files inside an archive, read in place."""

import zlib
from typing import BinaryIO

from .archives import STORED, Entry
from .buffered import BufferedFile
from .protocol import Changed, StoredFile, Version


class Member:
    """A `StoredFile` that lies where a listing of its archive, at the version `listed`, has it."""

    def __init__(self, name: str, archive: StoredFile, listed: Version, entry: Entry) -> None:
        entry.refuse_if_unreadable()
        self.name = name
        self._archive = archive
        self._listed = listed
        self._entry = entry
        self._inflated: tuple[bytes, Version | None] | None = None

    def version(self) -> Version:
        return Version(self._entry.size, self._listed.changed_ns, self._listed.status_ns)

    def read(self, start: int, end: int) -> tuple[bytes, Version | None]:
        if self._entry.method == STORED:
            return self._read_stored(start, end)
        if self._inflated is None:
            stored, version = self._read_stored(0, self._entry.stored_size)
            try:
                self._inflated = self._entry.unpacked(stored), version
            except zlib.error:
                raise Changed("is damaged: it cannot be inflated") from None
        return self._inflated[0][start:end], self._inflated[1]

    def open(self) -> BinaryIO:
        return BufferedFile(self).open()

    def place(self) -> tuple[StoredFile, int] | None:
        """Its archive and where it starts there, unless it is compressed."""
        return (self._archive, self._entry.offset) if self._entry.method == STORED else None

    def _read_stored(self, start: int, end: int) -> tuple[bytes, Version | None]:
        offset, size = self._entry.offset, self._entry.stored_size
        data, version = self._archive.read(offset + min(start, size), offset + min(end, size))
        if version is not None and version.size != self._listed.size:
            raise Changed("lies in an archive that was being written to while it was read")
        # An archive of another version may be a copy or not. The caller has to check the bytes.
        return data, self.version() if version == self._listed else None
