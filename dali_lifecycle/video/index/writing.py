"""Writing and updating the index that belongs to a collection."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...errors import ConfigurationError, StorageError
from ..manifest.paths import shared_folder
from ..manifest.row import Rows
from ..scanning.info import Stamp
from ..scanning.packets import PacketTable
from ..storage import BufferedFile, Storage, Unreadable, is_url
from ..storage.urls import is_web
from .access import Access, CachedListings, name_given
from .build import Index, complete, local_scanners, stamp_all, take_known_damage
from .cache import IndexCache, cache_file
from .catalog import Skipped
from .collection import read_collection
from .locks import one_at_a_time
from .portable import IndexFile, IndexWriter, is_index
from .released import may_be_misread
from .scanners import Scanners

_VIDEOS_A_QUERY = 500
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
    scanners: Callable[[list[str]], Scanners] = local_scanners,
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
        rows = read_collection(videos, Access(storage), **arguments)[0].rows
        index = stamp_all(rows.paths, Access(storage))
        kept = _take_unchanged(index, old, rows.paths) if old else set()
        kept -= take_known_damage(index, journal)
        scanned = complete(index, journal, scanners)
        if index.infos:
            with open(work / "index", "wb") as file:
                _write(file, index, journal, old, kept)
            if is_url(output):
                storage.upload(str(work / "index"), output)
            else:
                os.replace(work / "index", output)
        journal.file.unlink(missing_ok=True)
    causes = index.causes
    skipped = [
        Skipped(path, causes[path], n) for n, path in enumerate(rows.paths) if path in causes
    ]
    return Written(rows, skipped, len(index.infos), scanned)


@contextmanager
def _work_folder(output: str) -> Iterator[Path]:
    """It is hidden, so a walk of the collection passes over it. It stays while it has a journal."""
    if is_url(output):
        digest = hashlib.blake2s(os.fsencode(output), digest_size=8).hexdigest()
        folder = cache_file().with_name(f"unfinished-{digest}")
    else:
        folder = Path(output).with_name(f".{Path(output).name}.unfinished")
    folder.mkdir(parents=True, exist_ok=True)
    with one_at_a_time(folder / "lock"):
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


def _take_unchanged(index: Index, old: IndexFile, paths: list[str]) -> set[str]:
    """Returns the videos whose records still hold."""
    old.place(paths)
    for path, stamp in sorted(index.stamps.items()):
        with suppress(ValueError):
            table = PacketTable.unpack(old.load(path)[1])
            version = table.facts.version
            in_doubt = not version.is_sure or (old.version == 1 and may_be_misread(table))
            if Stamp(version.size, version.changed_ns) == stamp and not in_doubt:
                index.add(path, table.info)
    return set(index.infos)


def _write(
    file: BinaryIO, index: Index, journal: IndexCache, old: IndexFile | None, kept: set[str]
) -> None:
    storage, paths = index.access.storage, sorted(index.infos)
    # A URL that this run was not allowed to fetch may well be a good video.
    causes = {path: cause for path, cause in index.causes.items() if storage.allows(path)}
    files = {storage.split(path)[0] for path in (*paths, *causes)}
    writer = IndexWriter(file, shared_folder(files))
    for at in range(0, len(paths), _VIDEOS_A_QUERY):
        some = paths[at : at + _VIDEOS_A_QUERY]
        details = journal.load_details([path for path in some if path not in kept])
        for path in some:
            times, table = old.load(path) if old and path in kept else details.get(path, (b"", b""))
            if not table:
                raise StorageError(
                    f'The results cannot be kept in "{journal.file.parent}". Check that its disk '
                    "has room, and run the command again."
                )
            writer.add_video(path, index.infos[path], times, table)
    for path, cause in causes.items():
        writer.add_cause(path, cause)
    for archive in sorted(files.intersection(storage.archives())):
        writer.add_listing(archive, storage.listing(archive).pack())
    writer.finish()
    file.flush()
    os.fsync(file.fileno())
