"""A reader's videos, indexed once for a process."""

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.warn import Once
from ...errors import VideoError
from ...video.index.video import Video
from ...video.index.videoset import VideoSet
from ...video.manifest.paths import looks_like_archive
from ...video.scanning.info import count_kinds
from ...video.storage import Storage, is_url
from .listing import Listing, class_folders, entries_of, frame_range, root_of

COLLECTIONS_KEPT = 16
FILES_CHECKED = 64
"""A collection is indexed again if one of so many of its files, spread evenly, has changed."""


class Collection:
    """Each video has its entry's label and range of frames."""

    def __init__(self, videos: list[Video], listed: list[str]) -> None:
        """`listed` also has the files that were left out, which may come back."""
        self._watched = listed[:: len(listed) // FILES_CHECKED + 1]
        self.videos = videos
        self.paths = [video.path for video in videos]
        self.lengths = np.array([video.end - video.first for video in videos], np.int64)
        self.kinds = count_kinds(video.info for video in videos)
        self.once = Once()
        self._stamps = self._some_stamps()

    def has_changed(self, skip_bad: bool) -> bool:
        """With `skip_bad`, a file that has gone keeps its place, so a rebuild keeps the order."""
        stamps = zip(self._stamps, self._some_stamps(), strict=True)
        return any(old != new for old, new in stamps if new or not skip_bad)

    def _some_stamps(self) -> list[tuple[int, int] | None]:
        return [_stamp(path) for path in self._watched]


def collection_of(listing: Listing) -> Collection:
    """Indexed once for a process, unless its list, its folders or its files are seen to change."""
    root = listing.file_root
    folders = class_folders(root) if root and not _is_url_or_archive(root) else [root]
    sources = [listing.file_list, listing.index or "", *folders]
    key = listing, os.getcwd(), tuple((path, _stamp(path)) for path in sources)
    if (collection := _indexed(*key)).has_changed(listing.skip_bad):
        forget_collections()
        collection = _indexed(*key)
    return collection


def forget_collections() -> None:
    _indexed.cache_clear()


@functools.lru_cache(COLLECTIONS_KEPT)
def _indexed(listing: Listing, working_folder: str, source_stamps: object) -> Collection:
    """The last two arguments only tell the cache when a listing has come to mean other files."""
    reach: dict[str, Any] = {"storage_options": listing.storage_options, "index": listing.index}
    if _is_url_or_archive(listing.file_root):
        found = VideoSet(listing.file_root, skip_bad=listing.skip_bad, **reach)
        return Collection(sorted(found, key=lambda video: os.fsencode(video.path)), found.files)
    entries, root = entries_of(listing), root_of(listing.file_list)
    rows = {path: row for row, path in enumerate(dict.fromkeys(entry.path for entry in entries))}
    try:
        # An iterator's items are always videos. A list's could be tables or archives.
        readable = VideoSet(iter(rows), root=root, skip_bad=listing.skip_bad, **reach)
    except VideoError as error:
        causes = str(error).rsplit("\n", 1)[0]  # The last line has a VideoSet's advice.
        raise VideoError(
            f"{causes}\nMend or remove them, or pass skip_bad=True. As in DALI, relative paths "
            "start at the working folder, also those in a file_list."
        ) from None
    by_row = {video.row: video for video in readable}
    videos = []
    for entry in entries:
        if video := by_row.get(rows[entry.path]):
            first, end = frame_range(entry, video.info, listing)
            videos.append(replace(video, label=entry.label, first=first, end=end))
    return Collection(videos, readable.files)


def _is_url_or_archive(file_root: str) -> bool:
    """Those are read as a `VideoSet` reads them."""
    in_archive = looks_like_archive(Storage().split(file_root)[0]) and not os.path.isdir(file_root)
    return in_archive or is_url(file_root)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
