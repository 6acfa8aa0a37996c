"""Cancelling work that runs on other threads.

Whatever waits or loops for long calls `check_cancelled`. It need not know for whom it works, and
outside of any `Cancellation.run` the call does nothing.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

POLL_SECONDS = 0.05
"""A wait calls `check_cancelled` at least so often."""

T = TypeVar("T")

_current: ContextVar["Cancellation | None"] = ContextVar("cancellation", default=None)


class Cancellation:
    """A flag that any thread may set. One that is made during another's `run` follows that one."""

    def __init__(self) -> None:
        self._outer = _current.get()
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._outer is not None and self._outer.cancelled)

    def cancel(self) -> None:
        self._cancelled = True

    def run(self, call: Callable[[], T]) -> T:
        """Within `call`, `check_cancelled` raises `CancelledError` once this is cancelled."""
        token = _current.set(self)
        try:
            return call()
        finally:
            _current.reset(token)


def is_cancelled() -> bool:
    return (current := _current.get()) is not None and current.cancelled


def check_cancelled() -> None:
    if (current := _current.get()) is not None and current.cancelled:
        raise CancelledError
