"""How processes that share the index take turns. The system frees a dead process's locks."""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_POLL_SECONDS = 0.002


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


class SharedLock:
    """Many processes may hold it together, or one alone. Where locks do not work, it is free."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    @contextmanager
    def held(self, may_wait: Callable[[], bool], alone: bool = False) -> Iterator[None]:
        """Raises `BlockingIOError` if it is still taken when `may_wait` says no."""
        try:
            while not self._try(fcntl.LOCK_EX if alone else fcntl.LOCK_SH):
                if not may_wait():
                    raise BlockingIOError("another process keeps it locked")
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            if self._file is not None:
                self._try(fcntl.LOCK_UN)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _try(self, operation: int) -> bool:
        try:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("a+b", buffering=0)
            fcntl.flock(self._file, operation | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


@contextmanager
def one_at_a_time(file: Path) -> Iterator[None]:
    """Wait for the other threads and processes that are in such a block."""
    with file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
