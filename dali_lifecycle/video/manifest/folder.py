"""A folder of videos, whose subfolders are the classes."""

import logging
import os
from collections import Counter

from ...errors import ConfigurationError, VideoError
from .cells import plain_name
from .messages import printable
from .paths import looks_like_video
from .row import MAX_ROWS, Row, too_many_rows

log = logging.getLogger("dali_lifecycle")

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The tables that describe a folder in the layout of Hugging Face's data sets."""

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "lost+found")
# What usually lies beside videos. Any other file might be a video of an unusual kind.
_COMPANIONS = {
    f".{extension}"
    for extension in (
        "txt csv tsv json jsonl parquet xml yaml yml md html pdf xlsx log ini db srt vtt jpg jpeg "
        "png bmp wav mp3 flac m4a npy npz pt pkl h5 py ipynb sh zip tar gz rar"
    ).split()
}


def metadata_file(folder: str) -> str:
    """The table in a folder, to which `columns=` applies."""
    found = [name for name in METADATA if os.path.isfile(os.path.join(folder, name))]
    if len(found) != 1:
        has = f"both {found[0]} and {found[1]}" if found else f"none of {', '.join(METADATA)}"
        raise ConfigurationError(
            f'columns= needs one table, and the folder "{printable(folder)}" has {has}. Pass the '
            "table's file, or the subfolder that holds it."
        )
    return os.path.join(folder, found[0])


def read_folder(top: str) -> list[Row]:
    rows: list[Row] = []
    passed_over: Counter[str] = Counter()
    tables: list[str] = []

    def walk(folder: str, labels: tuple[str, ...], above: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in above:  # A link back to a parent.
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            message = f'The folder "{folder}" cannot be read: {error.strerror}.'
            raise VideoError(printable(message)) from None
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                walk(entry.path, labels or (plain_name(entry.name),), above | {real})
            elif looks_like_video(entry.name):
                rows.append(Row(entry.path, labels, named=True))
                if len(rows) > MAX_ROWS:
                    raise too_many_rows(f'"{top}"')
            elif entry.name in METADATA:
                tables.append(entry.path)
            elif (extension := os.path.splitext(entry.name)[1].lower()) not in _COMPANIONS:
                passed_over[extension or "without an extension"] += 1

    walk(top, (), frozenset())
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
