"""The `videos` argument, in any of its forms, as rows."""

import os
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

from ...errors import ConfigurationError, VideoError
from .carried import typed_column
from .cells import labels_of, segment_of
from .csvfile import read_csv
from .dataframes import is_dataframe, is_parquet, read_dataframe, read_parquet
from .folder import metadata_file, read_folder
from .guess.listfile import read_untidy_list
from .jsonfile import has_json_name, is_json, json_rows
from .messages import printable
from .options import ReadOptions
from .paths import is_path, is_url, looks_like_image, looks_like_video, resolve
from .row import MAX_ROWS, Row, too_many_rows
from .sequences import read_items
from .table import Table
from .text import read_text


class Manifest(NamedTuple):
    """A collection as it is written down. No video has been opened."""

    rows: list[Row]
    """With absolute paths."""
    column_types: dict[str, type]
    carried: list[list[Any]]
    """For each key of `column_types`, a value for each row."""


def read_manifest(videos: Any, options: ReadOptions) -> Manifest:
    if is_path(videos):
        manifest = _from_path(os.fsdecode(videos), options)
    else:
        options = options._replace(root=options.root or os.getcwd())
        manifest = _from_table("videos", _table_in_memory(videos, options), options)
    if not manifest.rows:
        where = f'"{printable(os.fsdecode(videos))}"' if is_path(videos) else "the sequence"
        raise VideoError(f"There are no videos in {where}. It has no rows.")
    return manifest


def _table_in_memory(videos: Any, options: ReadOptions) -> Table:
    if is_dataframe(videos):
        return read_dataframe(videos, options)
    if not isinstance(videos, Iterable) or isinstance(videos, set | frozenset | dict):
        raise ConfigurationError(
            "videos must be a folder, a list file, a table, or a sequence (in a fixed order) of "
            f"paths, of (path, label) or of dicts, not {type(videos).__name__}."
        )
    if isinstance(videos, Sized) and len(videos) > MAX_ROWS:
        raise too_many_rows("videos")
    items = ((f"videos[{number}]", item) for number, item in enumerate(videos))
    return read_items("videos", items, options)


def _from_path(path: str, options: ReadOptions) -> Manifest:
    if is_url(path):
        raise VideoError(
            f'"{printable(path)}" is a URL, and only local files are read. Download it first.'
        )
    path = os.path.expanduser(path)
    if options.root and not os.path.exists(path):
        path = os.path.join(options.root, path)
    path = os.path.abspath(path)
    is_folder = os.path.isdir(path)
    if not is_folder and not os.path.isfile(path):
        raise VideoError(
            f'"{printable(path)}" does not exist. Pass a folder of videos or a list file.'
        )
    if is_folder and options.selection is not None:
        path, is_folder = metadata_file(path), False
    if is_folder or looks_like_video(path) or looks_like_image(path):
        if options.selection is not None:
            raise ConfigurationError(
                f'columns= needs a table, and "{printable(path)}" is a video. Pass a table, or '
                "leave columns= out."
            )
        if rows := read_folder(path) if is_folder else [Row(path)]:
            return Manifest(rows, {}, [])
        raise VideoError(
            f'There are no videos in "{printable(path)}". Check the path and the extensions. '
            "Images, and folders of frames, are read where a list or a sequence names them."
        )
    options = options._replace(root=options.root or os.path.dirname(path))
    return _from_table(os.path.basename(path), _table_in_file(path, options), options)


def _table_in_file(path: str, options: ReadOptions) -> Table:
    if is_parquet(path):
        return read_parquet(path, options)
    name, text = os.path.basename(path), read_text(path, options.encoding)
    if not has_json_name(name) and (table := read_csv(name, text, options)):
        return table
    if is_json(name, text):
        return read_items(name, json_rows(name, text), options)
    return read_untidy_list(name, text, options)


def _from_table(name: str, table: Table, options: ReadOptions) -> Manifest:
    columns = table.columns
    rows: list[Row] = []
    carried: dict[str, list[Any]] = {key: [] for key in columns.carried}
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    for where, cells in table.records:
        path = resolve(options.root, columns.path_in(where, cells))
        labels: tuple[str, ...] = ()
        if columns.label is not None:
            labels = labels_of(where, cells[columns.label], options.multi_label)
        segment = None
        if columns.start is not None or columns.end is not None:
            # Without one of the two columns, a segment reaches that end of its video.
            start, end = (0 if i is None else cells[i] for i in (columns.start, columns.end))
            segment = segment_of(where, start, end, options.segments)
        rows.append(Row(path, shared.setdefault(labels, labels), segment, where))
        for key, index in columns.carried.items():
            carried[key].append(cells[index])
        if len(rows) > MAX_ROWS:
            raise too_many_rows(name)
    typed = {
        key: typed_column(key, cells, table.separator, lambda number: rows[number].where)
        for key, cells in carried.items()
    }
    types = {key: kind for key, (kind, _) in typed.items()}
    return Manifest(rows, types, [values for _, values in typed.values()])
