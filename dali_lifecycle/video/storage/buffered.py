"""Reading a file in large blocks, for code that asks for a few bytes at a time."""

import io
from collections import deque
from typing import BinaryIO, cast

from .protocol import Changed, StoredFile, Unreadable, Version


class BufferedFile:
    """A `StoredFile` that keeps the last blocks of another."""

    def __init__(self, file: StoredFile, block_bytes: int = 2**18, blocks: int = 4) -> None:
        self.name = file.name
        self._file = file
        self._version = file.version()
        self._block_bytes = block_bytes
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=blocks)
        """Each with its place in the file, the newest first."""

    def version(self) -> Version:
        return self._version

    def read(self, start: int, end: int) -> tuple[bytes, Version]:
        end, pieces = min(end, self._version.size), []
        while start < end:
            first, block = self._block_at(start, end)
            pieces.append(block[start - first : end - first])
            start = first + len(block)
        return b"".join(pieces), self._version

    def find(self, data: bytes, start: int, slack: int) -> int:
        """How far after `start` these bytes lie, if at most `slack`. Else -1."""
        first, block = self._blocks[0] if self._blocks else (0, b"")
        if first <= start and block.startswith(data, start - first):
            return 0
        return self.read(start, start + len(data) + slack)[0].find(data)

    def open(self) -> BinaryIO:
        if self._version.is_folder:
            raise Unreadable("is not a regular file")
        return cast(BinaryIO, _Cursor(self))

    def _block_at(self, start: int, end: int) -> tuple[int, bytes]:
        blocks = tuple(self._blocks)  # Another thread may add one.
        for first, block in blocks:
            if first <= start < first + len(block):
                return first, block
        held = (first for first, _ in blocks if first > start)
        end = min(max(end, start + self._block_bytes), self._version.size, *held)
        block, version = self._file.read(start, end)
        if len(block) < end - start or version not in (None, self._version):
            raise Changed("was being written to while it was read")
        self._blocks.appendleft((start, block))
        return start, block


class _Cursor(io.RawIOBase):
    def __init__(self, file: BufferedFile) -> None:
        self._file = file
        self._size = file.version().size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("The position is before the start of the file.")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        data, _ = self._file.read(self._at, self._size if size < 0 else self._at + size)
        self._at += len(data)
        return data
