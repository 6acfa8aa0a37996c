"""Decoding sound in other processes. Run as a module, it is one of them.

PyAV hands over the GIL about ten times for each packet, and a second of sound has fifty packets.
Beside a training loop, each of those can mean a wait. A request to a process takes a few in all.
"""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from ..storage import Unreadable
from .sound import Samples, Stretch, decode_sound

SOUNDS_WORTH_PROCESSES = 16
"""A peek, or a session as short as one, starts none."""
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)


class _Process:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        paths = os.pathsep.join(sys.path)
        with theirs:
            # Not multiprocessing: fork is unsafe beside CUDA, and spawn runs the script again.
            self.child = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the training process alone.
            )
        self._ready = False

    def is_ready(self) -> bool:
        self._ready = self._ready or (self.pipe.poll() and self.pipe.recv())
        return self._ready

    def close(self) -> int:
        self.child.kill()
        self.pipe.close()
        return self.child.wait()


class SoundProcesses:
    """A process for each thread that calls `decode`. They decide speed, and never a sample."""

    def __init__(self) -> None:
        self._processes: dict[int, _Process | None] = {}
        """By thread. None where the process has failed."""
        self._lock = threading.Lock()
        self._stopped = False
        self._count = 0

    def decode(self, wanted: Stretch) -> Samples:
        """The thread does the work itself while its process starts, and if that has failed."""
        thread = threading.get_ident()
        try:
            with self._lock:
                self._count += 1
                worth_it = self._count > SOUNDS_WORTH_PROCESSES and not self._stopped
                if worth_it and thread not in self._processes:
                    self._processes[thread] = _Process()
                process = self._processes.get(thread)
            if process is not None and process.is_ready():
                process.pipe.send(wanted)
                if (samples := process.pipe.recv()) is not None:
                    return samples  # type: ignore[no-any-return]
        except (OSError, EOFError):
            with self._lock:
                failed, self._processes[thread] = self._processes.get(thread), None
            if failed is not None and -failed.close() in _CRASHES:
                del self._processes[thread]
                raise Unreadable("has sound that crashes the decoder") from None
        if self._stopped:
            raise CancelledError
        return decode_sound(wanted)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in filter(None, self._processes.values()):
                process.child.kill()

    def close(self) -> None:
        """Once its threads have ended."""
        for process in filter(None, list(self._processes.values())):
            process.close()


def _serve() -> None:
    pipe = Connection(sys.stdin.fileno())
    pipe.send(True)
    with suppress(EOFError):
        while True:
            wanted, samples = pipe.recv(), None
            with suppress(Exception):  # The thread then meets the same error, and reports it.
                samples = decode_sound(wanted)
            pipe.send(samples)


if __name__ == "__main__":
    _serve()
