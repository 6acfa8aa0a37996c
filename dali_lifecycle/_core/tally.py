"""The line with which a process under `dali-lifecycle run` ends."""

import functools
import multiprocessing.util
import os
import sys
import threading

from .sizes import format_size

VARIABLE = "DALI_LIFECYCLE_RUN"
_BEFORE_TEARDOWNS = 101

_replaced: set[str] = set()
_freed: list[int] = []
os.register_at_fork(after_in_child=_replaced.clear)
os.register_at_fork(after_in_child=_freed.clear)


def note_replaced(name: str) -> None:
    _replaced.add(name)
    report_at_exit()


def note_freed(size: int | None) -> None:
    if threading.main_thread().is_alive():  # The teardowns at exit are no gain to the script.
        _freed.append(max(size or 0, 0))


def report_at_exit() -> None:
    if os.environ.get(VARIABLE) == "1":
        _register(multiprocessing.current_process())


@functools.cache
def _register(process: object) -> None:
    """Once for each process. Unlike `atexit`, this also runs in multiprocessing's children."""
    multiprocessing.util.Finalize(None, _report, exitpriority=_BEFORE_TEARDOWNS)


def _report() -> None:
    if not _replaced and multiprocessing.parent_process():
        return  # DALI's own workers import it too.
    line = f"dali-lifecycle replaced {', '.join(sorted(_replaced)) or 'nothing in this process'}."
    if _freed:
        total, most = format_size(sum(_freed)), format_size(max(_freed))
        line += f" Teardowns: {len(_freed):,}. GPU memory back: {total}, at most {most} at once."
    elif _replaced:
        line += " No iterator was torn down, so no memory came back."
    _replaced.clear()
    sys.stderr.write(f"{line}\n")
