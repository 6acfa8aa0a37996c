"""Files that the operating system can open."""

import errno
import os
import stat
from typing import BinaryIO, NamedTuple

from .protocol import FOLDER_SIZE, BufferedFile, Unreadable, Version, refuse_if_exhausted
from .waiting import PassingFailure, retried

_PASSING = {
    errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ECONNRESET,
    errno.ECONNABORTED, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN,
    errno.ENETUNREACH,
}  # fmt: skip
"""What a failing disk or a network's file system reports."""


class LocalFile(NamedTuple):
    """A `StoredFile` whose name is a path."""

    name: str

    def version(self) -> Version:
        return retried(self.name, self._stat)

    def read(self, start: int, end: int) -> tuple[bytes, Version]:
        return retried(self.name, lambda: self._read(start, end))

    def open(self) -> BinaryIO:
        return BufferedFile(self).open()

    def names(self) -> list[str]:
        """Of what the folder holds."""
        return retried(self.name, self._list)

    def _list(self) -> list[str]:
        try:
            return os.listdir(self.name)
        except (OSError, ValueError) as error:
            raise _explained(error, "cannot be listed") from None

    def _stat(self) -> Version:
        try:
            if stat.S_ISDIR((status := os.stat(self.name)).st_mode):
                return Version(FOLDER_SIZE, status.st_mtime_ns, status.st_ctime_ns)
            return _version(status)
        except (OSError, ValueError) as error:
            raise _explained(error, "cannot be opened") from None

    def _read(self, start: int, end: int) -> tuple[bytes, Version]:
        # This runs for every clip, and each system call hands over the GIL, so it makes only four.
        try:
            # Without O_NONBLOCK, opening a pipe would wait for a writer for ever.
            descriptor = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise _explained(error, "cannot be opened") from None
        try:
            data, version = os.pread(descriptor, end - start, start), _version(os.fstat(descriptor))
            # One call gives at most 2 GiB, and less if the disk fails part of the way.
            while (at := start + len(data)) < min(end, version.size):
                if not (more := os.pread(descriptor, end - at, at)):
                    break
                data += more
            return data, version
        except OSError as error:
            raise _explained(error, "cannot be read") from None
        finally:
            os.close(descriptor)


def _explained(error: Exception, failure: str) -> Exception:
    refuse_if_exhausted(error)
    number, cause = getattr(error, "errno", None), getattr(error, "strerror", error)
    if number in _PASSING:
        return PassingFailure(cause)
    if number in (errno.ENOENT, errno.ENOTDIR):
        return Unreadable("does not exist")
    if number in (errno.EISDIR, errno.ESPIPE, errno.ENXIO):
        return Unreadable("is not a regular file")
    return Unreadable(f"{failure} ({cause})")


def _version(status: os.stat_result) -> Version:
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("is not a regular file")
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
