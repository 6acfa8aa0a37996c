"""A Python process that works for one thread, since the work would hold the GIL or may crash.

It is not started with multiprocessing: fork is unsafe beside CUDA, and spawn runs the script again.
"""

import importlib
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from .cancel import POLL_SECONDS, check_cancelled

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # It imports from where its parent does, not from the working folder.
    # Without the pad, each file's buffers would go back to the system and be faulted in again.
    "MALLOC_TOP_PAD_": str(32 * 2**20),
}

T = TypeVar("T")


class Crashed(Exception):
    """The call has ended its process, as by a segmentation fault."""


class _Thread(threading.local):
    may_start = False
    process: "WorkerProcess | None" = None


_thread = _Thread()


def in_process(function: Callable[..., T], *arguments: Any, wait: bool = True) -> T:
    """Call a module's function in the process of this `ThreadPool` thread. Raises `Crashed`.

    The process decides speed and never a result. The thread makes the call itself if it has no
    process, and again if the call raised there, so that the error has its traceback. Without
    `wait`, it also does so while the process starts.
    """
    try:
        if _thread.may_start and _thread.process is None:
            _thread.process = WorkerProcess(function.__module__)
        if (process := _thread.process) and process.is_ready(wait):
            for result in process.call(function, arguments):
                return result
    except (OSError, EOFError):
        if _end_process():
            raise Crashed from None
        _thread.may_start = False
    check_cancelled()
    return function(*arguments)


@contextmanager
def owning_a_process() -> Iterator[None]:
    """Within it, `in_process` may start a process for this thread."""
    _thread.may_start = True
    try:
        yield
    finally:
        _end_process()


def _end_process() -> bool:
    process, _thread.process = _thread.process, None
    return process is not None and process.close()


class WorkerProcess:
    """Once it has ended, its methods raise `OSError` or `EOFError`."""

    def __init__(self, module: str) -> None:
        self._pipe, theirs = Pipe()
        paths = os.pathsep.join(path for path in sys.path if isinstance(path, str))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({module!r})"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **_SETTINGS, "PYTHONPATH": paths},
                start_new_session=True,  # Ctrl-C is for the script's own process alone.
            )
        self._answers = select.poll()
        self._answers.register(self._pipe, select.POLLIN)
        self._ready = False

    def is_ready(self, wait: bool) -> bool:
        """Whether it has imported its module."""
        self._ready = self._ready or bool((wait or self._answers.poll(0)) and self._receive())
        return self._ready

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> list[T]:
        """A list of the result, which is empty if the function raised."""
        self._pipe.send((function, arguments))
        return list(self._receive())

    def close(self) -> bool:
        """Returns whether it had crashed."""
        self._process.kill()
        self._pipe.close()
        return -self._process.wait() in _CRASHES

    def _receive(self) -> Any:
        while not self._answers.poll(1000 * POLL_SECONDS):
            check_cancelled()
        return self._pipe.recv()


def serve(module: str) -> None:
    """What the process runs. It ends with its parent."""
    importlib.import_module(module)
    pipe = Connection(sys.stdin.fileno())
    pipe.send(True)
    with suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            results = []
            with suppress(Exception):
                results.append(function(*arguments))
            pipe.send(results)
