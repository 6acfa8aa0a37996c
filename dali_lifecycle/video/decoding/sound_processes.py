"""Decoding sound in other processes. Run as a module, it is one of them.

PyAV hands over the GIL about ten times for each packet, and a second of sound has fifty packets.
Beside a training loop, each of those can mean a wait. A request to a process takes a few in all.
"""

import threading
from concurrent.futures import CancelledError
from contextlib import suppress

from ..index.child import ChildProcess, serve
from ..storage import Unreadable
from .sound import Samples, Stretch, decode_sound

SOUNDS_WORTH_PROCESSES = 16
"""A peek, or a session as short as one, starts none."""


class SoundProcesses:
    """A process for each thread that calls `decode`. They decide speed, and never a sample."""

    def __init__(self) -> None:
        self._processes: dict[int, ChildProcess | None] = {}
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
                    self._processes[thread] = ChildProcess(__name__)
                process = self._processes.get(thread)
            if process and process.is_ready() and (samples := process.ask(wanted)) is not None:
                return samples  # type: ignore[no-any-return]
        except (OSError, EOFError):
            with self._lock:
                failed, self._processes[thread] = self._processes.get(thread), None
            if failed is not None and failed.close():
                del self._processes[thread]
                raise Unreadable("has sound that crashes the decoder") from None
        if self._stopped:
            raise CancelledError
        return decode_sound(wanted)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in filter(None, self._processes.values()):
                process.kill()

    def close(self) -> None:
        """Once its threads have ended."""
        for process in filter(None, list(self._processes.values())):
            process.close()


def _decode_or_none(wanted: Stretch) -> Samples | None:
    with suppress(Exception):  # The thread then meets the same error, and reports it.
        return decode_sound(wanted)
    return None


if __name__ == "__main__":
    serve(_decode_or_none)
