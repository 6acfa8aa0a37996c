"""How processes that share the index take turns. The system frees a dead process's locks."""

import errno
import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Claims:
    """The videos that this process is scanning. Each is a lock on one byte of an empty file."""

    def __init__(self, file: Path) -> None:
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)

    def take(self, path: str) -> bool:
        """False if another process has it. Where locks do not work, each process scans alone."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(path))
        except (OSError, ValueError) as error:
            return getattr(error, "errno", None) not in (errno.EACCES, errno.EAGAIN)
        return True

    def release(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError, ValueError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _byte_of(path))

    def close(self) -> None:
        """Release them all."""
        with suppress(OSError):
            os.close(self._descriptor)


def _byte_of(path: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(path), digest_size=7).digest(), "big")


@contextmanager
def one_at_a_time(file: Path) -> Iterator[None]:
    """Wait for the other threads and processes that are in such a block."""
    with file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
