"""The entries that `filenames`, `file_list` or `file_root` name, by the rules of DALI's reader."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from ..._core.warn import log
from ...errors import ListError
from ...video.manifest.messages import printable
from ...video.manifest.paths import looks_like_video, refuse_if_local, resolve
from ...video.manifest.text import read_text, split_lines
from ...video.scanning.info import VideoInfo
from ...video.storage import Storage, is_url
from ...video.storage.urls import Url, is_local

INT32_LIMIT = 2**31
TICK_SECONDS = 5e-5
"""DALI's experimental reader cuts a time down to its file's clock, whose tick is about this."""

_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Listing:
    """The arguments that say which videos are read."""

    filenames: tuple[str, ...]
    labels: tuple[int, ...]
    file_list: str
    file_root: str
    in_frames: bool
    rounds_up: tuple[bool, bool]
    """A range's start, and its end."""
    experimental: bool
    skip_bad: bool
    index: str | None
    storage_options: Mapping[str, Any] | None = field(hash=False, repr=False)


class ListedVideo(NamedTuple):
    """A video or a range of it, in seconds or frames. `where` names its line in a list."""

    path: str
    label: int
    start: float = 0
    end: float = 0
    where: str = ""


def entries_of(listing: Listing) -> list[ListedVideo]:
    if listing.filenames:
        labels = listing.labels or range(len(listing.filenames))
        return list(map(ListedVideo, listing.filenames, labels))
    if listing.file_list:
        return _in_list(listing.file_list, Storage(listing.storage_options))
    return _in_folders(listing.file_root)


def frame_range(entry: ListedVideo, info: VideoInfo, listing: Listing) -> tuple[int, int]:
    """The first frame, and the one after the last. An end of 0 is the video's end."""
    if entry.start == entry.end == 0:
        return 0, info.frames
    first, end = (_experimental_range if listing.experimental else _range)(entry, info, listing)
    if not 0 <= first <= end <= info.frames:
        option = 'file_list_format="frames"' if listing.experimental else "file_list_frame_num=True"
        unit = "frames" if listing.in_frames else f"seconds, unless {option}"
        raise ListError(
            f"{entry.where}: {entry.start:g} to {entry.end:g} means frames {first} to {end}, which "
            f'is no range within the {info.frames} frames of "{printable(entry.path)}". Correct '
            f"the bounds. They count {unit}."
        )
    return first, end


def _range(entry: ListedVideo, info: VideoInfo, listing: Listing) -> tuple[int, int]:
    """A negative bound counts from the end."""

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

    first = frame(entry.start, entry.start < 0, listing.rounds_up[0])
    return first, frame(entry.end, entry.end <= 0, listing.rounds_up[1])


def _experimental_range(entry: ListedVideo, info: VideoInfo, listing: Listing) -> tuple[int, int]:
    """A negative frame counts from the end. A range is cut to its video, and may be empty."""

    def frame(bound: float, up: bool) -> int:
        if listing.in_frames:
            exact = float(np.float32(bound + info.frames * (bound < 0)))
            return math.ceil(exact) if up else math.floor(exact)
        times = np.append(times := info.times(), times[-1] + 1 / info.rate)
        if up:
            return int(times.searchsorted(bound - TICK_SECONDS))
        return max(0, int(times.searchsorted(bound + 1e-12)) - 1)

    end = min(frame(entry.end, listing.rounds_up[1]), info.frames) if entry.end else info.frames
    return min(frame(entry.start, listing.rounds_up[0]), max(0, end)), max(0, end)


def root_of(file_list: str) -> str | None:
    """Where a list on a server lies. Its rows start there, and only that host gets the options."""
    if is_local(file_list):
        return None
    url = Url.parse(file_list)
    return str(url._replace(path=url.path.rpartition("/")[0], query=""))


def class_folders(file_root: str) -> list[str]:
    return sorted((entry.path for entry in _scan(file_root) if entry.is_dir()), key=os.fsencode)


def _in_list(file_list: str, storage: Storage) -> list[ListedVideo]:
    file_list = storage.allow_file(file_list) if is_url(file_list) else file_list
    name = printable(os.path.basename(file_list))
    entries, empty, root = [], 0, root_of(file_list)
    for number, line in enumerate(split_lines(name, read_text(file_list, None, storage)), start=1):
        line, where = line.strip(), f"{name} line {number}"
        if not line or (line.startswith("#") and not os.path.isfile(line.split()[0])):
            continue
        path, (label, *bounds) = _path_and_numbers(line, where)
        if root:
            refuse_if_local(where, resolve(root, path), root)
        # DALI keeps the bounds as 32-bit floats, which decides how they round to frames.
        bounds = np.clip(bounds[:2], -INT32_LIMIT, INT32_LIMIT).astype(np.float32).tolist()
        if len(bounds) == 2 and bounds[0] == bounds[1]:
            empty += 1
        else:
            start, end = [*bounds, 0, 0][:2]
            entries.append(ListedVideo(path, int(label), start, end, where))
    if not entries:
        rule = "A line with an equal start and end gives none" if empty else "Give one a line"
        raise ListError(f'"{printable(file_list)}" has no videos. {rule}.')
    if empty:
        log.warning("%d lines of %s have an equal start and end, and are left out.", empty, name)
    return entries


def _path_and_numbers(line: str, where: str) -> tuple[str, list[float]]:
    """A path may hold spaces. As in DALI, words after the numbers are ignored."""
    fields = line.split()
    for count in range(1, len(fields)):
        numbers = list(map(float, takewhile(_NUMBER.fullmatch, fields[count:])))
        rest = "".join(fields[count + len(numbers) :])
        if not numbers or (rest and not looks_like_video(fields[count - 1].strip('"'))):
            continue
        # A bound such as 0,5 or 00:10 is a mistake, not a remark.
        if numbers[0].is_integer() and 0 <= numbers[0] < INT32_LIMIT and not _NUMBER.match(rest):
            return line.rsplit(maxsplit=len(fields) - count)[0].strip('"'), numbers
        break
    raise ListError(
        f'{where}: "{printable(line)}" is not a path, a label and perhaps a start and an end. '
        "Separate them by spaces, and make the label a whole number from 0."
    )


def _in_folders(file_root: str) -> list[ListedVideo]:
    entries, others = [], []
    for label, folder in enumerate(class_folders(file_root)):
        for file in _scan(folder):
            if not file.is_dir() and not file.name.startswith("."):
                if looks_like_video(file.name) or "." not in file.name:
                    entries.append(ListedVideo(file.path, label))
                else:
                    others.append(file.path)
    if others:
        message = '%d files in file_root are not named like videos, and are left out: "%s".'
        log.warning(message, len(others), printable(others[0]))
    if not entries:
        raise ListError(
            f'"{printable(file_root)}" has no videos. They belong in its subfolders, one for each '
            "class."
        )
    return sorted(entries, key=lambda entry: os.fsencode(entry.path))


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        raise ListError(
            f'The folder "{printable(folder)}" cannot be read: {error.strerror}. Check file_root.'
        ) from None
