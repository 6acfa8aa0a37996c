"""The facts of many videos: from the cache where possible, and else scanned in parallel."""

import os
import time
import warnings
from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field

from tqdm import TqdmWarning

from ..storage import Unreadable, locate
from .cache import IndexCache, cache_file
from .info import Stamp, VideoInfo
from .locks import Claims
from .released import load_released
from .scan import Scan
from .scanners import Scanners
from .times import StoredTimes

FILES_WORTH_PROCESSES = 64
MOST_WORKERS = 32
FILES_A_WORKER = 16
"""How many files a process claims at a time for each of its workers."""
ROUND_SECONDS = 0.25
PATIENCE_SECONDS = 20
"""After so long without progress, a process scans even the files that others have claimed."""


@dataclass
class Index:
    """Each path is in `infos` and `stamps`, or in `causes`."""

    infos: dict[str, VideoInfo] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)

    def missing(self, paths: Iterable[str]) -> dict[str, Stamp]:
        return {path: self.stamps[path] for path in paths if path not in self.infos}

    def add(self, path: str, info: VideoInfo, packed_times: bytes = b"") -> None:
        if info.variable_rate:
            times = StoredTimes(path, self.stamps[path], info.timing, packed_times)
            info = info._replace(load_times=times.load)
        self.infos[path] = info


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def build_index(paths: Iterable[str]) -> Index:
    index = Index()
    for path in dict.fromkeys(paths):
        try:
            index.stamps[path] = Stamp(*locate(path).version()[:2])
        except Unreadable as error:
            index.causes[path] = str(error)
    with closing(IndexCache()) as cache:
        _load(index, cache, index.stamps)
        if missing := index.missing(index.stamps):
            _scan_all(index, cache, deque(missing))
    return index


def _load(index: Index, cache: IndexCache, paths: Iterable[str]) -> None:
    for path, info in cache.load(index.missing(paths)).items():
        index.add(path, info)


def _keep(index: Index, cache: IndexCache, results: Iterable[tuple[str, Scan | str]]) -> None:
    scans = []
    for path, result in results:
        if isinstance(result, str):
            index.causes[path] = result
        else:
            scans.append((path, result))
    cache.store(scans)
    for path, scan in scans:
        index.stamps[path] = scan.stamp
        index.add(path, scan.info, b"" if cache.writable else scan.packed_times)


def _scan_all(index: Index, cache: IndexCache, todo: deque[str]) -> None:
    """Processes that share the cache claim files in turn, and take over each other's results."""
    with warnings.catch_warnings():
        # In a notebook without widgets it says so, and falls back to text.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    workers, total = min(usable_cores(), MOST_WORKERS), len(todo)
    progress = tqdm(total=total, desc="Indexing videos", unit="file", delay=1, disable=None)
    scanners = Scanners(workers, total > FILES_WORTH_PROCESSES)
    running: dict[Future[Scan | str], str] = {}
    claims, progressed = Claims(cache_file().with_suffix(".claims")), time.monotonic()
    try:
        while todo or running:
            room = min(len(todo), workers * FILES_A_WORKER - len(running))
            offered = [todo.popleft() for _ in range(room)]
            stalled = time.monotonic() - progressed > PATIENCE_SECONDS
            claimed = [path for path in offered if claims.take(path) or stalled]
            # Others store a result before they release its claim, so this finds all of theirs.
            _load(index, cache, offered)
            claims.release(path for path in claimed if path in index.infos)
            mine = index.missing(claimed)
            released = load_released(mine)
            running |= {scanners.submit(path, released.get(path)): path for path in mine}
            held_by_others = [path for path in index.missing(offered) if path not in mine]
            todo += held_by_others

            # Wait until the workers have little left to do, or it is time to look for results.
            busy, deadline = set(running), time.monotonic() + ROUND_SECONDS
            while len(busy) > (2 * workers if todo else 0) and time.monotonic() < deadline:
                busy = wait(busy, ROUND_SECONDS, FIRST_COMPLETED).not_done
            if held_by_others == offered:
                time.sleep(ROUND_SECONDS / 10)
            done = [future for future in running if future.done()]
            _keep(index, cache, [(running[future], future.result()) for future in done])
            claims.release([running.pop(future) for future in done])
            if running or held_by_others != offered:
                progressed = time.monotonic()
            progress.update(total - len(todo) - len(running) - progress.n)
    finally:
        with closing(claims):
            scanners.close()
            progress.close()
            # An interrupted run keeps its work.
            done = [f for f in running if not f.cancelled() and not f.exception()]
            _keep(index, cache, ((running[future], future.result()) for future in done))
