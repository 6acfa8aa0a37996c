"""Threads that run calls in turn."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .cancel import Cancellation, is_cancelled
from .process import owning_a_process

T = TypeVar("T")


class ThreadPool:
    """Unlike `ThreadPoolExecutor`, it can cancel calls that run, and never holds up an exit.

    Threads start when they are needed. Each may hand work to a process, with `in_process`.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name = f"dali-lifecycle {name}"
        self._count = count
        self._cancellation = Cancellation()
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self.busy_seconds = 0.0
        """How long a thread has worked, on average."""

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Raises `RuntimeError` if the system refuses a thread."""
        future: Future[T] = Future()
        if not self.post(_resolve, future, partial(function, *arguments)):
            future.cancel()
            future.set_running_or_notify_cancel()
        return future

    def post(self, function: Callable[..., None], *arguments: Any) -> bool:
        """As `submit`, without the cost of a future. Returns whether the pool has taken the call.

        `function` starts with `check_cancelled`, and raises no other error.
        """
        with self._lock:
            if self._cancellation.cancelled:
                return False
            if self._unfinished >= len(self._threads) < self._count:
                work = partial(self._cancellation.run, self._work)
                thread = threading.Thread(target=work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._unfinished += 1
            self._calls.put(partial(function, *arguments))
        return True

    def cancel(self) -> None:
        """Calls that wait are dropped, and those that run end at their next `check_cancelled`."""
        with self._lock:
            self._cancellation.cancel()
            self._calls.put(None)

    def close(self, deadline: float | None = None) -> bool:
        """Cancel, and wait for the threads. Returns whether they ended by the monotonic time."""
        self.cancel()
        for thread in self._threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        with owning_a_process():
            while (call := self._calls.get()) is not None:
                started = time.perf_counter()
                with suppress(CancelledError):
                    call()
                del call  # It may refer to a batch.
                with self._lock:
                    self._unfinished -= 1
                    self.busy_seconds += (time.perf_counter() - started) / self._count
            self._calls.put(None)  # For the next thread.


def _resolve(future: Future[T], call: Callable[[], T]) -> None:
    if is_cancelled():
        future.cancel()
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback refers to this frame.
