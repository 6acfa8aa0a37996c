"""The facts of many videos: from the cache where possible, and else scanned in parallel."""

import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field

from tqdm import TqdmWarning

from ..scanning.info import DAMAGE, Stamp, VideoInfo
from ..scanning.scan import Scan
from ..storage import Version, is_url
from .access import LOCAL, Access
from .cache import IndexCache, cache_file
from .locks import Claims
from .released import load_released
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

    access: Access = field(compare=False)
    infos: dict[str, VideoInfo] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)

    def missing(self, paths: Iterable[str]) -> dict[str, Stamp]:
        return {path: self.stamps[path] for path in paths if path not in self.infos}

    def add(self, path: str, info: VideoInfo, packed_times: bytes = b"") -> None:
        if info.variable_rate:
            times = StoredTimes(path, self.stamps[path], info.timing, self.access, packed_times)
            info = info._replace(load_times=times.load)
        self.infos[path] = info


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def build_index(paths: Iterable[str], access: Access = LOCAL) -> Index:
    index = stamp_all(paths, access)
    with closing(IndexCache()) as cache:
        complete(index, cache)
    return index


def stamp_all(paths: Iterable[str], access: Access) -> Index:
    """An index that knows which files there are, and nothing of their content."""
    index = Index(access)
    for path, version in access.storage.versions(dict.fromkeys(paths)):
        if isinstance(version, str):
            index.causes[path] = version
        else:
            index.stamps[path] = Stamp(version.size, version.changed_ns)
    return index


def local_scanners(paths: list[str]) -> Scanners:
    # Workers for a server spend part of their time waiting.
    count = min(usable_cores() * (2 if is_url(paths[0]) else 1), MOST_WORKERS)
    return Scanners(count, len(paths) > FILES_WORTH_PROCESSES)


def complete(
    index: Index, cache: IndexCache, scanners: Callable[[list[str]], Scanners] = local_scanners
) -> int:
    """Add the facts that are missing. Returns how many of them the cache did not have."""
    _load(index, cache, index.stamps)
    if missing := list(index.missing(index.stamps)):
        _scan_all(index, cache, deque(missing), scanners(missing))
    return len(missing)


def take_known_damage(index: Index, journal: IndexCache) -> set[str]:
    """Add the videos that this user's cache has as damaged, since `check --decode` tells it."""
    if not cache_file().exists():
        return set()
    with closing(IndexCache()) as cache:
        infos = {
            p: info for p, info in cache.load(index.stamps).items() if info.cpu_reason == DAMAGE
        }
        details = cache.load_details(list(infos))
    scans = {p: Scan(index.stamps[p], infos[p], *cells) for p, cells in details.items() if cells[1]}
    _keep(index, journal, scans.items())
    return set(scans)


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


def _scan_all(index: Index, cache: IndexCache, todo: deque[str], scanners: Scanners) -> None:
    """Processes that share the cache claim files in turn, and take over each other's results."""
    with warnings.catch_warnings():
        # In a notebook without widgets it says so, and falls back to text.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    workers, total = scanners.count, len(todo)
    progress = tqdm(total=total, desc="Indexing videos", unit="file", delay=1, disable=None)
    running: dict[Future[Scan | str], str] = {}
    claims, progressed = Claims(cache.file.with_suffix(".claims")), time.monotonic()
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
            for path, (size, changed_ns) in mine.items():
                # Only a URL takes the version, whose two times are the same.
                file = index.access.storage.locate(path, Version(size, changed_ns, changed_ns))
                running[scanners.submit(file, released.get(path))] = path
            scanners.flush()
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
