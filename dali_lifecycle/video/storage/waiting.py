"""Waiting for storage: trying again after a passing failure, and giving up when told to stop."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from ...errors import StorageError

PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0)
"""Seconds between the tries of one read."""
POLL_SECONDS = 0.05
PARALLEL_REQUESTS = 32

T = TypeVar("T")
R = TypeVar("R")

_check: ContextVar[Callable[[], None]] = ContextVar("check_stop", default=lambda: None)
# Not the module's own generator, whose state belongs to the user's script.
_jitter = random.SystemRandom()


class PassingFailure(Exception):
    """Another try may succeed. Its text is the cause."""


@contextmanager
def interruptible(check: Callable[[], None]) -> Iterator[None]:
    """While this thread waits for storage it calls `check`, which may raise to give up."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def check_stop() -> None:
    _check.get()()


def retried(name: str, call: Callable[[], T]) -> T:
    """Raises `StorageError` if `call` keeps raising `PassingFailure`."""
    for pause in (*PAUSES, 0):
        try:
            return call()
        except PassingFailure as failure:
            cause = str(failure)
        # Ranks that failed together should not all come back at the same moment.
        until = time.monotonic() + pause * _jitter.uniform(0.7, 1.3)
        while (left := until - time.monotonic()) > 0:
            check_stop()
            time.sleep(min(left, POLL_SECONDS))
    raise StorageError(
        f'Reading "{name}" failed {len(PAUSES) + 1} times: {cause}. The file is not at fault. Try '
        "again once the disk or the server works; a loader goes on from the same batch."
    )


def in_parallel(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`call` for each item, with many requests under way. An error or Ctrl-C stops them all."""
    ended, outer = threading.Event(), _check.get()
    results: dict[int, R] = {}
    numbers, errors = iter(range(len(items))), list[BaseException]()

    def check() -> None:
        outer()
        if ended.is_set():
            raise CancelledError

    def work() -> None:
        with interruptible(check):
            try:
                for number in numbers:
                    check()
                    results[number] = call(items[number])
            except BaseException as error:
                errors.append(error)
                ended.set()

    with ThreadPoolExecutor(PARALLEL_REQUESTS, "dali-lifecycle storage") as threads:
        try:
            for worker in [threads.submit(work) for _ in items[:PARALLEL_REQUESTS]]:
                worker.result()
        finally:
            ended.set()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]
