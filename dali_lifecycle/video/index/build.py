"""Probing many videos: from the cache where possible, and else in parallel."""

import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tqdm import TqdmWarning

from .cache import IndexCache
from .container import Unreadable, stamp_of
from .info import Stamp, VideoInfo
from .probe import probe

FILES_A_WORKER = 128
FILES_WORTH_WORKERS = 64
MOST_WORKERS = 32
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)


@dataclass
class Index:
    """Each path is in `infos` and `stamps`, or in `causes`."""

    infos: dict[str, VideoInfo] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def build_index(paths: Iterable[str]) -> Index:
    index = Index()
    for path in dict.fromkeys(paths):
        try:
            index.stamps[path] = stamp_of(path)
        except Unreadable as error:
            index.causes[path] = str(error)
    cache = IndexCache()
    index.infos = cache.load(index.stamps)
    missing = [path for path in index.stamps if path not in index.infos]
    if not missing:
        return index

    with warnings.catch_warnings():
        # In a notebook without widgets it says so, and falls back to text.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    workers = min(usable_cores(), MOST_WORKERS)
    # Going through packets is Python's work, so threads alone would wait for one another.
    in_processes = len(missing) > FILES_WORTH_WORKERS
    size = min(FILES_A_WORKER, -(-len(missing) // workers)) if in_processes else 1
    chunks = [missing[start : start + size] for start in range(0, len(missing), size)]
    progress = tqdm(total=len(missing), desc="Indexing videos", unit="file", delay=1, disable=None)
    pool = ThreadPoolExecutor(workers)
    try:
        results = pool.map(_probe_in_process if in_processes else _probe_here, chunks)
        for chunk, found in zip(chunks, results, strict=True):
            for path, result in zip(chunk, found, strict=True):
                if isinstance(result, str):
                    index.causes[path] = result
                else:
                    index.infos[path] = result
            # Chunk by chunk, so that an interrupted run keeps its work.
            cache.store((p, index.stamps[p], index.infos[p]) for p in chunk if p in index.infos)
            progress.update(len(chunk))
    finally:
        pool.shutdown(cancel_futures=True)
        progress.close()
    return index


def _probe_here(paths: list[str]) -> list[VideoInfo | str]:
    return [probe(path) for path in paths]


def _probe_in_process(paths: list[str]) -> list[VideoInfo | str]:
    # Not multiprocessing: fork is unsafe beside CUDA, and spawn would run the user's script again.
    worker = subprocess.run(
        [sys.executable, "-m", probe.__module__],
        input=pickle.dumps(paths),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        check=False,
    )
    if worker.returncode == 0:
        found: list[VideoInfo | str] = pickle.loads(worker.stdout)
        return found
    if -worker.returncode not in _CRASHES:
        return _probe_here(paths)
    if len(paths) == 1:
        return ["crashes the decoder"]
    half = len(paths) // 2
    return _probe_in_process(paths[:half]) + _probe_in_process(paths[half:])
