"""Files that the operating system can open."""

import os
import stat
from typing import BinaryIO, NamedTuple

from .protocol import Unreadable, Version, refuse_if_exhausted


class LocalFile(NamedTuple):
    """A `StoredFile` whose name is a path."""

    name: str

    def version(self) -> Version:
        try:
            return _version(os.stat(self.name))
        except (FileNotFoundError, NotADirectoryError):
            raise Unreadable("does not exist") from None
        except (OSError, ValueError) as error:
            refuse_if_exhausted(error)
            raise Unreadable(f"cannot be opened ({getattr(error, 'strerror', error)})") from None

    def read(self, start: int, end: int) -> tuple[bytes, Version]:
        # This runs for every clip, and each system call hands over the GIL, so it makes only four.
        descriptor = self._descriptor()
        try:
            return os.pread(descriptor, end - start, start), _version(os.fstat(descriptor))
        except OSError as error:
            raise self._explain(error, "cannot be read") from None
        finally:
            os.close(descriptor)

    def open(self) -> BinaryIO:
        descriptor = self._descriptor()
        try:
            _version(os.fstat(descriptor))
        except BaseException:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")

    def _descriptor(self) -> int:
        try:
            # Without O_NONBLOCK, opening a pipe would wait for a writer for ever.
            return os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise self._explain(error, "cannot be opened") from None

    def _explain(self, error: Exception, failure: str) -> Unreadable:
        refuse_if_exhausted(error)
        self.version()  # It raises a better reason if the file is missing, a pipe or a folder.
        return Unreadable(f"{failure} ({getattr(error, 'strerror', error)})")


def _version(status: os.stat_result) -> Version:
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("is not a regular file")
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
