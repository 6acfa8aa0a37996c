"""A folder of videos, whose subfolders are the classes."""

import logging
import os
from collections import Counter

from ...errors import VideoError
from .messages import printable
from .row import MAX_ROWS, Row, looks_like_video, plain_name, too_many_rows

log = logging.getLogger("dali_lifecycle")

_OF_THE_SYSTEM = ("__MACOSX", "@eaDir", "lost+found")
# What usually lies beside videos. Any other file might be a video of an unusual kind.
_COMPANIONS = {
    f".{extension}"
    for extension in (
        "txt csv tsv json jsonl parquet xml yaml yml md html pdf xlsx log ini db srt vtt jpg jpeg "
        "png bmp wav mp3 flac m4a npy npz pt pkl h5 py ipynb sh zip tar gz rar"
    ).split()
}


def read_folder(top: str) -> list[Row]:
    rows: list[Row] = []
    passed_over: Counter[str] = Counter()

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
            if entry.name.startswith(".") or entry.name in _OF_THE_SYSTEM:
                continue
            if entry.is_dir():
                walk(entry.path, labels or (plain_name(entry.name),), above | {real})
            elif looks_like_video(entry.name):
                rows.append(Row(entry.path, labels, named=True))
                if len(rows) > MAX_ROWS:
                    raise too_many_rows(f'"{top}"')
            elif (extension := os.path.splitext(entry.name)[1].lower()) not in _COMPANIONS:
                passed_over[extension or "without an extension"] += 1

    walk(top, (), frozenset())
    if passed_over:
        counts = ", ".join(f"{count} {kind}" for kind, count in passed_over.most_common(5))
        log.warning(
            'Passed over files in "%s" whose extension is not a video\'s: %s. To read GIFs and the '
            "like, list them: pass a list file or a sequence of paths.",
            printable(top), printable(counts),
        )  # fmt: skip
    return rows
