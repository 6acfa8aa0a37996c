"""A Python process that does work for a thread, since the work would hold the GIL.

It is not started with multiprocessing: fork is unsafe beside CUDA, and spawn runs the script again.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # It imports from where its parent does, not from the working folder.
    # Without the pad, each file's buffers would go back to the system and be faulted in again.
    "MALLOC_TOP_PAD_": str(32 * 2**20),
}


class ChildProcess:
    """Runs a module that calls `serve`. If it has ended, asking raises `OSError` or `EOFError`."""

    def __init__(self, module: str) -> None:
        self._pipe, theirs = Pipe()
        paths = os.pathsep.join(path for path in sys.path if isinstance(path, str))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **_SETTINGS, "PYTHONPATH": paths},
                start_new_session=True,  # Ctrl-C is for the script's own process alone.
            )
        self._ready = False

    def is_ready(self, wait: bool = False) -> bool:
        """Whether it has got through its imports."""
        self._ready = self._ready or ((wait or self._pipe.poll()) and self._pipe.recv())
        return self._ready

    def ask(self, *arguments: Any) -> Any:
        self.is_ready(wait=True)
        self._pipe.send(arguments)
        return self._pipe.recv()

    def kill(self) -> None:
        """Any thread may call this."""
        self._process.kill()

    def close(self) -> bool:
        """Returns whether it had crashed."""
        self.kill()
        self._pipe.close()
        return -self._process.wait() in _CRASHES


def serve(answer: Callable[..., Any]) -> None:
    """In the child. It ends with its parent, or when `answer` raises."""
    pipe = Connection(sys.stdin.fileno())
    pipe.send(True)
    with suppress(EOFError):
        while True:
            pipe.send(answer(*pipe.recv()))
