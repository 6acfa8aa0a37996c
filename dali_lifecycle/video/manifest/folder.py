"""A folder of videos, whose subfolders are the classes."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from ...errors import ConfigurationError, VideoError
from .cells import plain_name
from .messages import printable
from .paths import looks_like_video, shared_folder
from .row import MAX_ROWS, Row, too_many_rows

log = logging.getLogger("dali_lifecycle")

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
            printable(top), printable(counts),
        )  # fmt: skip
    return rows
