"""Cleaning up safely around Ctrl-C and exceptions, and warning about long waits."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from .warn import warn

HOLD_SECONDS = 3.0
"""How long a Ctrl-C waits for a teardown, which takes under a second unless it is stuck."""
STALL_SECONDS = 10.0
_NEVER_RETURNS = (
    "A callback, transform or python_function may never return: give what it waits for a timeout. "
    "Ctrl-C stops the wait."
)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay one Ctrl-C until the block ends, or for `HOLD_SECONDS`. A second is not delayed."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held: list[threading.Timer] = []
    thread = threading.get_ident()

    def repeat() -> None:
        if held:
            held.clear()
            signal.pthread_kill(thread, signal.SIGINT)

    def hold(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, previous)
        held.append(_after(HOLD_SECONDS, repeat))

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        waiting = held[:]
        held.clear()
        for timer in waiting:
            timer.cancel()
        if waiting:
            previous(signal.SIGINT, None)


@contextmanager
def warn_if_stuck(describe: Callable[[], str], advice: str = _NEVER_RETURNS) -> Iterator[None]:
    """Warn, from another thread, if the block seems stuck. `describe` says what it waits for."""
    rest = f"and has for {STALL_SECONDS:.0f} s. {advice}"
    timer = _after(STALL_SECONDS, lambda: warn(f"{describe()}, {rest}"))
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join(1)


def _after(seconds: float, call: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, call)
    timer.daemon = True
    with suppress(RuntimeError):  # Python starts no thread while it exits.
        timer.start()
    return timer


def clear_frames(error: BaseException) -> None:
    """Drop the locals of our frames and DALI's from a traceback, which the user may keep.

    They hold DALI's outputs and worker pools. The user's own frames stay whole for a debugger.
    """
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        pending += [current.__cause__, current.__context__]
        for frame, _ in traceback.walk_tb(current.__traceback__):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(("dali_lifecycle.", "nvidia.dali", "multiprocessing.")):
                with suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
