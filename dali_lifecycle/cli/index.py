"""`dali-lifecycle index`."""

import os
from contextlib import closing
from typing import Any

import typer

from ..errors import StorageError
from ..video.index.cache import IndexCache
from ..video.index.catalog import describe_skipped
from ..video.index.scanners import RayScanners, Scanners
from ..video.index.writing import write_index
from ..video.manifest.messages import printable
from ..video.storage import Storage, is_url

CAUSES_SHOWN = 20


def run(
    videos: list[str] | None, output: str | None, ray: bool, prune: bool, listing: dict[str, Any]
) -> bool:
    if prune and not videos and not output:
        return _prune()
    if prune or not videos or not output:
        raise typer.BadParameter("Give VIDEOS and --output FILE, or --prune alone.")
    storage_options = listing.pop("storage_options")
    collection = videos if len(videos) > 1 else videos[0]
    scanners = RayScanners if ray else Scanners
    written = write_index(collection, output, storage_options, listing, scanners)
    if written.indexed:
        print(
            f"Wrote {printable(output)}: {written.indexed} videos, {written.scanned} scanned now."
        )
    if written.skipped:
        print(f"{len(written.skipped)} of {len(written.rows)} videos cannot be read:")
    for entry in written.skipped[:CAUSES_SHOWN]:
        print(f"  {describe_skipped(written.rows, entry)}")
    if (more := len(written.skipped) - CAUSES_SHOWN) > 0:
        print(f"  and {more} more; `dali-lifecycle check` lists all.")
    return written.indexed > 0


def _prune() -> bool:
    """Entries of URLs stay, since asking for them would take their credentials."""
    split = Storage().split
    with closing(IndexCache()) as cache:
        paths = cache.paths()
        gone = [path for path in paths if not is_url(path) and _is_gone(split(path)[0])]
        if not cache.remove(gone):
            raise StorageError(f'"{cache.file}" cannot be changed. Check its disk, and try again.')
    print(f"Dropped {len(gone)} of {len(paths)} entries from {cache.file}.")
    return True


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError | ValueError)
    return False
