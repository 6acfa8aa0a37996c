"""Files and folders inside an archive, read in place.

Unless a read shows the archive to have the version that was listed, another member may lie at the
old place. The member's header and its row's texts must then be as they were.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from .archives import STORED, MemberInfo, unpack_range_crcs
from .protocol import FOLDER_SIZE, Changed, StoredFile, Unreadable, Version
from .urls import is_url

NEAR_BYTES = 2**16
"""A request to a server grows by so much to take in a header or a text."""
_CRC_BYTES = 2**24
_MOVED = "lies in an archive that has changed since it was indexed"


class Member:
    """A `StoredFile` that lies where a listing of its archive, at the version `listed`, has it."""

    def __init__(
        self, name: str, archive: StoredFile, listed: Version, info: MemberInfo, check: bool = True
    ) -> None:
        info.refuse_if_unreadable()
        self.name = name
        self.archive = archive
        self._listed = listed
        self._info = info
        self._checks = check
        self._inflated: tuple[bytes, Version | None] | None = None
        self._crc_end = self._crc = 0
        """How many bytes have been read from the start on, and their CRC."""

    def version(self) -> Version:
        return Version(self._info.size, self._listed.changed_ns, self._listed.status_ns)

    def read(self, start: int, end: int) -> tuple[bytes, Version | None]:
        if self._info.method == STORED:
            data, version = self._read_stored(start, end)
            self._add_to_crc(start, data)
            return data, version
        if self._inflated is None:
            stored, version = self._read_stored(0, self._info.stored_size)
            try:
                self._inflated = self._info.unpacked(stored), version
            except zlib.error:
                raise Changed("is damaged: it cannot be inflated, or has a wrong CRC") from None
        return self._inflated[0][start:end], self._inflated[1]

    def in_archive(self, start: int, end: int) -> tuple[StoredFile, int, int]:
        """The same range as one of the archive, unless this member is compressed."""
        if self._info.method != STORED:
            return self, start, end
        return self.archive, self._info.offset + start, self._info.offset + end

    def unchecked(self) -> "Member":
        """For a caller that has checksums of its own, and calls `check_texts`."""
        return Member(self.name, self.archive, self._listed, self._info, check=False)

    def check_texts(self, version: Version) -> None:
        """Raises `Changed` if the archive, which has this version, has other texts for its row."""
        if version.size != self._listed.size:
            raise Changed(_MOVED)
        if not version.proves(self._listed):
            self._check(self._info.text_crcs)

    def check_crc(self) -> None:
        """Read what is still missing for a zip file's CRC to count."""
        info = self._info
        if info.crc is not None and info.method == STORED:
            for start in range(self._crc_end, info.size, _CRC_BYTES):
                self.read(start, start + _CRC_BYTES)

    def _read_stored(self, start: int, end: int) -> tuple[bytes, Version | None]:
        info = self._info
        start, end = (info.offset + min(at, info.stored_size) for at in (start, end))
        crcs, first, last = info.header_crc + info.text_crcs, start, end
        if self._checks and is_url(self.name):
            for begins, ends, _ in unpack_range_crcs(crcs):
                if start - NEAR_BYTES <= begins and ends <= end + NEAR_BYTES:
                    first, last = min(first, begins), max(last, ends)
        data, version = self.archive.read(first, last)
        if self._listed.proves(version):
            return data[start - first : end - first], self.version()
        if self._checks and info.size:
            now = version or self.archive.version()
            # A listing of version 1 has no CRCs of headers, so there the version has to do.
            if now.size != self._listed.size or not (info.header_crc or now == self._listed):
                raise Changed(_MOVED)
            self._check(crcs, first, data)
        return data[start - first : end - first], None

    def _check(self, crcs: str, first: int = 0, data: bytes = b"") -> None:
        """`data` is what has just been read, from `first` on."""
        for start, end, checksum in unpack_range_crcs(crcs):
            found = data[start - first : end - first]
            if start < first or len(found) < end - start:
                found = self.archive.read(start, end)[0]
            if zlib.crc32(found) != checksum:
                raise Changed(_MOVED)

    def _add_to_crc(self, start: int, data: bytes) -> None:
        info, end = self._info, start + len(data)
        if self._checks and info.crc is not None and start <= self._crc_end < end:
            crc = zlib.crc32(memoryview(data)[self._crc_end - start :], self._crc)
            if end == info.size and crc != info.crc:
                raise Changed("is damaged: it has a wrong CRC")
            self._crc_end, self._crc = end, crc


class ArchiveFolder(NamedTuple):
    """A `StoredFile` that has members and no bytes."""

    name: str
    archive: StoredFile
    listed: Version
    members: Mapping[str, MemberInfo]

    def version(self) -> Version:
        return self.listed._replace(size=FOLDER_SIZE)

    def read(self, start: int, end: int) -> NoReturn:
        raise Unreadable("is not a regular file")
