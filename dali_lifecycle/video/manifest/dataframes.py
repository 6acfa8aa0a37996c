"""Tables that come column by column: data frames, Arrow tables and Parquet files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any

from ...errors import ConfigurationError, StorageError
from ..storage import Storage, Unreadable
from .cells import plain
from .messages import list_error, printable
from .options import ReadOptions
from .roles import SAMPLE_ROWS, header_columns, positional_columns, warn_of_rival_label
from .row import MAX_ROWS, too_many_rows
from .table import Columns, Table
from .text import table_file

_VIDEO_START = re.compile(rb"(?s)....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01")


def is_dataframe(videos: Any) -> bool:
    """Whether it has columns. A series or an array of paths has none, and is read as a sequence."""
    kind = type(videos)
    if hasattr(kind, "__arrow_c_stream__") and not isinstance(videos, Iterable):
        return True
    return any(hasattr(kind, name) for name in ("columns", "schema", "__dataframe__"))


def read_dataframe(frame: Any, options: ReadOptions) -> Table:
    if hasattr(frame, "iloc"):  # pandas and its like are read without pyarrow.
        return _from_columns(
            "videos", list(frame.columns), len(frame),
            lambda index, rows: frame.iloc[:rows, index].to_numpy(object).tolist(), options,
        )  # fmt: skip
    if hasattr(frame, "to_series"):  # So is Polars.
        return _from_columns(
            "videos", frame.columns, len(frame),
            lambda index, rows: frame.to_series(index).head(rows).to_list(), options,
        )  # fmt: skip
    arrow = _pyarrow("This kind of table")
    try:
        if hasattr(frame, "__dataframe__") and not hasattr(frame, "__arrow_c_stream__"):
            frame = arrow.interchange.from_dataframe(frame)
        table = arrow.table(frame)
    except (arrow.ArrowException, TypeError, ValueError) as error:
        raise ConfigurationError(
            f"videos is a {type(frame).__name__}, which Arrow cannot take as a table: "
            f"{printable(error)}. Pass a data frame, an Arrow table or a sequence of dicts."
        ) from None
    return _from_columns(
        "videos", table.column_names, table.num_rows,
        lambda index, rows: table.column(index).slice(0, rows).to_pylist(), options,
    )  # fmt: skip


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
        file = arrow.parquet.ParquetFile(table_file(path, options.storage).open(), pre_buffer=False)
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

    columns = choose_columns(name, headings, sample, options)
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
            f"{name}: the column {heading!r} holds videos themselves, and a clip cannot be read "
            f"from a cell. Unpack them once: write each {value} to a file or into a tar shard, and "
            "pass those files."
        )


def choose_columns(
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
        columns = positional_columns(name, rows, options.root)[0]
        warn_of_rival_label(name, rows, columns)
        return columns
    return header_columns(name, names, rows, options.root)
