"""Python threads that run calls in turn."""

import queue
import threading
import time
from collections.abc import Callable


class Workers:
    """Unlike those of `concurrent.futures`, its threads cannot keep the process from exiting."""

    def __init__(self, name: str, count: int) -> None:
        self._name = f"dali-lifecycle {name}"
        self._count = count
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._stopped = False
        self.busy_seconds = 0.0
        """Of a thread, on average."""

    def submit(self, call: Callable[[], None]) -> None:
        """`call` must not raise. Raises `RuntimeError` if the system refuses a thread."""
        with self._lock:
            if self._stopped:
                return
            if self._unfinished >= len(self._threads) < self._count:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._unfinished += 1
            self._calls.put(call)

    def stop(self) -> None:
        """Drop the calls that have not begun."""
        with self._lock:
            self._stopped = True
            for _ in self._threads:
                self._calls.put(None)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            started = time.perf_counter()
            if not self._stopped:
                call()
            del call  # It refers to a batch.
            with self._lock:
                self._unfinished -= 1
                self.busy_seconds += (time.perf_counter() - started) / self._count
