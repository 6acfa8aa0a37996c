"""Tables whose cells have types: sequences, JSON, data frames and Parquet files."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from ...errors import ConfigurationError, StorageError
from ..storage import BufferedFile, Storage, Unreadable
from .cells import plain
from .columns import SAMPLE_ROWS, Columns, Table, header_columns, positional_columns
from .messages import list_error, listed, printable, quoted
from .options import ReadOptions
from .paths import is_path
from .row import MAX_ROWS, too_many_rows
from .text import table_file

Placed = Iterable[tuple[str, Any]]
"""Items, each with its place for messages."""

_JSON_LINES = (".jsonl", ".ndjson")
# A list of paths may start with a bracket too: `[2020] holiday.mp4`.
_JSON_START = re.compile(r'\s*[{[][\s{[]*"')
"""No valid CSV starts so, because a cell with a quote in it starts with one."""
_NEXT_VALUE = re.compile(r"\S")
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))

_VIDEO_START = re.compile(rb"(?s)....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01")


def read_items(name: str, items: Placed, options: ReadOptions) -> Table:
    rest = iter(items)
    head = list(islice(rest, 1))
    items = chain(head, rest)
    # A named tuple's fields are its headings, so that a duration is not taken for a label.
    if head and (isinstance(head[0][1], Mapping) or hasattr(head[0][1], "_asdict")):
        return _from_dicts(name, items, options)
    if not head or options.selection is None:
        return Table(_path_first(items), Columns(0, 1, 2, 3))
    width = len(_cells(*head[0]))
    return Table(_of_width(items, width), options.selection.bind(name, (), width))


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
        item = item._asdict() if hasattr(item, "_asdict") else item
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
    columns = _choose_columns(name, headings, lambda: sample, options)
    used = {i: headings[i] if i < len(headings) else None for i in columns.used}

    def records() -> Iterator[tuple[str, Any]]:
        rows.reverse()
        while rows:  # Popping frees each row once it is read.
            where, shape, values = rows.pop()
            cells = {i: values[shape[key]] if key in shape else None for i, key in used.items()}
            yield where, cells

    return Table(records(), columns)


def is_json(name: str, text: str) -> bool:
    return name.lower().endswith((".json", *_JSON_LINES)) or _JSON_START.match(text) is not None


def json_values(name: str, text: str, make_object: Any = None) -> Iterator[tuple[str, Any]]:
    """The file's one value or, in JSON Lines, each of them; with its place for messages."""
    decoder = json.JSONDecoder(object_pairs_hook=make_object)
    line, at, end = 1, 0, 0
    while start := _NEXT_VALUE.search(text, end):
        line += text.count("\n", at, start.start())
        at = start.start()
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise list_error(
                f"{name} line {error.lineno}, column {error.colno}, is not valid JSON: "
                f"{error.msg}. JSON has no comments, single quotes or commas after a last item."
            ) from None
        except (RecursionError, ValueError) as error:
            raise list_error(f"{name} line {line} cannot be read as JSON: {error}.") from None
        yield f"{name} line {line}", value


def json_rows(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """The rows of an array, of the one array of objects in an object, or of JSON Lines."""
    if text.count(",") >= MAX_ROWS and _count_rows(text) > MAX_ROWS:
        raise too_many_rows(name)
    values = json_values(name, text)
    head = list(islice(values, 2))
    if len(head) != 1:
        return chain(head, values)
    whole = head[0][1]
    one_line = name.lower().endswith(_JSON_LINES)
    if isinstance(whole, list) and not (one_line and whole and isinstance(whole[0], str)):
        return _numbered(name, whole)
    if one_line or not isinstance(whole, dict):
        return iter(head)
    arrays = [key for key, value in whole.items() if _holds_objects(value)]
    if len(arrays) == 1:
        return _numbered(f'{name}["{arrays[0]}"]', whole[arrays[0]])
    raise list_error(
        f"{name} is an object with the keys {listed(whole, 5)}, and not an array of rows. Load it, "
        'and pass its rows as a list of dicts. From pandas, save with orient="records".'
    )


def _count_rows(text: str) -> int:
    """Of the first value, from its commas and brackets alone. Parsing would take gigabytes."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings are left empty, and go far quicker than the pattern would remove them.
    marks = unescaped.translate(_ONE_BRACKET, _NOT_MARKS).replace(b'""', b"")
    codes = np.frombuffer(re.sub(b'"[^"]*"', b"", marks), np.uint8)
    depths = np.cumsum((codes == ord("[")).view(np.int8) - (codes == ord("]")), dtype=np.int8)
    in_first_value = np.logical_and.accumulate(depths > 0)
    of_rows = depths == (2 if re.match(r"\s*\{", text) else 1)
    return 1 + int(np.count_nonzero(in_first_value & of_rows & (codes == ord(","))))


def _numbered(name: str, rows: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}[{number}]", row) for number, row in enumerate(rows))


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def is_dataframe(videos: Any) -> bool:
    """Whether it has columns. A series or an array of paths has none, and is read as a sequence."""
    kind = type(videos)
    if hasattr(kind, "__arrow_c_stream__") and not isinstance(videos, Iterable):
        return True
    return any(hasattr(kind, name) for name in ("columns", "schema", "__dataframe__"))


def read_dataframe(frame: Any, options: ReadOptions) -> Table:
    """pandas and Polars are read without pyarrow."""

    def column(index: int, rows: int) -> Any:
        if hasattr(frame, "iloc"):
            return frame.iloc[:rows, index].to_numpy(object).tolist()
        if hasattr(frame, "to_series"):
            return frame.to_series(index).head(rows).to_list()
        return frame.column(index).slice(0, rows).to_pylist()

    if hasattr(frame, "iloc") or hasattr(frame, "to_series"):
        return _from_columns("videos", list(frame.columns), len(frame), column, options)
    arrow = _pyarrow("This kind of table")
    try:
        if hasattr(frame, "__dataframe__") and not hasattr(frame, "__arrow_c_stream__"):
            frame = arrow.interchange.from_dataframe(frame)
        frame = arrow.table(frame)
    except (arrow.ArrowException, TypeError, ValueError) as error:
        raise ConfigurationError(
            f"videos is a {type(frame).__name__}, which Arrow cannot take as a table: "
            f"{printable(error)}. Pass a data frame, an Arrow table or a sequence of dicts."
        ) from None
    return _from_columns("videos", frame.column_names, len(frame), column, options)


def is_parquet(path: str, storage: Storage) -> bool:
    try:
        head = table_file(path, storage).read(0, 5)[0]
    except Unreadable:
        return False  # Reading it as text will report why.
    # The byte after the magic word tells it from a text that starts with PAR1.
    return head in (b"PAR1\x15", b"PAR1\x19") or path.lower().endswith(".parquet")


def read_parquet(path: str, options: ReadOptions) -> Table:
    """Only the columns that are used are read, and only a part of each is in memory at a time."""
    name = os.path.basename(path)
    arrow = _pyarrow(name)

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Unreadable as error:
            raise list_error(f'"{path}" {error}. Try again.') from None
        except (arrow.ArrowException, OSError) as error:
            raise list_error(f"{name} cannot be read as Parquet: {error} Save it again.") from None

    def parts(heading: str, rows: int) -> Iterator[list[Any]]:
        with explained():
            for batch in file.iter_batches(min(rows, 8192), columns=[heading], use_threads=False):
                yield batch.column(heading).to_pylist()
                arrow.default_memory_pool().release_unused()

    def column(index: int, rows: int) -> Iterable[Any]:
        return islice(chain.from_iterable(parts(headings[index], rows)), rows)

    with explained():
        stream = BufferedFile(table_file(path, options.storage), 2**20).open()
        file = arrow.parquet.ParquetFile(stream, pre_buffer=False)
        headings = file.schema_arrow.names
    return _from_columns(name, headings, file.metadata.num_rows, column, options)


def _pyarrow(what: str) -> Any:
    try:
        import pyarrow.interchange
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigurationError(
            f"{printable(what)} is read with pyarrow, which cannot be imported ({error}). Run "
            "pip install pyarrow."
        ) from None
    return pyarrow


def _from_columns(
    name: str,
    headings: Sequence[Any],
    count: int,
    column: Callable[[int, int], Iterable[Any]],
    options: ReadOptions,
) -> Table:
    """`column(index, rows)` gives the first `rows` cells of a column."""
    if count > MAX_ROWS:
        raise too_many_rows(name)
    if not count:
        return Table([], Columns(0))

    def refuse_videos_in(indexes: Iterable[int]) -> None:
        for index in indexes:
            _refuse_a_video(name, headings[index], next(iter(column(index, 1))))

    def sample() -> Iterable[Sequence[Any]]:
        refuse_videos_in(range(len(headings)))
        return zip(*(column(index, SAMPLE_ROWS) for index in range(len(headings))), strict=True)

    columns = _choose_columns(name, headings, sample, options)
    refuse_videos_in(index for index in columns.of_path if index < len(headings))
    used = {index: column(index, count) for index in columns.used if index < len(headings)}
    cells = [used.get(index, repeat(None, count)) for index in range(max(columns.used) + 1)]
    places = (f"{name} row {number}" for number in range(count))
    return Table(zip(places, zip(*cells, strict=True), strict=True), columns)


def _refuse_a_video(name: str, heading: Any, cell: Any) -> None:
    """Hugging Face's datasets keep one as a dict with the keys "bytes" and "path"."""
    data = cell.get("bytes") if isinstance(cell, Mapping) else cell
    if isinstance(data, bytes) and _VIDEO_START.match(data):
        value = f"row[{heading!r}]" + "['bytes']" * isinstance(cell, Mapping)
        raise list_error(
            f"{name}: the column {heading!r} holds videos themselves, and a list can only name "
            f"them. Call open_video({value}) in a Dataset, and give that to a DatasetSource. Or "
            "unpack them once, to files or into tar shards, which is quicker to read."
        )


def _choose_columns(
    name: str,
    headings: Sequence[Any],
    sample: Callable[[], Iterable[Sequence[Any]]],
    options: ReadOptions,
) -> Columns:
    """Those that the user asked for, or else those that the headings and first rows suggest."""
    if not headings:
        raise list_error(f"{name} has no columns. Give each row a path.")
    names = [str(heading) for heading in headings]
    if options.selection is not None:
        return options.selection.bind(name, names, len(names))
    rows = [["" if plain(cell) is None else str(plain(cell)) for cell in row] for row in sample()]
    if names == [str(number) for number in range(len(names))]:  # A frame without a header.
        return positional_columns(name, rows, options.root)
    return header_columns(name, names, rows, options.root)
