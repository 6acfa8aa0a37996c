"""Scanning files side by side, in a way that can be stopped at once.

Run as a module, it is a process that scans for one thread.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path

from ...errors import LifecycleError
from ..scanning.scan import Scan, scan
from ..storage import StoredFile, SystemLimitError, Unreadable, interruptible
from .child import ChildProcess, serve
from .migration import migrated


class Scanners:
    """A pool of threads. A scan holds the GIL, so for many files each thread uses a process."""

    def __init__(self, count: int, in_processes: bool) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, "dali-lifecycle index")
        self._in_processes = in_processes
        self._processes: dict[int, ChildProcess] = {}
        self._stopped = False

    def submit(self, file: StoredFile, folder: Path) -> "Future[Scan | str]":
        """The result is a scan, an older version's entry that holds, or why there is neither."""
        return self._threads.submit(self._scan, file, folder)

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

    def _scan(self, file: StoredFile, folder: Path) -> Scan | str:
        if self._in_processes:
            thread = threading.get_ident()
            try:
                result = self._ask_process(thread, file, folder)
            except (OSError, EOFError):
                if self._end_process(thread):
                    return "crashes the decoder"
                self._in_processes = False
            else:
                if isinstance(result, LifecycleError):
                    raise result
                return result
        self._check_stop()
        return _examine(file, folder, self._check_stop)

    def _ask_process(
        self, thread: int, file: StoredFile, folder: Path
    ) -> Scan | str | LifecycleError:
        if thread not in self._processes:
            self._processes[thread] = ChildProcess(__name__)
        self._check_stop()
        return self._processes[thread].ask(file, folder)  # type: ignore[no-any-return]

    def _end_process(self, thread: int) -> bool:
        """Returns whether it had crashed."""
        process = self._processes.pop(thread, None)
        return process is not None and process.close()


def _examine(file: StoredFile, folder: Path, check_stop: Callable[[], None]) -> Scan | str:
    try:
        with interruptible(check_stop):
            kept = migrated(file, folder)
        return kept or scan(file, check_stop)
    except Unreadable as error:
        return str(error)


def _answer(file: StoredFile, folder: Path) -> Scan | str | LifecycleError:
    try:
        return _examine(file, folder, lambda: None)
    except SystemLimitError:
        raise  # This process ends, and the thread then meets the limit and reports it.
    except LifecycleError as error:
        return error


if __name__ == "__main__":
    serve(_answer)
