"""Files that the operating system can open, and files in memory."""

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .protocol import FOLDER_SIZE, Unreadable, Version, refuse_if_exhausted
from .waiting import T, TransientError, retried

_TRANSIENT = {
    errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNRESET,
    errno.ECONNABORTED, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN,
    errno.ENETUNREACH,
}  # fmt: skip
"""What a failing disk or a network's file system reports."""


class LocalFile(NamedTuple):
    """A `StoredFile` whose name is a path."""

    name: str

    def version(self) -> Version:
        status = retried(self.name, partial(_explaining, os.stat, self.name))
        if stat.S_ISDIR(status.st_mode):
            return Version(FOLDER_SIZE, status.st_mtime_ns, status.st_ctime_ns)
        return _version(status)

    def read(self, start: int, end: int) -> tuple[bytes, Version]:
        return retried(self.name, partial(_explaining, _read, self.name, start, end))

    def names(self) -> list[str]:
        """Of what the folder holds."""
        return retried(self.name, partial(_explaining, os.listdir, self.name))


@dataclass(frozen=True)
class MemoryFile:
    """A `StoredFile` that holds its bytes."""

    name: str
    data: bytes = field(repr=False)

    def version(self) -> Version:
        return Version(len(self.data), 0, 0)

    def read(self, start: int, end: int) -> tuple[bytes, Version]:
        return self.data[start:end], self.version()


def _read(path: str, start: int, end: int) -> tuple[bytes, Version]:
    # This runs for every clip, and each system call hands over the GIL, so it makes only four.
    # Without O_NONBLOCK, opening a pipe would wait for a writer for ever.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data, version = os.pread(descriptor, end - start, start), _version(os.fstat(descriptor))
        # One call gives at most 2 GiB, and less if the disk fails part of the way.
        while (at := start + len(data)) < min(end, version.size):
            if not (more := os.pread(descriptor, end - at, at)):
                break
            data += more
        return data, version
    finally:
        os.close(descriptor)


def _explaining(call: Callable[..., T], *arguments: object) -> T:
    """Call the system, and turn its errors into ours."""
    try:
        return call(*arguments)
    except (OSError, ValueError) as error:
        refuse_if_exhausted(error)
        number, cause = getattr(error, "errno", None), getattr(error, "strerror", error)
    if number in _TRANSIENT:
        raise TransientError(cause)
    if number in (errno.ENOENT, errno.ENOTDIR):
        raise Unreadable("does not exist")
    if number in (errno.EISDIR, errno.ESPIPE, errno.ENXIO):
        raise Unreadable("is not a regular file")
    raise Unreadable(f"cannot be read ({cause})")


def _version(status: os.stat_result) -> Version:
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("is not a regular file")
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
