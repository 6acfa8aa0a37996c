"""Scanning files on the machines of a Ray cluster."""

import functools
import logging
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import ConfigurationError, LifecycleError, StorageError
from ..scanning.scan import Scan
from ..storage import StoredFile
from .scanners import Scanners

FILES_A_TASK = 8


class RayScanners(Scanners):
    """It joins the cluster that RAY_ADDRESS names or that runs here, or else starts one here."""

    def __init__(self) -> None:
        try:
            import ray
        except ImportError as error:
            raise ConfigurationError(
                f"--ray needs Ray, which cannot be imported ({error}). Run `pip install ray`."
            ) from None
        ray.init(ignore_reinit_error=True, logging_level=logging.WARNING)
        self.count = max(1, int(ray.cluster_resources().get("CPU", 0)))
        self._ray: Any = ray
        self._task = self._ray.remote(_scan_some)
        self._unsent: dict[Future[Scan | str], StoredFile] = {}
        self._sent: dict[Any, list[Future[Scan | str]]] = {}

    def submit(self, file: StoredFile, folder: Path) -> "Future[Scan | str]":
        future: Future[Scan | str] = Future()
        self._unsent[future] = file
        if len(self._unsent) == FILES_A_TASK:
            self.flush()
        return future

    def flush(self) -> None:
        if self._unsent:
            task = self._task.remote(list(self._unsent.values()))
            self._sent[task], self._unsent = list(self._unsent), {}
            task.future().add_done_callback(functools.partial(self._hand_out, task))

    def close(self) -> None:
        for task in list(self._sent):
            self._ray.cancel(task)
            for future in self._sent.pop(task, ()):
                future.cancel()
        for future in self._unsent:
            future.cancel()

    def _hand_out(self, task: Any, done: "Future[Any]") -> None:
        results = done.exception() or done.result()
        if isinstance(results, BaseException) and not isinstance(results, LifecycleError):
            results = StorageError(f"A task on the Ray cluster failed: {results}")
        for number, future in enumerate(self._sent.pop(task, ())):
            if isinstance(results, BaseException):
                future.set_exception(results)
            else:
                future.set_result(results[number])


@functools.cache
def _scanner() -> Scanners:
    """In a process of its own, so that a file that crashes FFmpeg is named and no task fails."""
    return Scanners(1, in_processes=True)


def _scan_some(files: list[StoredFile]) -> list[Scan | str] | LifecycleError:
    try:
        results = [_scanner().submit(file, Path(os.devnull)).result() for file in files]
    except LifecycleError as error:
        return error
    if "does not exist" in results:
        return StorageError(
            f'"{files[results.index("does not exist")].name}" exists here, and not on a machine of '
            "the cluster. Keep the videos where all machines find them under the same name."
        )
    return results
