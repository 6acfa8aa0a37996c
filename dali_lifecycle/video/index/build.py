"""The facts of many videos: from the cache where possible, and else scanned in parallel."""

import errno
import fcntl
import hashlib
import os
import time
import warnings
from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from pathlib import Path

from tqdm import TqdmWarning

from ..scanning.info import Stamp, VideoInfo
from ..scanning.scan import Scan
from ..storage import Storage, StoredFile, Version
from .cache import IndexCache
from .scanners import Outcome, Scanners

FILES_A_WORKER = 16
"""How many files a process claims at a time for each of its workers."""
ROUND_SECONDS = 0.25
PATIENCE_SECONDS = 20
"""After so long without progress, a process scans even the files that others have claimed."""


class Build:
    """At first it knows only which files exist. After `complete`, each has facts or a cause."""

    def __init__(self, paths: Iterable[str], storage: Storage, cache: IndexCache) -> None:
        self.storage, self.cache = storage, cache
        self.stamps: dict[str, Stamp] = {}
        self.infos: dict[str, VideoInfo] = {}
        self.causes: dict[str, str] = {}
        """Why each of the other files cannot be read."""
        self.unsaved_times: dict[str, bytes] = {}
        """The packed times that the cache could not take."""
        for path, version in storage.versions(dict.fromkeys(paths)):
            if isinstance(version, str):
                self.causes[path] = version
            else:
                self.stamps[path] = Stamp(version.size, version.changed_ns)

    def complete(self, scanners: type[Scanners] = Scanners) -> int:
        """Add the facts that are missing. Returns how many of them the cache did not have."""
        if missing := self._load(self.stamps):
            self._scan_all(deque(missing), scanners(missing))
        return len(missing)

    def keep(self, outcomes: dict[str, Outcome]) -> None:
        scans = [(path, each) for path, each in outcomes.items() if isinstance(each, Scan)]
        self.causes |= {path: each for path, each in outcomes.items() if isinstance(each, str)}
        self.cache.store(scans)
        self.infos.update((path, scan.info) for path, scan in scans)
        if not self.cache.writable:
            self.unsaved_times.update((path, scan.packed_times) for path, scan in scans)

    def _load(self, paths: Iterable[str]) -> list[str]:
        """Take these files' facts from the cache. Returns the files that are still missing."""
        wanted = {path: self.stamps[path] for path in paths if path not in self.infos}
        self.infos.update(self.cache.load(wanted))
        return [path for path in wanted if path not in self.infos]

    def _scan_all(self, todo: deque[str], scanners: Scanners) -> None:
        """Processes that share the cache claim files in turn, and take each other's results."""
        with warnings.catch_warnings():
            # In a notebook without widgets it says so, and falls back to text.
            warnings.simplefilter("ignore", TqdmWarning)
            from tqdm.auto import tqdm

        workers, step = scanners.count, scanners.files_a_task
        progress = tqdm(total=len(todo), desc="Indexing videos", unit="file", delay=1, disable=None)
        running: dict[Future[list[Outcome]], list[str]] = {}
        claims, progressed = Claims(self.cache.file.with_suffix(".claims")), time.monotonic()
        try:
            while todo or running:
                room = min(len(todo), workers * FILES_A_WORKER - step * len(running))
                offered = [todo.popleft() for _ in range(room)]
                stalled = time.monotonic() - progressed > PATIENCE_SECONDS
                claimed = {path for path in offered if claims.take(path) or stalled}
                # Others store a result before they release its claim, so this finds all of theirs.
                missing = self._load(offered)
                claims.release(claimed.difference(missing))
                mine = [path for path in missing if path in claimed]
                for some in (mine[at : at + step] for at in range(0, len(mine), step)):
                    files = list(map(self._locate, some))
                    running[scanners.submit(files, self.cache.file.parent)] = some
                held_by_others = [path for path in missing if path not in claimed]
                todo += held_by_others

                # Wait until the workers have little left to do, or it is time to look for results.
                busy, deadline = set(running), time.monotonic() + ROUND_SECONDS
                while step * len(busy) > 2 * workers * bool(todo) and time.monotonic() < deadline:
                    busy = wait(busy, ROUND_SECONDS, FIRST_COMPLETED).not_done
                if held_by_others == offered:
                    time.sleep(ROUND_SECONDS / 10)
                outcomes = _finished(running)
                self.keep(outcomes)
                claims.release(outcomes)
                for outcome in outcomes.values():
                    if isinstance(outcome, BaseException):
                        raise outcome
                if running or held_by_others != offered:
                    progressed = time.monotonic()
                progress.update(len(offered) - len(missing) + len(outcomes))
        finally:
            with closing(claims):
                scanners.close()
                progress.close()
                self.keep(_finished(running))  # An interrupted run keeps its work.

    def _locate(self, path: str) -> StoredFile:
        # Only a URL takes the version, whose two times are the same.
        size, changed_ns = self.stamps[path]
        return self.storage.locate(path, Version(size, changed_ns, changed_ns))


def _finished(running: dict[Future[list[Outcome]], list[str]]) -> dict[str, Outcome]:
    """Take the tasks that have ended out of `running`, and give each of their files' outcome."""
    outcomes: dict[str, Outcome] = {}
    for task in [task for task in running if task.done() and not task.cancelled()]:
        paths, error = running.pop(task), task.exception()
        outcomes.update(zip(paths, [error] * len(paths) if error else task.result(), strict=True))
    return outcomes


class Claims:
    """The videos that this process is scanning. Each is a lock on one byte of an empty file.

    The system frees a dead process's locks. Where locks do not work, each process scans alone.
    """

    def __init__(self, file: Path) -> None:
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)

    def take(self, path: str) -> bool:
        """False if another process has it."""
        return self._lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def release(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._lock(path, fcntl.LOCK_UN)

    def close(self) -> None:
        """Release them all."""
        with suppress(OSError):
            os.close(self._descriptor)

    def _lock(self, path: str, operation: int) -> bool:
        byte = int.from_bytes(hashlib.blake2b(os.fsencode(path), digest_size=7).digest(), "big")
        try:
            fcntl.lockf(self._descriptor, operation, 1, byte)
        except (OSError, ValueError) as error:
            return getattr(error, "errno", None) not in (errno.EACCES, errno.EAGAIN)
        return True
