"""Scanning files side by side, in a way that can be stopped at once.

Run as a module, it is a worker that scans each pickled job on its input.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

from ...errors import LifecycleError
from ..storage import StoredFile, SystemLimitError, Unreadable, interruptible
from .released import is_in_doubt, with_sound
from .scan import Scan, scan

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)


class Scanners:
    """A pool of threads. A scan holds the GIL, so for many files each thread uses a process."""

    def __init__(self, count: int, in_processes: bool) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, "dali-lifecycle index")
        self._in_processes = in_processes
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._stopped = False

    def submit(self, file: StoredFile, released: Scan | None) -> "Future[Scan | str]":
        """The result is a scan, an older version's entry that holds, or why there is neither."""
        return self._threads.submit(self._scan, file, released)

    def flush(self) -> None:
        """Start all that was submitted. Here it has started already."""

    def close(self) -> None:
        self._stopped = True
        for process in list(self._processes.values()):
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for thread in list(self._processes):
            self._end_process(thread)

    def _check_stop(self) -> None:
        if self._stopped:
            raise CancelledError

    def _scan(self, file: StoredFile, released: Scan | None) -> Scan | str:
        if self._in_processes:
            thread = threading.get_ident()
            try:
                result = self._ask_process(thread, file, released)
            except (OSError, EOFError, pickle.UnpicklingError):
                if -self._end_process(thread) in _CRASHES:
                    return "crashes the decoder"
                self._in_processes = False
            else:
                if isinstance(result, LifecycleError):
                    raise result
                return result
        self._check_stop()
        return _examine(file, released, self._check_stop)

    def _ask_process(
        self, thread: int, file: StoredFile, released: Scan | None
    ) -> Scan | str | LifecycleError:
        if thread not in self._processes:
            # Not multiprocessing: fork is unsafe beside CUDA, and spawn runs the script again.
            paths = os.pathsep.join(sys.path)
            self._processes[thread] = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
            )
        self._check_stop()
        process = self._processes[thread]
        assert process.stdin is not None and process.stdout is not None
        pickle.dump((file, released), process.stdin)
        process.stdin.flush()
        result: Scan | str | LifecycleError = pickle.load(process.stdout)
        return result

    def _end_process(self, thread: int) -> int:
        if (process := self._processes.pop(thread, None)) is None:
            return 0
        with suppress(OSError), process:
            process.kill()
        return process.wait()


def _examine(file: StoredFile, released: Scan | None, check_stop: Callable[[], None]) -> Scan | str:
    try:
        with interruptible(check_stop):
            if released is not None and not is_in_doubt(file, released.info):
                return released._replace(info=with_sound(file, released.info))
        return scan(file, check_stop)
    except Unreadable as error:
        return str(error)


def _serve() -> None:
    # If the system runs out of something, the worker ends, and the main process reports it.
    with suppress(EOFError, SystemLimitError):
        while True:
            file, released = pickle.load(sys.stdin.buffer)
            try:
                result: Scan | str | LifecycleError = _examine(file, released, lambda: None)
            except SystemLimitError:
                raise
            except LifecycleError as error:
                result = error
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
