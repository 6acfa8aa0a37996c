"""Finding files: what a path or a pattern stands for, and the videos in a folder."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from ..._core.warn import log
from ...errors import ConfigurationError, VideoError
from ..storage import Storage, Unreadable, is_url
from ..storage.urls import Url, is_web, joined
from .cells import plain_name
from .messages import printable
from .options import ReadOptions
from .paths import (
    is_path,
    looks_like_archive,
    looks_like_image,
    looks_like_table,
    looks_like_video,
    shared_folder,
)
from .row import MAX_ROWS, Row, too_many_rows

MOST_FILES = 1_000_000
_RANGE = re.compile(r"\{(-?\d{1,30})\.\.(-?\d{1,30})")

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The tables that describe a folder in the layout of Hugging Face's data sets."""
MOST_LEVELS = 16
"""Of the folders under a URL, since the links of web pages may go round in a circle."""

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "lost+found")
# What usually lies beside videos. Any other file might be a video of an unusual kind.
_COMPANIONS = {
    f".{extension}"
    for extension in (
        "txt csv tsv json jsonl parquet xml yaml yml md html pdf xlsx log ini db srt vtt jpg jpeg "
        "png bmp wav mp3 flac m4a npy npz pt pkl h5 py ipynb sh zip tar gz rar "
        "cls idx index"
    ).split()
}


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


def metadata_file(folder: str, exists: Callable[[str], bool] = os.path.isfile) -> str:
    """The table in a folder, to which `columns=` applies."""
    found = [name for name in METADATA if exists(os.path.join(folder, name))]
    if len(found) != 1:
        has = f"both {found[0]} and {found[1]}" if found else f"none of {', '.join(METADATA)}"
        raise ConfigurationError(
            f'columns= needs one table, and the folder "{printable(folder)}" has {has}. Pass the '
            "table's file, or the subfolder that holds it."
        )
    return os.path.join(folder, found[0])


def is_hidden(relative: str) -> bool:
    return any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in relative.split("/"))


def unwrapped(members: list[str]) -> str:
    """The folders that archives have around their classes, as `zip -r data.zip data` makes them."""
    shown = [name for name in members if not is_hidden(name)]
    tables = [name for name in shown if os.path.basename(name) in METADATA]
    classes = [os.path.dirname(name) for name in shown if looks_like_video(name)]
    return shared_folder(tables or classes)


def read_folder(top: str) -> list[Row]:
    return _rows_of(top, _walk(top, frozenset()))


def is_folder_of_videos(path: str) -> bool:
    """In a sequence a folder may also be one video, whose images may lie beside their source."""
    if not os.path.isdir(path):
        return False
    try:
        videos = len(list(islice(filter(looks_like_video, _walk(path, frozenset())), 2)))
    except VideoError:  # Reading it as a row reports that, or skips it.
        return False
    has_images = any(looks_like_image(name) and not is_hidden(name) for name in os.listdir(path))
    if has_images and videos > 1:
        raise ConfigurationError(
            f'"{printable(path)}" holds both videos and images, which could be the frames of one '
            "video. Pass VideoSet(folder) in its place for the videos, or (folder, label) for that."
        )
    return videos > 0 and not has_images


def read_names(top: str, names: Iterable[str]) -> list[Row]:
    """As a folder that holds these files would be read."""
    shown = (name for name in names if not is_hidden(name[len(top) + 1 :]))
    return _rows_of(top, sorted(shown, key=lambda name: name.split("/")))


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a parent.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        message = f'The folder "{folder}" cannot be read: {error.strerror}.'
        raise VideoError(printable(message)) from None
    for entry in entries:
        if not (entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS):
            yield from _walk(entry.path, above | {real}) if entry.is_dir() else [entry.path]


def _rows_of(top: str, paths: Iterable[str]) -> list[Row]:
    rows: list[Row] = []
    passed_over: Counter[str] = Counter()
    tables: list[str] = []
    labels: dict[str, tuple[str, ...]] = {"": ()}
    skip = len(os.path.join(top, ""))
    for path in paths:
        if looks_like_video(path):
            folder = path[skip : max(skip, path.find("/", skip))]
            if folder not in labels:
                labels[folder] = (plain_name(folder),)
            rows.append(Row(path, labels[folder], named=True))
            if len(rows) > MAX_ROWS:
                raise too_many_rows(f'"{top}"')
        elif os.path.basename(path) in METADATA:
            tables.append(path)
        elif (extension := os.path.splitext(path)[1].lower()) not in _COMPANIONS:
            passed_over[extension or "without an extension"] += 1
    if tables:
        log.warning(
            '"%s" was not read. To take labels or captions from it, pass its folder with columns=, '
            'such as columns={"path": "file_name", "label": "label"}.',
            printable(tables[0]),
        )
    if passed_over:
        counts = ", ".join(f"{count} {kind}" for kind, count in passed_over.most_common(5))
        log.warning(
            'Passed over files in "%s" whose extension is not a video\'s: %s. To read GIFs and the '
            "like, list them: pass a list file or a sequence of paths.",
            printable(top),
            printable(counts),
        )
    return rows
