"""Writing and updating the index that belongs to a collection."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...errors import ConfigurationError, StorageError
from ..manifest.paths import shared_folder
from ..manifest.row import Rows
from ..scanning.info import DAMAGE, Stamp
from ..scanning.packets import PacketTable
from ..scanning.scan import Scan
from ..storage import BufferedFile, Storage, Unreadable, is_url
from ..storage.urls import is_web
from .build import Build
from .cache import CachedListings, IndexCache, cache_file, in_queries
from .catalog import Skipped, read_collection
from .file import IndexFile, IndexWriter, is_index
from .index import name_given
from .migration import may_be_misread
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
            with open(work / "index", "wb") as file:
                _write(file, build, old, kept)
            if is_url(output):
                storage.upload(str(work / "index"), output)
            else:
                os.replace(work / "index", output)
        journal.file.unlink(missing_ok=True)
    causes = build.causes
    skipped = [
        Skipped(path, causes[path], n) for n, path in enumerate(rows.paths) if path in causes
    ]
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
    if head and not is_index(head):
        raise ConfigurationError(
            f'The output "{output}" exists and is not an index. Choose another, or remove it.'
        )
    with suppress(ConfigurationError):  # A damaged one is written anew.
        return IndexFile(BufferedFile(file, 2**20))
    return None


def _take_unchanged(build: Build, old: IndexFile, paths: list[str]) -> set[str]:
    """Returns the videos whose records still hold."""
    old.place(paths)
    for path, stamp in sorted(build.stamps.items()):
        with suppress(ValueError):
            table = PacketTable.unpack(old.load(path)[1])
            version = table.facts.version
            in_doubt = not version.is_sure or may_be_misread(old.version, table)
            if Stamp(version.size, version.changed_ns) == stamp and not in_doubt:
                build.infos[path] = table.info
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


def _write(file: BinaryIO, build: Build, old: IndexFile | None, kept: set[str]) -> None:
    storage, journal, paths = build.storage, build.cache, sorted(build.infos)
    # A URL that this run was not allowed to fetch may well be a good video.
    causes = {path: cause for path, cause in build.causes.items() if storage.allows(path)}
    files = {storage.split(path)[0] for path in (*paths, *causes)}
    writer = IndexWriter(file, shared_folder(files))
    for some in in_queries(paths):
        details = _details(journal, [path for path in some if path not in kept])
        for path in some:
            times, table = old.load(path) if old and path in kept else details.get(path, (b"", b""))
            if not table:
                raise StorageError(
                    f'The results cannot be kept in "{journal.file.parent}". Check that its disk '
                    "has room, and run the command again."
                )
            writer.add_video(path, build.infos[path], times, table)
    for path, cause in causes.items():
        writer.add_cause(path, cause)
    for archive in sorted(files.intersection(storage.archives())):
        writer.add_listing(archive, storage.listing(archive).pack())
    writer.finish()
    file.flush()
    os.fsync(file.fileno())
