"""Writing and updating an index file."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ConfigurationError, StorageError
from ..manifest.paths import shared_folder
from ..manifest.row import Rows
from ..scanning.info import DAMAGE, Stamp
from ..scanning.scan import Scan
from ..storage import BufferedFile, Storage, Unreadable, in_parallel, is_url
from ..storage.urls import is_web
from .build import Build
from .cache import CachedListings, IndexCache, cache_file, in_queries
from .catalog import Skipped, read_collection, skipped_rows
from .file import MARK, IndexFile, Record, write_file
from .index import name_given
from .scanners import Scanners

_JOURNAL = "journal.sqlite"


class Written(NamedTuple):
    rows: Rows
    skipped: list[Skipped]
    indexed: int
    """Different videos, and of those the ones that were scanned in this run."""
    scanned: int


def write_index(
    videos: Any,
    output: str,
    storage_options: Any,
    arguments: dict[str, Any],
    scanners: type[Scanners] = Scanners,
) -> Written:
    """`arguments` are those for reading a list.

    Results go to a journal as they come, from which a run that was stopped goes on. The output is
    replaced only by a whole index.
    """
    storage = Storage(storage_options)
    output = name_given(storage, output)
    if is_web(output):
        raise ConfigurationError(
            f'"{output}" is on a web server, which takes no files. Write the index to a disk or an '
            "object store, and copy it there."
        )
    if storage.split(output)[1]:
        raise ConfigurationError(f'The output "{output}" lies in an archive. Write it beside that.')
    with _work_folder(output) as work, closing(IndexCache(work / _JOURNAL)) as journal:
        old = _old_index(storage, output)  # Only now, since another run may have just written it.
        storage.caches = [CachedListings(journal.file), *([old] if old else [])]
        rows = read_collection(videos, storage, **arguments)[0].rows
        build = Build(rows.paths, storage, journal)
        kept = _take_unchanged(build, old, rows.paths) if old else set()
        kept -= _take_known_damage(build)
        scanned = build.complete(scanners)
        if build.infos:
            _write(work / "index", build, _records(build, old, kept))
            if is_url(output):
                storage.upload(str(work / "index"), output)
            else:
                os.replace(work / "index", output)
        journal.file.unlink(missing_ok=True)
    skipped = skipped_rows(rows.paths, map(build.causes.get, rows.paths))
    return Written(rows, skipped, len(build.infos), scanned)


@contextmanager
def _work_folder(output: str) -> Iterator[Path]:
    """It is hidden, so a walk of the collection passes over it. It stays while it has a journal."""
    if is_url(output):
        digest = hashlib.blake2s(os.fsencode(output), digest_size=8).hexdigest()
        folder = cache_file().with_name(f"unfinished-{digest}")
    else:
        folder = Path(output).with_name(f".{Path(output).name}.unfinished")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Runs for one output take turns.
        folder.mkdir(exist_ok=True)  # A run that held the lock has removed it.
        try:
            yield folder
        finally:
            if not (folder / _JOURNAL).exists():
                shutil.rmtree(folder, ignore_errors=True)


def _old_index(storage: Storage, output: str) -> IndexFile | None:
    file = storage.locate(output)
    try:
        head = file.read(0, 64)[0]
    except Unreadable as error:
        if not os.path.exists(output):
            return None
        raise ConfigurationError(f'The output "{output}" {error}. Choose another.') from None
    if head and not head.startswith(MARK):
        raise ConfigurationError(
            f'The output "{output}" exists and is not an index. Choose another, or remove it.'
        )
    with suppress(ConfigurationError):  # A damaged one is written anew.
        return IndexFile(BufferedFile(file, 2**20))
    return None


def _take_unchanged(build: Build, old: IndexFile, paths: list[str]) -> set[str]:
    """Returns the videos whose records still hold."""
    old.place(paths)

    def take(path: str) -> None:
        if table := old.table(path, build.storage):
            version = table.facts.version
            if version.is_sure and Stamp(version.size, version.changed_ns) == build.stamps[path]:
                build.infos[path] = table.info

    if old.version == 1:  # Its videos' headers are read.
        in_parallel(take, sorted(build.stamps))
    else:
        for path in sorted(build.stamps):
            take(path)
    return set(build.infos)


def _take_known_damage(build: Build) -> set[str]:
    """Returns the videos that `check --decode` has marked as damaged in this user's cache."""
    if not cache_file().exists():
        return set()
    with closing(IndexCache()) as cache:
        known = cache.load(build.stamps)
        details = _details(cache, [path for path in known if known[path].cpu_reason == DAMAGE])
    build.keep({path: Scan(build.stamps[path], known[path], *details[path]) for path in details})
    return set(details)


def _details(cache: IndexCache, paths: list[str]) -> dict[str, tuple[bytes, bytes]]:
    """The packed times and table of each video that has a table."""
    times, tables = cache.load_times(paths), cache.load_tables(paths)
    return {path: (times.get(path, b""), table) for path, table in tables.items() if table}


def _records(build: Build, old: IndexFile | None, kept: set[str]) -> Iterator[Record]:
    for some in in_queries(sorted(build.infos)):
        details = _details(build.cache, [path for path in some if path not in kept])
        for path in some:
            times, table = old.load(path) if old and path in kept else details.get(path, (b"", b""))
            if not table:
                raise StorageError(
                    f'The results cannot be kept in "{build.cache.file.parent}". Check that its '
                    "disk has room, and run the command again."
                )
            yield path, build.infos[path], times, table


def _write(path: Path, build: Build, records: Iterator[Record]) -> None:
    storage = build.storage
    # A URL that this run was not allowed to fetch may well be a good video.
    causes = {name: cause for name, cause in sorted(build.causes.items()) if storage.allows(name)}
    files = {storage.split(name)[0] for name in (*build.infos, *causes)}
    archives = sorted(files.intersection(storage.archives()))
    listings = ((archive, storage.listing(archive).pack()) for archive in archives)
    with open(path, "wb") as file:
        write_file(file, shared_folder(files), records, causes, listings)
        file.flush()
        os.fsync(file.fileno())
