"""What every kind of storage offers, and how it fails."""

import errno
import os
from typing import BinaryIO, NamedTuple, Protocol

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

    def open(self) -> BinaryIO:
        """A file object that can seek. The caller closes it."""


def refuse_if_exhausted(error: Exception) -> None:
    """Raise if an error of the system or of FFmpeg says nothing about the file."""
    number = getattr(error, "errno", None)
    if number in _EXHAUSTED:
        raise SystemLimitError(
            f"Videos cannot be read: {os.strerror(number)}. The files are not at fault. "
            f"{_EXHAUSTED[number]}"
        ) from error
