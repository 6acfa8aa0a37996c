"""Waiting for storage: retries, the pauses that servers ask for, timeouts and parallel requests."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from contextlib import closing
from typing import Any, TypeVar

from ..._core.warn import log
from ...errors import StorageError
from ..workers import POLL_SECONDS, ThreadPool, check_cancelled

PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0)
"""Seconds between the tries of one read."""
LONGEST_WAIT = 900
"""Seconds that a server may ask for. The Hub's rate limit starts anew every 300."""
PARALLEL_REQUESTS = 32

T = TypeVar("T")
R = TypeVar("R")

# Not the module's own generator, whose state belongs to the user's script.
_jitter = random.SystemRandom()
_paused_until: dict[str, float] = {}


class TransientError(Exception):
    """Another try may succeed. Its text is the cause."""


def retried(name: str, call: Callable[[], T]) -> T:
    """Raises `StorageError` if `call` keeps raising `TransientError`."""
    for pause in (*PAUSES, 0):
        try:
            return call()
        except TransientError as failure:
            cause = str(failure)
        # Ranks that failed together should not all come back at the same moment.
        _sleep_until(time.monotonic() + pause * _jitter.uniform(0.7, 1.3))
    raise StorageError(
        f'Reading "{name}" failed {len(PAUSES) + 1} times: {cause}. The file is not at fault. Try '
        "again once the disk or the server works; a loader goes on from the same batch."
    )


def back_off(site: str, seconds: float, cause: str) -> None:
    """Hold back every request of this process to a server that has asked for that."""
    if seconds > LONGEST_WAIT:
        raise StorageError(
            f"{site} answers with {cause}, and asks for a wait of {seconds:.0f} s. The loader "
            f"waits for at most {LONGEST_WAIT} s. Try again later; it goes on from the same batch."
        )
    now, before = time.monotonic(), _paused_until.get(site, 0)
    _paused_until[site] = max(before, now + seconds)
    if before <= now:
        log.warning("Waiting %.0f s, as %s asks. It answers with %s.", seconds, site, cause)


def wait_for_turn(site: str) -> None:
    """Sleep for as long as this server has asked."""
    while (until := _paused_until.get(site, 0)) > time.monotonic():
        _sleep_until(until)


def _sleep_until(until: float) -> None:
    while (left := until - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, POLL_SECONDS))


def wait_for(future: "Future[Any]", seconds: float) -> None:
    """Raises `TransientError` after so long. Then, or when cancelled, it ends the call."""
    done, deadline = threading.Lock(), time.monotonic() + seconds
    done.acquire()
    future.add_done_callback(lambda _: done.release())
    try:
        while not done.acquire(timeout=POLL_SECONDS):
            check_cancelled()
            if time.monotonic() > deadline:
                raise TransientError(f"no answer came in {seconds:.0f} s")
    finally:
        future.cancel()


def on_a_thread(call: Callable[[], T]) -> "Future[T]":
    """Nothing waits for the thread, so a request that hangs holds up nothing else."""
    threads = ThreadPool("request", 1)
    future = threads.submit(call)
    future.add_done_callback(lambda _: threads.cancel())
    return future


def in_parallel(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`call` for each item, with many requests under way. An error or Ctrl-C stops them all."""
    results: dict[int, R] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        for number in numbers:
            check_cancelled()
            results[number] = call(items[number])

    with closing(ThreadPool("storage", PARALLEL_REQUESTS)) as threads:
        workers = [threads.submit(work) for _ in items[:PARALLEL_REQUESTS]]
        check_cancelled()
        for worker in as_completed(workers):
            worker.result()
    return [results[number] for number in range(len(items))]
