"""From a path, a URL or a pattern that the user gave, to the names that it stands for."""

import glob
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from ...errors import ConfigurationError, VideoError
from ..storage import Storage, Unreadable, is_url
from ..storage.urls import Url, is_web, joined
from .folder import MOST_LEVELS
from .messages import printable
from .options import ReadOptions
from .paths import is_path, looks_like_archive, looks_like_image, looks_like_table, looks_like_video

MOST_FILES = 1_000_000
_RANGE = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})")


def parts_of(videos: Any) -> list[str] | None:
    """The paths of a collection that lies in files. None for rows in memory."""
    if is_path(videos):
        return [os.fsdecode(videos)]
    if not (isinstance(videos, Sequence) and len(videos) and _names_a_collection(videos[0])):
        return None
    if any(is_path(item) and looks_like_video(os.fsdecode(item)) for item in videos):
        return None  # Such as all files of a folder, of which `skip_bad` leaves out the tables.
    for number, item in enumerate(videos):
        if not _names_a_collection(item):
            raise ConfigurationError(
                f"videos[0] is a table or an archive, and videos[{number}] is not. Give a sequence "
                "of those alone, or one of videos."
            )
    return list(map(os.fsdecode, videos))


def public_name(path: str) -> str:
    """A path as it is, or a URL without its secrets."""
    return Url.parse(path).name if is_url(path) else path


def expand(path: str, options: ReadOptions) -> list[str]:
    """Absolute paths and names of URLs, sorted. A path that exists is no pattern."""
    if re.match(r"[^?]*::\w+://", path):
        raise ConfigurationError(
            f'"{printable(path)}" is a chain of URLs, which is not supported. Pass the last URL '
            "alone: archives are read in place, and only the bytes of each clip are fetched."
        )
    if not is_url(path):
        path = os.path.expanduser(path)
        if os.path.exists(path):
            return [os.path.abspath(path)]
    pattern, mark, query = path.partition("?") if is_web(path) else (path, "", "")
    paths = (each + mark + query for each in _without_braces(pattern))
    return sorted({name for each in paths for name in _matches(each, options)})


def _names_a_collection(item: Any) -> bool:
    name = public_name(os.fsdecode(item)) if is_path(item) else ""
    return looks_like_table(name) or looks_like_archive(name)


def _without_braces(path: str) -> list[str]:
    if "{" not in path:
        return [path]
    from braceexpand import braceexpand

    ranges = (abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(path))
    choices = (text.count(",") + 1 for text in path.split("{")[1:])
    if math.prod([*ranges, *choices]) > MOST_FILES:
        raise ConfigurationError(
            f'"{printable(path)}" names more than the limit of {MOST_FILES:,} files. Narrow it.'
        )
    with suppress(ValueError):  # Braces that do not pair up.
        return list(braceexpand(path, escape=False))
    return [path]


def _matches(path: str, options: ReadOptions) -> list[str]:
    root, storage = options.root, options.storage
    if is_url(path):
        if "*" not in (name := public_name(path)):
            return [_given(path, storage)]
        url = Url.parse(path)
        folder = storage.allow_folder(url._replace(path=url.path.split("*")[0].rpartition("/")[0]))
        found = _remote_matches(folder, name[len(folder) + 1 :], storage)
    elif not (found := _local_matches(path, "")) and not is_url(root):
        if not (found := _local_matches(path, root)) and not re.search(r"[*?]", path):
            return [os.path.abspath(os.path.join(root, path))]
    elif not found:
        if "*" not in path:
            return [path if os.path.isabs(path) else joined(root, path)]
        found = _remote_matches(root, path, storage)
    if not found:
        raise VideoError(f'No file matches "{printable(path)}". Check the pattern.')
    return found


def _given(url: str, storage: Storage) -> str:
    name = public_name(url)
    is_file = looks_like_video(name) or looks_like_image(name) or looks_like_archive(name)
    if is_file or storage.split(name)[1]:
        return storage.allow_file(url)
    if looks_like_table(name):
        return storage.allow_file(url, and_neighbours=True)
    return storage.allow_folder(Url.parse(url))


def _local_matches(path: str, root: str) -> list[str]:
    if os.path.exists(whole := os.path.abspath(os.path.join(root, path))):
        return [whole]
    found = glob.glob(os.path.join(glob.escape(root), path), recursive=True)
    return list(map(os.path.abspath, found))


def _remote_matches(folder: str, pattern: str, storage: Storage) -> list[str]:
    wanted = pattern.split("/")
    try:
        names = storage.walk(folder, MOST_LEVELS if "**" in wanted else len(wanted))
    except Unreadable:
        return []
    return [name for name in names if _fits(name[len(folder) + 1 :].split("/"), wanted)]


def _fits(parts: list[str], wanted: list[str]) -> bool:
    """By the rules of `glob`: ** is any number of folders."""
    if not parts or not wanted:
        return not parts and not wanted
    if wanted[0] == "**":
        return _fits(parts, wanted[1:] or ["*"]) or _fits(parts[1:], wanted)
    return fnmatchcase(parts[0], wanted[0]) and _fits(parts[1:], wanted[1:])
