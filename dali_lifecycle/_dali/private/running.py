"""Waiting for a built pipeline, and freeing it."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from nvidia.dali import Pipeline

from ..._core.interrupts import uninterrupted
from .feeding import fed_half

_abandoned: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


def holds_gpu(pipeline: Pipeline) -> bool:
    built = getattr(pipeline, "_pipe", None)
    # In debug mode, the native half has no executor to ask.
    return built is not None and not hasattr(pipeline, "_debug_on") and bool(built.requires_gpu())


def calls_python(pipeline: Pipeline) -> bool:
    """Whether DALI's own threads run a user's function, which may never return."""
    return any("PythonFunction" in type(op._op).__name__ for op in pipeline._ops or ())


def destroy(pipeline: Pipeline) -> None:
    """Free a pipeline's memory, threads, workers and files while it is still referenced."""
    if pipeline in _abandoned:
        return
    # The executor may be reading the workers' shared memory, so it stops first.
    if pipeline._pipe is not None and calls_python(pipeline):
        wait_for(pipeline._pipe.Shutdown, pipeline)
    readers = fed_half(pipeline)
    try:
        pipeline._shutdown()
    finally:
        pipeline._pipe = None
        if readers is not None:
            readers._native = None  # A traceback that the user keeps may refer to `readers`.
        pool, pipeline._py_pool = pipeline._py_pool, None
        if pool is not None:
            pool.close()
            # DALI's finaliser holds the pool, and with it descriptors and shared memory.
            for reference in weakref.getweakrefs(pipeline):
                finaliser = getattr(reference, "__callback__", None)
                held = finaliser.peek() if isinstance(finaliser, weakref.finalize) else None
                if held and any(argument is pool for argument in held[2]):
                    finaliser()  # type: ignore[misc]


def wait_for(call: Callable[[], Any], pipeline: Pipeline) -> Any:
    """Make a native call on another thread, because Ctrl-C cannot reach a thread inside one.

    The thread is a daemon and no pool's, since Python waits for a pool's threads at exit.
    """
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="dali-lifecycle wait", daemon=True)
    try:
        with uninterrupted():
            try:
                thread.start()
            except RuntimeError:  # Python starts no thread while it exits.
                work()
            return outcome.result()
    finally:
        if thread.ident is not None and not outcome.done():
            # It is stuck in native code, where a shutdown would hang, at exit too. So it is leaked.
            _abandoned.add(pipeline)
            Pipeline._pipes.discard(weakref.ref(pipeline))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
