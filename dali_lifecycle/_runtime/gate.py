"""A manager serves one thread at a time, only in its own process and only until it closes."""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from .._core.interrupts import warn_if_stuck
from ..errors import UsageError

POLL_SECONDS = 0.001

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


class Gate:
    """Runs the calls of several threads one after another, in the order of their arrival.

    Waiting threads poll a queue. A lock would not do: a signal handler may interrupt a call at any
    line and call the manager again, and Ctrl-C must never leave the lock held.
    """

    def __init__(self, closed: bool = False) -> None:
        self.closed = closed
        self._pid = os.getpid()
        self._threads: deque[int] = deque()
        """The thread whose call is running, then those that wait."""
        self._running: list[object] = []
        """Holds the outermost call's caller. Each call gets a new list, which tells calls apart."""
        self._deferred: deque[Callable[[], None]] = deque()
        self._depth = 0
        self._in_hook = False

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def run(
        self, call: Callable[[], T], caller: object = None, *, even_if_closed: bool = False
    ) -> T:
        """Run `call` after those of other threads. Calls may nest. Warnings name `caller`."""
        if self.forked:
            raise UsageError(
                "This PipelineManager was made in another process and reached this one by fork, "
                "which DALI does not survive. Use a loader directly, not inside a DataLoader "
                'with workers; for several ranks use torchrun or the "spawn" start method.'
            )
        thread = threading.get_ident()
        if thread in self._threads:
            self._wait(thread)
            return self._run_now(call, caller)
        try:
            self._threads.append(thread)
            self._wait(thread)
            if self.closed and not even_if_closed:
                if threading.current_thread().daemon and not threading.main_thread().is_alive():
                    raise SystemExit  # The exit closed it. This ends the thread without a trace.
                raise UsageError(
                    "This PipelineManager is closed. Make a new one, or call teardown() instead "
                    "of close() to free memory and go on later."
                )
            return self._run_now(call, caller)
        finally:
            self._threads.remove(thread)

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Within an outermost call, let other threads' calls run meanwhile."""
        thread, inside = threading.get_ident(), (self._depth, self._running)
        if self._depth > 1:
            yield
            return
        try:
            self._depth, self._running = 0, []
            self._threads.remove(thread)
            yield
        finally:
            if thread not in self._threads:
                self._threads.append(thread)
            self._wait(thread)
            self._depth, self._running = inside

    def run_when_safe(self, call: Callable[[], None], *, in_hooks: bool = True) -> None:
        """Run a teardown now, or after the running call if this one is nested inside it.

        Signal handlers and transforms make nested calls. So do hooks, but a teardown is safe
        there and runs at once, unless `in_hooks` is False.
        """
        thread = threading.get_ident()
        nested = thread in self._threads and not self.forked
        if nested and not (in_hooks and self._in_hook and self._threads[0] == thread):
            self._deferred.append(call)
        elif not self.closed:
            self.run(call, even_if_closed=True)

    def run_from_finalizer(self, call: Callable[[], None]) -> None:
        """Run a teardown from the garbage collector, which may run on any thread at any time."""
        if self.closed or self.forked:
            return
        if self._threads:
            self._deferred.append(call)
        elif threading.current_thread() is threading.main_thread():
            self.run_when_safe(call)
        else:
            # This may be one of the very threads that the teardown waits for.
            threading.Thread(target=self.run_when_safe, args=(call,), daemon=False).start()

    def run_hook(self, hook: Callable[[], None]) -> None:
        """Within a call, run a user's hook, which may tear loaders down at once."""
        before = self._in_hook
        try:
            self._in_hook = True
            hook()
        finally:
            self._in_hook = before

    def run_deferred(self) -> None:
        """Run the teardowns that were put off, unless this call is nested in another."""
        while self._deferred and self._depth == 1:
            self._deferred.popleft()()

    def is_free_within(self, seconds: float) -> bool:
        """Wait for the call that is running now, if there is one."""
        deadline = time.monotonic() + seconds
        running = self._running
        while self._threads and self._running is running:
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _wait(self, thread: int) -> None:
        if self._threads[0] != thread:
            with warn_if_stuck(self._describe_wait):
                while self._threads[0] != thread:
                    time.sleep(POLL_SECONDS)

    def _run_now(self, call: Callable[[], T], caller: object) -> T:
        before = self._depth, self._in_hook, self._running
        try:
            self._depth, self._in_hook = self._depth + 1, False
            self._running = self._running or [caller]
            return call()
        finally:
            try:
                self.run_deferred()
            finally:
                self._depth, self._in_hook, self._running = before

    def _describe_wait(self) -> str:
        caller = next(iter(self._running), None)
        name = "the manager" if caller is None else repr(caller)
        return f"A call waits for another thread's call to {name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self.closed,)


def one_at_a_time(method: Method) -> Method:
    """Run a method through the `Gate` of its object's `_residency`."""

    @functools.wraps(method)
    def guarded(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self._residency.gate.run(lambda: method(self, *arguments, **keywords), self)

    return cast(Method, guarded)
