"""What every kind of storage offers, how it fails, and a buffer over any of them."""

import errno
import io
import os
from collections import deque
from typing import BinaryIO, NamedTuple, Protocol, cast

from ...errors import StorageError

FOLDER_SIZE = -1
"""In the `Version` of a folder, which stays the same while the folder has the same names."""

_EXHAUSTED = {
    errno.EMFILE: "Close some files, or raise the limit with `ulimit -n`.",
    errno.ENFILE: "Close some files, or raise the machine's fs.file-max.",
    errno.ENOMEM: "Free some memory.",
}


class Unreadable(Exception):
    """Its text completes the sentence that starts with a file's name."""


class Changed(Unreadable):
    """The file is not as it was a moment ago, or as its index has it. Look again, and try again."""


class SystemLimitError(StorageError):
    """The process or the machine has run out of something. No video is at fault."""


class Version(NamedTuple):
    """While a file has the same version, it has the same bytes."""

    size: int
    changed_ns: int
    """When the content was last changed (mtime). Copying tools can keep this time.

    For a URL, this and `status_ns` are a checksum of what the server says, such as its ETag.
    It is negative if the server says nothing better than a date.
    """
    status_ns: int
    """When anything about the file was last changed (ctime). No tool can keep this one."""

    @property
    def is_folder(self) -> bool:
        return self.size == FOLDER_SIZE

    @property
    def is_sure(self) -> bool:
        """False where a server gives no ETag. The bytes may then change under one version."""
        return self.status_ns >= 0

    def proves(self, other: "Version | None") -> bool:
        """Whether a file of this version has the bytes of one of the other."""
        return self == other and self.is_sure


class StoredFile(Protocol):
    """One file. It holds nothing open, and can be pickled.

    Each method raises `Unreadable` if the file is at fault, and `StorageError` if it is not.
    """

    @property
    def name(self) -> str: ...

    def version(self) -> Version: ...

    def read(self, start: int, end: int) -> tuple[bytes, Version | None]:
        """The bytes from `start` up to `end` or the file's end, and the version they came from.

        The version is None where it would cost another request.
        """


def refuse_if_exhausted(error: Exception) -> None:
    """Raise if an error of the system or of FFmpeg says nothing about the file."""
    number = getattr(error, "errno", None)
    if number in _EXHAUSTED:
        raise SystemLimitError(
            f"Videos cannot be read: {os.strerror(number)}. The files are not at fault. "
            f"{_EXHAUSTED[number]}"
        ) from error


class BufferedFile:
    """A `StoredFile` that keeps the last blocks of another, for code that reads a few bytes."""

    def __init__(self, file: StoredFile, block_bytes: int = 2**18, blocks: int = 4) -> None:
        self.name = file.name
        self._file = file
        self._version = file.version()
        self.size = self._version.size
        self._block_bytes = block_bytes
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=blocks)
        """Each with its place in the file, the newest first."""

    def version(self) -> Version:
        return self._version

    def read(self, start: int, end: int) -> tuple[bytes, Version]:
        return self.peek(start, end - start), self._version

    def peek(self, start: int, count: int) -> bytes:
        end, pieces = min(start + count, self.size), []
        while start < end:
            first, block = self._block_at(start, end)
            pieces.append(block[start - first : end - first])
            start = first + len(block)
        return b"".join(pieces)

    def find(self, data: bytes, start: int, slack: int) -> int:
        """How far after `start` these bytes lie, if at most `slack`. Else -1."""
        first, block = self._blocks[0] if self._blocks else (0, b"")
        if first <= start and block.startswith(data, start - first):
            return 0
        return self.peek(start, len(data) + slack).find(data)

    def open(self) -> BinaryIO:
        """A file object, for libraries that want one."""
        if self._version.is_folder:
            raise Unreadable("is not a regular file")
        return cast(BinaryIO, _Cursor(self))

    def _block_at(self, start: int, end: int) -> tuple[int, bytes]:
        blocks = tuple(self._blocks)  # Another thread may add one.
        for first, block in blocks:
            if first <= start < first + len(block):
                return first, block
        held = (first for first, _ in blocks if first > start)
        end = min(max(end, start + self._block_bytes), self.size, *held)
        block, version = self._file.read(start, end)
        if len(block) < end - start or version not in (None, self._version):
            raise Changed("was being written to while it was read")
        self._blocks.appendleft((start, block))
        return start, block


class _Cursor(io.RawIOBase):
    def __init__(self, file: BufferedFile) -> None:
        self._file = file
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._file.size)[whence]
        if at < 0:
            raise OSError("The position is before the start of the file.")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        data = self._file.peek(self._at, self._file.size if size < 0 else size)
        self._at += len(data)
        return data
