"""The `videos` argument, in any of its forms, as rows."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import ConfigurationError, ListError, VideoError
from .listfile import read_list
from .row import MAX_ROWS, Row, is_url, looks_like_video, plain_name, too_many_rows


def read_rows(videos: Any, root: Any, segments: str | None) -> list[Row]:
    """Rows with absolute paths."""
    if root is not None and not (_is_path(root) and os.path.isdir(root)):
        raise ConfigurationError(f"root={root!r} is not a folder.")
    base = None if root is None else os.path.abspath(os.fsdecode(root))
    if _is_path(videos):
        rows = _from_path(os.fsdecode(videos), base, segments)
    elif isinstance(videos, Iterable) and not isinstance(videos, set | frozenset | dict):
        rows = list(_from_sequence(videos, base or os.getcwd(), segments))
    else:
        raise ConfigurationError(
            "videos must be a folder, a list file, or a sequence (in a fixed order) of paths or "
            f"of (path, label), not {type(videos).__name__}."
        )
    if not rows:
        where = f'"{os.fsdecode(videos)}"' if _is_path(videos) else "the sequence"
        raise VideoError(f"There are no videos in {where}. Check the path and the extensions.")
    return rows


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _from_path(path: str, root: str | None, segments: str | None) -> list[Row]:
    if is_url(path):
        raise VideoError(f'"{path}" is a URL, and only local files are read. Download it first.')
    path = os.path.expanduser(path)
    if root is not None and not os.path.exists(path):
        path = os.path.join(root, path)
    path = os.path.abspath(path)
    if os.path.isdir(path):
        return _from_folder(path)
    if not os.path.isfile(path):
        raise VideoError(f'"{path}" does not exist. Pass a folder of videos or a list file.')
    if looks_like_video(path):
        return [Row(path)]
    return read_list(path, root or os.path.dirname(path), segments)


def _from_folder(top: str) -> list[Row]:
    rows: list[Row] = []

    def walk(folder: str, label: str | None, above: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in above:  # A link back to a parent.
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise VideoError(f'The folder "{folder}" cannot be read: {error.strerror}.') from None
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir", "lost+found"):
                continue
            if entry.is_dir():
                walk(entry.path, label or plain_name(entry.name), above | {real})
            elif looks_like_video(entry.name):
                rows.append(Row(entry.path, label, named=True))
                if len(rows) > MAX_ROWS:
                    raise too_many_rows(f'"{top}"')

    walk(top, None, frozenset())
    return rows


def _from_sequence(items: Iterable[Any], root: str, segments: str | None) -> Iterator[Row]:
    if hasattr(items, "__len__") and len(items) > MAX_ROWS:  # type: ignore[arg-type]
        raise too_many_rows("videos")
    for number, item in enumerate(items):
        where = f"videos[{number}]"
        if number >= MAX_ROWS:
            raise too_many_rows("videos")
        cells = list(item) if isinstance(item, Iterable) and not _is_path(item) else [item]
        if len(cells) not in (1, 2, 4) or not _is_path(cells[0]):
            raise ListError(
                f"{where} is {item!r}. Give path, (path, label) or (path, label, start, end)."
            )
        label = cells[1] if len(cells) > 1 else None
        if hasattr(label, "item") and getattr(label, "ndim", None) == 0:
            label = label.item()  # type: ignore[union-attr]
        if isinstance(label, bool):
            label = int(label)
        if isinstance(label, float) and math.isnan(label):
            label = None
        if not isinstance(label, str | int | float | None):
            raise ListError(f"{where} has the label {label!r}. Give one number or one name.")
        text = None if label is None else str(label)
        yield Row.of(where, root, os.fsdecode(cells[0]), text, cells[2:], segments)
