"""Keeping exceptions and Ctrl-C from holding on to memory."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back one Ctrl-C until the block ends. A second one goes through."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        previous(signal.SIGINT, None)


def unpin(error: BaseException) -> None:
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
        entry = current.__traceback__
        while entry is not None:
            module = entry.tb_frame.f_globals.get("__name__", "")
            if module.startswith(("dali_lifecycle.", "nvidia.dali", "multiprocessing.")):
                with suppress(RuntimeError):  # The frame is still running.
                    entry.tb_frame.clear()
            entry = entry.tb_next
