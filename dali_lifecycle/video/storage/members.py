"""Files inside an archive, read in place.

Unless a read shows the archive to have the version that was listed, another member may lie at the
old place. The member's header and its row's texts must then be as they were.
"""

import zlib
from typing import BinaryIO

from .archives import STORED, Entry, opened
from .protocol import BufferedFile, Changed, StoredFile, Version
from .urls import is_url

NEAR_BYTES = 2**16
"""A request to a server grows by so much to take in a header or a text."""
_CRC_BYTES = 2**24
MOVED = "lies in an archive that has changed since it was indexed"


class Member:
    """A `StoredFile` that lies where a listing of its archive, at the version `listed`, has it."""

    def __init__(
        self, name: str, archive: StoredFile, listed: Version, entry: Entry, checked: bool = True
    ) -> None:
        entry.refuse_if_unreadable()
        self.name = name
        self.archive = archive
        self._listed = listed
        self._entry = entry
        self._checked = checked
        self._inflated: tuple[bytes, Version | None] | None = None
        self._summed = self._crc = 0
        """How many bytes have been read from the start on, and their CRC."""

    def version(self) -> Version:
        return Version(self._entry.size, self._listed.changed_ns, self._listed.status_ns)

    def read(self, start: int, end: int) -> tuple[bytes, Version | None]:
        if self._entry.method == STORED:
            data, version = self._read_stored(start, end)
            self._add_to_crc(start, data)
            return data, version
        if self._inflated is None:
            stored, version = self._read_stored(0, self._entry.stored_size)
            try:
                self._inflated = self._entry.unpacked(stored), version
            except zlib.error:
                raise Changed("is damaged: it cannot be inflated, or has a wrong CRC") from None
        return self._inflated[0][start:end], self._inflated[1]

    def open(self) -> BinaryIO:
        return BufferedFile(self).open()

    def place(self) -> tuple[StoredFile, int] | None:
        """Its archive and where it starts there, unless it is compressed."""
        return (self.archive, self._entry.offset) if self._entry.method == STORED else None

    def unchecked(self) -> "Member":
        """For a caller that has checksums of its own, and calls `check_texts`."""
        return Member(self.name, self.archive, self._listed, self._entry, checked=False)

    def check_texts(self, version: Version) -> None:
        """Raises `Changed` if the archive, which has this version, has other texts for its row."""
        if version.size != self._listed.size:
            raise Changed(MOVED)
        if not version.proves(self._listed):
            self._check(self._entry.text_seals)

    def check_crc(self) -> None:
        """Read what is still missing for a zip file's CRC to count."""
        entry = self._entry
        if entry.crc is not None and entry.method == STORED:
            for start in range(self._summed, entry.size, _CRC_BYTES):
                self.read(start, start + _CRC_BYTES)

    def _read_stored(self, start: int, end: int) -> tuple[bytes, Version | None]:
        entry = self._entry
        start, end = (entry.offset + min(at, entry.stored_size) for at in (start, end))
        seals, first, last = entry.seal + entry.text_seals, start, end
        if self._checked and is_url(self.name):
            for begins, ends, _ in opened(seals):
                if start - NEAR_BYTES <= begins and ends <= end + NEAR_BYTES:
                    first, last = min(first, begins), max(last, ends)
        data, version = self.archive.read(first, last)
        if self._listed.proves(version):
            return data[start - first : end - first], self.version()
        if self._checked and entry.size:
            now = version or self.archive.version()
            # A listing of version 1 has no seals, so there the version has to do.
            if now.size != self._listed.size or not (entry.seal or now == self._listed):
                raise Changed(MOVED)
            self._check(seals, first, data)
        return data[start - first : end - first], None

    def _check(self, seals: str, first: int = 0, data: bytes = b"") -> None:
        """`data` is what has just been read, from `first` on."""
        for start, end, checksum in opened(seals):
            found = data[start - first : end - first]
            if start < first or len(found) < end - start:
                found = self.archive.read(start, end)[0]
            if zlib.crc32(found) != checksum:
                raise Changed(MOVED)

    def _add_to_crc(self, start: int, data: bytes) -> None:
        entry, end = self._entry, start + len(data)
        if self._checked and entry.crc is not None and start <= self._summed < end:
            crc = zlib.crc32(memoryview(data)[self._summed - start :], self._crc)
            if end == entry.size and crc != entry.crc:
                raise Changed("is damaged: it has a wrong CRC")
            self._summed, self._crc = end, crc
