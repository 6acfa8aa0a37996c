"""`open_video`: one video, with no collection around it."""

import functools
import hashlib
import io
import multiprocessing
import os
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ...errors import ConfigurationError, VideoError, shortened
from ..manifest.messages import printable
from ..scanning.images import extension_for
from ..scanning.info import NO_RATE, VideoInfo
from ..scanning.scan import scan
from ..storage import MemoryFile, Unreadable, Version, is_url
from .cache import IndexCache, whole_table
from .catalog import FOLDER_FPS
from .index import Index, scanned_again
from .video import Schema, Video

VIDEOS_KEPT = 1024
TABLE_BYTES_CARRIED = 2**15
"""A larger table of packets stays in the cache, so that its video is small to keep and to send."""
_NO_LABELS = Schema([], False, {})
_LOCAL = Index(token=b"local")


def open_video(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Video:
    """Open one video, for a `Clip` or an `Audio`. It needs no manager, and works in any process.

    A video with a name is scanned once, and after that found in the cached index until it changes.
    Bytes are scanned at each call. The result holds nothing open, and can be pickled.

    Args:
        source: A path, a URL, an archive's member such as "shard.tar/a.mp4", the bytes of a file,
            or a binary file, which is read whole. An image or a folder of images will also do.
        storage_options: Passed to fsspec.

    Returns:
        The video, with the `row` 0 and no label. In its `path`, a digest stands for a URL's query.

    Raises:
        ConfigurationError: An argument cannot work.
        VideoError: The video does not exist, or cannot be read.
        StorageError: A disk or a server keeps failing, or refuses access.
    """
    try:
        if not isinstance(source, str | os.PathLike):
            index = Index(storage_options)
            file = index.storage.held = _in_memory(source)
            name = file.name
            found = scan(file)
            return _video(index, name, found.info, found.packed_table, found.packed_times)
        if not (given := os.fsdecode(source)):
            raise ConfigurationError("open_video was given an empty path. Name a video.")
        if is_url(given):
            index = Index(storage_options)
            name = index.storage.allow_file(given)
            # The members of one archive share an index, which keeps the archive's listing.
            index = _first_with(_Keyed(index.storage.address_of(name), index))
        else:
            name, index = os.path.abspath(os.path.expanduser(given)), _LOCAL
        version = index.storage.version_now(name)
        return _named(index, index.storage.unique_name(name, version), version)
    except Unreadable as error:
        raise VideoError(printable(f'"{shortened(name, 300)}" {error}.')) from None


@dataclass(frozen=True)
class _Keyed:
    key: str
    index: Index = field(compare=False)


@functools.lru_cache(VIDEOS_KEPT)
def _first_with(keyed: _Keyed) -> Index:
    return keyed.index


@functools.cache
def _cache_of(process: int) -> IndexCache:
    """A data set's worker keeps it open, since opening takes far longer than a query."""
    return IndexCache()


@functools.lru_cache(VIDEOS_KEPT)
def _named(index: Index, name: str, version: Version) -> Video:
    times, is_worker = b"", multiprocessing.parent_process() is not None
    with nullcontext(_cache_of(os.getpid())) if is_worker else closing(IndexCache()) as cache:
        packed = cache.load_tables([name]).get(name, b"")
        if (table := whole_table(packed)) and table.facts.version == version:
            info = table.info
        else:
            found = scanned_again(index.storage.locate(name, version), table)
            cache.store([(name, found)])
            _, info, times, packed = found
    if cache.writable and len(packed) > TABLE_BYTES_CARRIED:
        packed = times = b""
    return _video(index, name, info, packed, times)


def _video(index: Index, name: str, info: VideoInfo, table: bytes, times: bytes) -> Video:
    if info.rate == NO_RATE:
        info = info._replace(rate=FOLDER_FPS)
    if info.variable_rate:
        info = index.with_times(name, info, times)
    return Video(0, name, -1, info, 0, info.frames, (), _NO_LABELS, index, table)


def _in_memory(source: Any) -> MemoryFile:
    """It is named after its content, since the engine tells videos apart by their names."""
    data = source
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        try:
            if hasattr(source, "seekable") and source.seekable():
                source.seek(0)
            data = source.read()
        except ValueError as error:
            raise ConfigurationError(
                f"open_video cannot read this file ({error}). It must be open, with 'rb'."
            ) from None
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ConfigurationError(
            "open_video takes a path, a URL, bytes or a file that was opened with 'rb', not a "
            f"{type(source).__name__}."
        )
    data = bytes(data)
    digest = hashlib.sha256(data).hexdigest()[:24]
    return MemoryFile(f"<bytes {digest}>{extension_for(data)}", data)
