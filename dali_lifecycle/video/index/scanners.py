"""Scanning files side by side, on this machine or on a Ray cluster."""

import functools
import logging
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import ConfigurationError, LifecycleError, StorageError
from ..scanning.scan import Scan, scan
from ..storage import StoredFile, SystemLimitError, Unreadable, is_url
from ..workers import Crashed, ThreadPool, in_process
from .migration import migrated

FILES_WORTH_PROCESSES = 64
MOST_WORKERS = 32

Outcome = Scan | str | BaseException
"""A file's scan, why it cannot be read, or a failure that is no fault of the file."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


class Scanners:
    """A pool of threads. A scan holds the GIL, so for many files each thread uses a process."""

    files_a_task = 1

    def __init__(self, paths: list[str]) -> None:
        # Workers for a server spend part of their time waiting.
        self.count = min(usable_cores() * (2 if is_url(paths[0]) else 1), MOST_WORKERS)
        self._threads = ThreadPool("index", self.count)
        self._examine = _examine_in_process if len(paths) > FILES_WORTH_PROCESSES else _examine

    def submit(self, files: list[StoredFile], folder: Path) -> Future[list[Outcome]]:
        """An older cache in `folder` may spare a file its scan."""
        return self._threads.submit(lambda: [self._examine(file, folder) for file in files])

    def close(self) -> None:
        self._threads.close()


class RayScanners(Scanners):
    """It joins the cluster that RAY_ADDRESS names or that runs here, or else starts one here."""

    files_a_task = 8

    def __init__(self, paths: list[str]) -> None:
        try:
            import ray
        except ImportError as error:
            raise ConfigurationError(
                f"--ray needs Ray, which cannot be imported ({error}). Run `pip install ray`."
            ) from None
        ray.init(ignore_reinit_error=True, logging_level=logging.WARNING)
        self.count = max(1, int(ray.cluster_resources().get("CPU", 0)))
        self._ray: Any = ray
        self._remote = self._ray.remote(_examine_on_cluster)
        self._tasks: set[Any] = set()

    def submit(self, files: list[StoredFile], folder: Path) -> Future[list[Outcome]]:
        task, outcomes = self._remote.remote(files, folder), Future[list[Outcome]]()

        def finish(done: Future[list[Outcome]]) -> None:
            self._tasks.discard(task)
            failure = StorageError(f"A task on the Ray cluster failed: {done.exception()}")
            outcomes.set_result([failure] * len(files) if done.exception() else done.result())

        self._tasks.add(task)
        task.future().add_done_callback(finish)
        return outcomes

    def close(self) -> None:
        for task in list(self._tasks):
            self._ray.cancel(task)


def _examine(file: StoredFile, folder: Path) -> Outcome:
    """A failure is returned, since `in_process` would try a failing server all over again."""
    try:
        return migrated(file, folder) or scan(file)
    except Unreadable as error:
        return str(error)
    except SystemLimitError:
        raise  # A worker process may meet a limit that its parent does not.
    except LifecycleError as error:
        return error


def _examine_in_process(file: StoredFile, folder: Path) -> Outcome:
    try:
        return in_process(_examine, file, folder)
    except Crashed:
        return "crashes the decoder"


@functools.cache
def _cluster_thread() -> ThreadPool:
    """It has a process of its own, so a file that crashes FFmpeg is named and no task fails."""
    return ThreadPool("index", 1)


def _examine_on_cluster(files: list[StoredFile], folder: Path) -> list[Outcome]:
    outcomes = [_cluster_thread().submit(_examine_in_process, f, folder).result() for f in files]
    if "does not exist" in outcomes:
        number = outcomes.index("does not exist")
        failure = StorageError(
            f'"{files[number].name}" exists here, and not on a machine of the cluster. Keep the '
            "videos where all machines find them under the same name."
        )
        return [failure] * len(files)
    return outcomes
