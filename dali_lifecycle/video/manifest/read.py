"""The `videos` argument, in any of its forms, as rows."""

import os
from collections.abc import Iterable, Iterator, Sized
from itertools import groupby
from typing import Any, NamedTuple

from ...errors import ConfigurationError, VideoError
from ..storage import Unreadable, is_url
from ..storage.urls import is_local
from .cells import labels_of, segment_of, typed_column
from .columns import Table
from .folders import (
    MOST_LEVELS,
    expand,
    metadata_file,
    parts_of,
    read_folder,
    read_names,
    unwrapped,
)
from .lists import read_list
from .messages import printable
from .options import ReadOptions
from .paths import (
    looks_like_archive,
    looks_like_image,
    looks_like_table,
    looks_like_video,
    refuse_if_local,
    resolve,
)
from .row import MAX_ROWS, Row, Rows, too_many_rows
from .shards import has_samples, list_archives, read_shards
from .tables import (
    is_dataframe,
    is_json,
    is_parquet,
    json_rows,
    read_dataframe,
    read_items,
    read_parquet,
)
from .text import read_text


class NoVideosError(VideoError):
    """A collection has no rows, or only those that `skip_bad` leaves out."""

    skipped: tuple[Any, ...] = ()


class Manifest(NamedTuple):
    """A collection as it is written down. No video has been opened."""

    rows: Rows
    """With absolute paths."""
    column_types: dict[str, type]
    carried: list[list[Any]]
    """For each key of `column_types`, a value for each row."""


class _Located(NamedTuple):
    """A table, and the folder at which its relative paths start."""

    table: Table
    root: str
    is_remote: bool = False
    """Whether the table itself came from a server."""


_Part = _Located | list[Row]


def read_manifest(videos: Any, options: ReadOptions) -> Manifest:
    if (paths := parts_of(videos)) is None:
        options = options._replace(root=options.root or os.getcwd())
        manifest = _joined([_Located(_table_in_memory(videos, options), options.root)], options)
    else:
        names = [name for path in paths for name in expand(path, options)]
        manifest = _joined(_parts(names, options), options)
    if not manifest.rows:
        where = f'"{printable(paths[0])}"' if paths else "the sequence"
        raise NoVideosError(f"There are no videos in {where}. It has no rows.")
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


def _parts(names: list[str], options: ReadOptions) -> Iterator[_Part]:
    for are_archives, group in groupby(names, _is_archive):
        if are_archives:
            yield from _in_archives(list(group), options)
        else:
            yield from (_at(name, options) for name in group)


def _is_archive(name: str) -> bool:
    return looks_like_archive(name) and not os.path.isdir(name)


def _at(name: str, options: ReadOptions) -> _Part:
    """A folder, a video or a table."""
    archive, member = options.storage.split(name)
    if os.path.isdir(name):
        if options.selection is not None:
            return _table_at(metadata_file(name), options)
        return read_folder(name) or _refuse_empty(name, os.listdir(name))
    if not (member or is_url(name) or os.path.isfile(name)):
        raise VideoError(
            f'"{printable(name)}" does not exist. Pass a folder of videos or a list file.'
        )
    if looks_like_video(name) or looks_like_image(name):
        if options.selection is not None:
            raise ConfigurationError(
                f'columns= needs a table, and "{printable(name)}" is a video. Pass a table, or '
                "leave columns= out."
            )
        return [Row(name)]
    if member and not looks_like_table(name):
        (listing,) = list_archives([archive], options.storage)
        inside = [f"{archive}/{each}" for each in listing.members if each.startswith(f"{member}/")]
        return _in_folder(name, inside, options) if inside else _table_at(name, options)
    if is_url(name) and not looks_like_table(name):
        try:
            inside = options.storage.walk(name, 1 if options.selection else MOST_LEVELS)
        except Unreadable:
            inside = []
        if inside:
            return _in_folder(name, inside, options)
    return _table_at(name, options)


def _in_archives(archives: list[str], options: ReadOptions) -> Iterator[_Part]:
    listings = list_archives(archives, options.storage)
    if any(map(has_samples, listings)):
        is_remote = not any(map(is_local, archives))
        yield _Located(read_shards(archives, listings, options), "", is_remote)
        return
    top = unwrapped([name for listing in listings for name in listing.members])
    for archive, listing in zip(archives, listings, strict=True):
        inside = [f"{archive}/{name}" for name in listing.members if name.startswith(top)]
        yield _in_folder(f"{archive}/{top}".rstrip("/"), inside, options)


def _in_folder(folder: str, names: list[str], options: ReadOptions) -> _Part:
    if options.selection is not None:
        return _table_at(metadata_file(folder, set(names).__contains__), options)
    return read_names(folder, names) or _refuse_empty(folder, names)


def _refuse_empty(folder: str, names: list[str]) -> list[Row]:
    fix = (
        "Check the path and the extensions. Images, and folders of frames, are read where a list "
        "or a sequence names them."
    )
    if archive := next(filter(looks_like_archive, names), None):
        pattern = f"{folder}/*{os.path.splitext(archive)[1]}"
        fix = f'To read the archives in it, pass a pattern such as "{printable(pattern)}".'
    raise VideoError(f'There are no videos in "{printable(folder)}". {fix}')


def _table_at(path: str, options: ReadOptions) -> _Located:
    options = options._replace(root=options.root or os.path.dirname(path))
    if is_parquet(path, options.storage):
        table = read_parquet(path, options)
    else:
        name, text = os.path.basename(path), read_text(path, options.encoding, options.storage)
        if is_json(name, text):
            table = read_items(name, json_rows(name, text), options)
        else:
            table = read_list(name, text, options)
    return _Located(table, options.root, not is_local(path))


def _joined(parts: Iterable[_Part], options: ReadOptions) -> Manifest:
    rows, carried, separators = Rows(), dict[str, list[Any]](), set()
    own_rows: list[range] = []
    for part in parts:
        if isinstance(part, _Located):
            before = len(rows)
            _add_table(part, options, rows, carried)
            if not part.is_remote and is_local(part.root):
                own_rows.append(range(before, len(rows)))
            separators |= {part.table.separator} if len(rows) > before else set()
        else:
            for row in part:
                rows.add(*row)
    options.storage.allow_rows(rows.paths[number] for each in own_rows for number in each)
    if None in separators and len(separators) > 1 and carried:
        raise ConfigurationError(
            "Some of the tables are text and others have typed cells, so a carried column could "
            "mean two things. Save them all in one format."
        )
    separator = min(separators, key=str, default=None)
    typed = {
        key: typed_column(key, cells, separator, lambda number: rows[number].where)
        for key, cells in carried.items()
    }
    types = {key: kind for key, (kind, _) in typed.items()}
    return Manifest(rows, types, [values for _, values in typed.values()])


def _add_table(
    part: _Located, options: ReadOptions, rows: Rows, carried: dict[str, list[Any]]
) -> None:
    columns, root = part.table.columns, part.root
    kept = [(carried.setdefault(key, []), index) for key, index in columns.carried.items()]
    has_segments = columns.start is not None or columns.end is not None
    by_cell: dict[Any, tuple[str, ...]] = {}
    labels: tuple[str, ...] = ()
    segment = None
    for where, cells in part.table.records:
        path = columns.path_in(where, cells)
        if root:  # The members of shards have their names already.
            path = resolve(root, path, options.storage)
        if part.is_remote:
            refuse_if_local(where, path, root)
        if columns.label is not None:
            cell = cells[columns.label]
            # Most cells have been seen before, and equal labels share their memory.
            if type(cell) not in (str, int):
                labels = labels_of(where, cell, options.multi_label)
                labels = by_cell.setdefault(labels, labels)
            elif not (labels := by_cell.get(cell, ())):
                labels = by_cell[cell] = labels_of(where, cell, options.multi_label)
        if has_segments:
            # Without one of the two columns, a segment reaches that end of its video.
            start, end = (0 if i is None else cells[i] for i in (columns.start, columns.end))
            segment = segment_of(where, start, end, options.segments)
        rows.add(path, labels, segment, where)
        for column, index in kept:
            column.append(cells[index])
