"""Work in the background: one kind of thread pool, one kind of process, one way to cancel."""

from .cancel import POLL_SECONDS, Cancellation, check_cancelled, is_cancelled
from .pool import ThreadPool
from .process import Crashed, in_process

__all__ = [
    "POLL_SECONDS",
    "Cancellation",
    "Crashed",
    "ThreadPool",
    "check_cancelled",
    "in_process",
    "is_cancelled",
]
