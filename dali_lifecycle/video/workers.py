"""Work in the background: one kind of thread pool, one kind of process, one way to cancel.

Whatever waits or loops for long calls `check_cancelled`. It need not know for which pool it works,
and outside of any the call does nothing.
"""

import importlib
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

POLL_SECONDS = 0.05
"""A wait calls `check_cancelled` at least so often."""

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # It imports from where its parent does, not from the working folder.
    # Without the pad, each file's buffers would go back to the system and be faulted in again.
    "MALLOC_TOP_PAD_": str(32 * 2**20),
}

T = TypeVar("T")

_pool: ContextVar["ThreadPool | None"] = ContextVar("pool", default=None)


def lock_for_forks() -> "threading.RLock":
    """A lock for good, which a fork waits for. A child has no thread that could release it."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def is_cancelled() -> bool:
    return (pool := _pool.get()) is not None and pool.cancelled


def check_cancelled() -> None:
    if (pool := _pool.get()) is not None and pool.cancelled:
        raise CancelledError


class ThreadPool:
    """Unlike `ThreadPoolExecutor`, it can cancel calls that run, and never holds up an exit.

    Threads start when they are needed. Each may hand work to a process, with `in_process`.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name = f"dali-lifecycle {name}"
        self._count = count
        self._outer, self._cancelled = _pool.get(), False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self.busy_seconds = 0.0
        """How long a thread has worked, on average."""

    @property
    def cancelled(self) -> bool:
        """A pool that was made on another's thread is cancelled with that one."""
        return self._cancelled or (self._outer is not None and self._outer.cancelled)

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
            if self.cancelled:
                return False
            if self._unfinished >= len(self._threads) < self._count:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._unfinished += 1
            self._calls.put(partial(function, *arguments))
        return True

    def cancel(self) -> None:
        """Calls that wait are dropped, and those that run end at their next `check_cancelled`."""
        with self._lock:
            self._cancelled = True
            self._calls.put(None)

    def close(self, deadline: float | None = None) -> bool:
        """Cancel, and wait for the threads. Returns whether they ended by the monotonic time."""
        self.cancel()
        for thread in self._threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        _pool.set(self)
        _thread.may_start = True
        try:
            while (call := self._calls.get()) is not None:
                started = time.perf_counter()
                with suppress(CancelledError):
                    call()
                del call  # It may refer to a batch.
                with self._lock:
                    self._unfinished -= 1
                    self.busy_seconds += (time.perf_counter() - started) / self._count
            self._calls.put(None)  # For the next thread.
        finally:
            _end_process()


def _resolve(future: Future[T], call: Callable[[], T]) -> None:
    if is_cancelled():
        future.cancel()
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback refers to this frame.


class Crashed(Exception):
    """The call has ended its process, as by a segmentation fault."""


class _Thread(threading.local):
    may_start = False
    process: "WorkerProcess | None" = None


_thread = _Thread()


def in_process(function: Callable[..., T], *arguments: Any, wait: bool = True) -> T:
    """Call a module's function in the process of this `ThreadPool` thread. Raises `Crashed`.

    This is for work that would hold the GIL or may crash. The process decides speed and never a
    result. The thread makes the call itself if it has no process, and again if the call raised
    there, so that the error has its traceback. Without `wait`, it also does so while that starts.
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


def _end_process() -> bool:
    process, _thread.process = _thread.process, None
    return process is not None and process.close()


class WorkerProcess:
    """It works for one thread. Once it has ended, its methods raise `OSError` or `EOFError`.

    It is not started with multiprocessing: fork is unsafe beside CUDA, and spawn reruns the script.
    """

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
