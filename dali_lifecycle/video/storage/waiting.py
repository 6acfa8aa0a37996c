"""Waiting for storage: trying again after a passing failure, and giving up when told to stop."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from ...errors import StorageError
from ..workers import POLL_SECONDS, ThreadPool, check_cancelled

PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0)
"""Seconds between the tries of one read."""
LONGEST_WAIT = 900
"""Seconds that a server may ask for. The Hub's rate limit starts anew every 300."""
PARALLEL_REQUESTS = 32

T = TypeVar("T")
R = TypeVar("R")

_check: ContextVar[Callable[[], None]] = ContextVar("check_stop", default=lambda: None)
# Not the module's own generator, whose state belongs to the user's script.
_jitter = random.SystemRandom()
_left_alone_until: dict[str, float] = {}

log = logging.getLogger("dali_lifecycle")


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
    check_cancelled()


def retried(name: str, call: Callable[[], T]) -> T:
    """Raises `StorageError` if `call` keeps raising `PassingFailure`."""
    for pause in (*PAUSES, 0):
        try:
            return call()
        except PassingFailure as failure:
            cause = str(failure)
        # Ranks that failed together should not all come back at the same moment.
        _sleep_until(time.monotonic() + pause * _jitter.uniform(0.7, 1.3))
    raise StorageError(
        f'Reading "{name}" failed {len(PAUSES) + 1} times: {cause}. The file is not at fault. Try '
        "again once the disk or the server works; a loader goes on from the same batch."
    )


def leave_alone(site: str, seconds: float, cause: str) -> None:
    """Hold back every request of this process to a server that has asked for that."""
    if seconds > LONGEST_WAIT:
        raise StorageError(
            f"{site} answers with {cause}, and asks for a wait of {seconds:.0f} s. The loader "
            f"waits for at most {LONGEST_WAIT} s. Try again later; it goes on from the same batch."
        )
    now, before = time.monotonic(), _left_alone_until.get(site, 0)
    _left_alone_until[site] = max(before, now + seconds)
    if before <= now:
        log.warning("Waiting %.0f s, as %s asks. It answers with %s.", seconds, site, cause)


def wait_for_turn(site: str) -> None:
    while (until := _left_alone_until.get(site, 0)) > time.monotonic():
        _sleep_until(until)


def _sleep_until(until: float) -> None:
    while (left := until - time.monotonic()) > 0:
        check_stop()
        time.sleep(min(left, POLL_SECONDS))


def on_a_thread(call: Callable[[], T]) -> "Future[T]":
    """The thread is a daemon, so that a request that hangs cannot keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="dali-lifecycle request", daemon=True).start()
    return future


def in_parallel(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`call` for each item, with many requests under way. An error or Ctrl-C stops them all."""
    results: dict[int, R] = {}
    numbers = iter(range(len(items)))

    def work(outer: Callable[[], None] = _check.get()) -> None:  # noqa: B008
        with interruptible(outer):
            for number in numbers:
                check_stop()
                results[number] = call(items[number])

    with closing(ThreadPool("storage", PARALLEL_REQUESTS)) as threads:
        workers = [threads.submit(work) for _ in items[:PARALLEL_REQUESTS]]
        for worker in as_completed(workers):
            worker.result()
    return [results[number] for number in range(len(items))]
