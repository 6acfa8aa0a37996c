"""The videos that `filenames`, `file_list` or `file_root` name, by the rules of DALI's reader."""

import functools
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ListError, VideoError
from ..video.index.info import VideoInfo, count_kinds
from ..video.index.video import Video
from ..video.index.videoset import VideoSet
from ..video.manifest.messages import printable
from ..video.manifest.paths import looks_like_archive, looks_like_video
from ..video.manifest.text import read_text, split_lines
from ..video.storage import Storage, is_url

COLLECTIONS_KEPT = 16
FILES_CHECKED = 64
"""A collection is indexed again if one of so many of its files, spread evenly, has changed."""

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d)?"
_FIELD = re.compile(r"\S+")

log = logging.getLogger("dali_lifecycle")


@dataclass(frozen=True)
class Listing:
    """The arguments that say which videos are read."""

    filenames: tuple[str, ...]
    labels: tuple[int, ...]
    file_list: str
    file_root: str
    in_frames: bool
    round_outwards: bool
    skip_bad: bool
    index: str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, hash=False, repr=False)


class Entry(NamedTuple):
    path: str
    label: int
    start: float = 0
    end: float = 0
    where: str = ""


@dataclass(eq=False)
class Collection:
    """Each video has its entry's label and range of frames."""

    videos: list[Video]
    paths: list[str]
    lengths: NDArray[np.int64]
    kinds: Counter[VideoInfo]
    stamps: list[tuple[int, int] | None]


def collection_of(listing: Listing) -> Collection:
    """Indexed once for a process, unless its list, its folders or its files are seen to change."""
    folders = [listing.file_root] if _is_stored(listing) else _class_folders(listing.file_root)
    sources = [listing.file_list, listing.index or "", *folders]
    key = listing, os.getcwd(), tuple((path, _stamp(path)) for path in sources)
    if (collection := _indexed(*key)).stamps != _some_stamps(collection.paths):
        forget_collections()
        collection = _indexed(*key)
    return collection


def forget_collections() -> None:
    _indexed.cache_clear()


@functools.lru_cache(COLLECTIONS_KEPT)
def _indexed(listing: Listing, working_folder: str, source_stamps: object) -> Collection:
    """The last two arguments only tell the cache when a listing has come to mean other files."""
    reach: dict[str, Any] = {"storage_options": listing.storage_options, "index": listing.index}
    if _is_stored(listing):
        found = VideoSet(listing.file_root, skip_bad=listing.skip_bad, **reach)
        return _collection(sorted(found, key=lambda video: os.fsencode(video.path)))
    entries = _entries(listing)
    rows = {path: row for row, path in enumerate(dict.fromkeys(entry.path for entry in entries))}
    try:
        readable = VideoSet(list(rows), skip_bad=listing.skip_bad, **reach)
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
            first, end = _frame_range(entry, video.info, listing)
            videos.append(replace(video, label=entry.label, first=first, end=end))
    return _collection(videos)


def _is_stored(listing: Listing) -> bool:
    """Whether `file_root` is a URL or an archive, which is read as a `VideoSet` reads it."""
    root = listing.file_root
    inside = looks_like_archive(Storage().split(root)[0]) and not os.path.isdir(root)
    return inside or is_url(root)


def _collection(videos: list[Video]) -> Collection:
    paths = [video.path for video in videos]
    lengths = np.array([video.end - video.first for video in videos], np.int64)
    kinds = count_kinds(video.info for video in videos)
    return Collection(videos, paths, lengths, kinds, _some_stamps(paths))


def _entries(listing: Listing) -> list[Entry]:
    if listing.filenames:
        return list(map(Entry, listing.filenames, listing.labels or range(len(listing.filenames))))
    entries = _listed(listing) if listing.file_list else _found(listing.file_root)
    if not entries:
        rule = "A line with an equal start and end gives none" * bool(listing.file_list)
        raise ListError(
            f'"{printable(listing.file_list or listing.file_root)}" has no videos. '
            f"{rule or 'They belong in its subfolders, one for each class'}."
        )
    return entries


def _listed(listing: Listing) -> list[Entry]:
    storage, file_list = Storage(listing.storage_options), listing.file_list
    file_list = storage.allow_file(file_list) if is_url(file_list) else file_list
    name = printable(os.path.basename(file_list))
    lines = split_lines(name, read_text(file_list, None, storage))
    entries, empty = [], 0
    for number, line in enumerate(lines, start=1):
        fields = list(_FIELD.finditer(line))
        if not fields or (fields[0][0].startswith("#") and not os.path.isfile(fields[0][0])):
            continue
        # The numbers are read from the right, so that a path may hold spaces.
        numbers: list[str] = []
        while len(fields) > 1 and re.fullmatch(_NUMBER, fields[-1][0]):
            numbers.insert(0, fields.pop()[0])
        where = f"{name} line {number}"
        if not numbers or not re.fullmatch(r"\d{1,9}(\.0*)?", numbers[0]):
            raise ListError(
                f'{where}: "{printable(line.strip())}" is not a path, a label and perhaps a start '
                "and an end. Separate them by spaces, and make the label a whole number from 0."
            )
        path = line[fields[0].start() : fields[-1].end()].strip('"')
        # DALI keeps the bounds as 32-bit floats, which decides how they round to frames.
        bounds = [float(np.float32(bound)) for bound in numbers[1:3]]
        if len(bounds) == 2 and bounds[0] == bounds[1]:
            empty += 1
        else:
            start, end = [*bounds, 0, 0][:2]
            entries.append(Entry(path, int(float(numbers[0])), start, end, where))
    if empty:
        log.warning("%d lines of %s have an equal start and end, and are left out.", empty, name)
    return entries


def _found(file_root: str) -> list[Entry]:
    entries, others = [], []
    for label, folder in enumerate(_class_folders(file_root)):
        for file in _scan(folder):
            if not file.is_dir() and not file.name.startswith("."):
                if looks_like_video(file.name) or "." not in file.name:
                    entries.append(Entry(file.path, label))
                else:
                    others.append(file.path)
    if others:
        message = '%d files in file_root are not named like videos, and are left out: "%s".'
        log.warning(message, len(others), printable(others[0]))
    return sorted(entries, key=lambda entry: os.fsencode(entry.path))


def _class_folders(file_root: str) -> list[str]:
    found = _scan(file_root) if file_root else []
    return sorted((entry.path for entry in found if entry.is_dir()), key=os.fsencode)


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        raise ListError(
            f'The folder "{printable(folder)}" cannot be read: {error.strerror}. Check file_root.'
        ) from None


def _frame_range(entry: Entry, info: VideoInfo, listing: Listing) -> tuple[int, int]:
    """A negative bound counts from the end, and an end of 0 is the end."""

    def frame(bound: float, from_end: bool, up: bool) -> int:
        origin = info.frames * from_end
        if listing.in_frames or not bound:
            return int(np.float32(origin + bound))
        offset = bound * info.rate
        if info.variable_rate:
            times = np.append(times := info.times(), times[-1] + 1 / info.rate)
            if 0 <= (time := bound + times[-1] * from_end) <= times[-1]:
                offset = float(np.interp(time, times, np.arange(len(times)))) - origin
        return origin + (math.ceil(offset) if up else math.floor(offset))

    if entry.start == entry.end == 0:
        return 0, info.frames
    first = frame(entry.start, entry.start < 0, not listing.round_outwards)
    end = frame(entry.end, entry.end <= 0, listing.round_outwards)
    if not 0 <= first <= end <= info.frames:
        unit = "frames" if listing.in_frames else "seconds, unless file_list_frame_num=True"
        raise ListError(
            f"{entry.where}: {entry.start:g} to {entry.end:g} means frames {first} to {end}, which "
            f'is no range within the {info.frames} frames of "{printable(entry.path)}". Correct '
            f"the bounds. They count {unit}."
        )
    return first, end


def _some_stamps(paths: list[str]) -> list[tuple[int, int] | None]:
    return [_stamp(path) for path in paths[:: len(paths) // FILES_CHECKED + 1]]


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
