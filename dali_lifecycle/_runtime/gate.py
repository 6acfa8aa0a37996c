"""Who may use a manager: one thread at a time, in the process that made it, until it closes."""

import os
import threading
from typing import Any

from ..errors import UsageError


class Gate:
    """A context manager around every public call. Hooks may enter it again."""

    def __init__(self, closed: bool = False) -> None:
        self.closed = closed
        self.lock = threading.RLock()
        self._pid = os.getpid()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def __enter__(self) -> None:
        if self.forked:
            raise UsageError(
                "This PipelineManager was made in another process and reached this one by fork, "
                "which DALI does not survive. Use a loader directly, not inside a DataLoader "
                'with workers; for several ranks use torchrun or the "spawn" start method.'
            )
        if self.closed:
            raise UsageError(
                "This PipelineManager is closed. Make a new one, or call teardown() instead of "
                "close() to free memory and go on later."
            )
        if not self.lock.acquire(blocking=False):
            raise UsageError(
                "This PipelineManager is in use by another thread. Call it and its loaders from "
                "one thread at a time; they prefetch in the background by themselves."
            )

    def __exit__(self, *exception: object) -> None:
        self.lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self.closed,)
