"""Tables that come row by row: sequences of paths, of tuples or of dicts, and so JSON too."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from .dataframes import choose_columns
from .headings import overrules_position
from .messages import list_error, quoted
from .options import ReadOptions
from .paths import is_path
from .roles import SAMPLE_ROWS
from .row import MAX_ROWS, too_many_rows
from .table import Columns, Table

Placed = Iterable[tuple[str, Any]]
"""Items, each with its place for messages."""


def read_items(name: str, items: Placed, options: ReadOptions) -> Table:
    rest = iter(items)
    head = list(islice(rest, 1))
    items = chain(head, rest)
    if head and isinstance(head[0][1], Mapping):
        return _from_dicts(name, items, options)
    fields: Sequence[str] = getattr(head[0][1], "_fields", ()) if head else ()
    if options.selection is None and len(fields) > 1 and overrules_position(fields[1]):
        named = (
            (where, dict(zip(fields, cells, strict=True)))
            for where, cells in _of_width(items, len(fields))
        )
        return _from_dicts(name, named, options)
    if not head or options.selection is None:
        return Table(_path_first(items), Columns(0, 1, 2, 3))
    where, first = head[0]
    width = len(_cells(where, first))
    columns = options.selection.bind(name, fields or None, width)
    return Table(_of_width(items, width), columns)


def _cells(where: str, item: Any) -> list[Any]:
    if is_path(item):
        return [item]
    if isinstance(item, Mapping):
        raise list_error(f"{where} is a dict, and the first row is not. Give rows of one kind.")
    return list(item) if isinstance(item, Iterable) else [item]


def _path_first(items: Placed) -> Iterator[tuple[str, list[Any]]]:
    for where, item in items:
        cells = _cells(where, item)
        if len(cells) not in (1, 2, 4) or not is_path(cells[0]):
            raise list_error(
                f"{where} is {repr(item)[:200]}. Give path, (path, label) or "
                "(path, label, start, end), or say with columns= what is where."
            )
        yield where, [*cells, None, None, None]


def _of_width(items: Placed, width: int) -> Iterator[tuple[str, list[Any]]]:
    for where, item in items:
        cells = _cells(where, item)
        if len(cells) != width:
            raise list_error(
                f"{where} has {len(cells)} cells where the first row has {width}. Give None for "
                "an empty one."
            )
        yield where, cells


def _from_dicts(name: str, items: Placed, options: ReadOptions) -> Table:
    """A key is a column if any row has it. The other rows' cells in it are empty."""
    # To save memory, rows with the same keys share one map from key to position.
    shapes: dict[tuple[Any, ...], dict[Any, int]] = {}
    rows = []
    for where, item in items:
        if not isinstance(item, Mapping):
            raise list_error(
                f"{where} is {quoted(item)}, and the first row is a dict. Give rows of one kind."
            )
        keys = tuple(item)
        if keys not in shapes:
            shapes[keys] = {key: position for position, key in enumerate(keys)}
        rows.append((where, shapes[keys], tuple(item.values())))
        if len(rows) > MAX_ROWS:
            raise too_many_rows(name)
    headings = list(dict.fromkeys(chain.from_iterable(shapes)))
    sample = [
        [values[shape[key]] if key in shape else None for key in headings]
        for _, shape, values in rows[:SAMPLE_ROWS]
    ]
    columns = choose_columns(name, headings, lambda: sample, options)
    used = {i: headings[i] if i < len(headings) else None for i in columns.used}

    def records() -> Iterator[tuple[str, Any]]:
        rows.reverse()
        while rows:  # Popping frees each row once it is read.
            where, shape, values = rows.pop()
            yield (
                where,
                {i: values[shape[key]] if key in shape else None for i, key in used.items()},
            )

    return Table(records(), columns)
