"""What cells say: a path, labels, the bounds of a segment, or values that are carried."""

import datetime
import decimal
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..._core.warn import log
from .messages import list_error, printable, quoted
from .paths import is_path

_CLOCK = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]\d(?:[.,]\d+)?)")
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,'"\s][^,]*)""")

Column = tuple[type, list[Any]]

# With a leading zero, digits are an id and not a number.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,18})")
_FRACTION = re.compile(
    r"[+-]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*(?:e[+-]?[0-9]+)?|e[+-]?[0-9]+)"
    r"|\.[0-9]+(?:e[+-]?[0-9]+)?|inf|infinity)",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_TRUTH = {"true": True, "false": False}
_PROSE = re.compile(r"(caption|text|prompt|description|title|sentence|narration)s?$", re.IGNORECASE)


def plain(cell: Any) -> Any:
    """A cell of NumPy, torch, pandas or Arrow as a built-in value. A missing one is None."""
    if cell is None or type(cell) in (str, int, bool):
        return cell
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, float | decimal.Decimal):
        return float(cell) if cell == cell else None
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(cell, list | tuple):
        return [plain(item) for item in cell]
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return str(cell) if isinstance(cell, os.PathLike | datetime.date | datetime.time) else cell


def plain_name(name: str) -> str:
    """One spelling for names that look the same, so that they are one class."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def as_number(value: Any) -> float | None:
    if isinstance(value, str) and "," in value:
        # A decimal comma. With three digits after it, it could as well mark thousands.
        value = re.sub(r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2", value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and "_" not in str(value) else None


def path_of(where: str, cell: Any) -> str:
    if type(cell) is str and cell:
        return cell
    if isinstance(cell, Mapping) and cell.get("path") and not cell.get("bytes"):
        cell = cell["path"]  # How Hugging Face's datasets store a video that stays on disk.
    if not is_path(cell):
        cell = plain(cell)
    if cell is None or cell == "":
        raise list_error(f"{where}: the path is empty. Fill it in, or remove the row.")
    if type(cell) is int:
        return str(cell)
    if not is_path(cell) or (isinstance(cell, bytes) and b"\0" in cell):
        raise list_error(
            f"{where}: {quoted(cell)} is not a path. Videos are read from files, so save each "
            "one, and give its path."
        )
    return os.fsdecode(cell)


def labels_of(where: str, cell: Any, multi_label: str | bool) -> tuple[str, ...]:
    """The cell's labels as text, whether they are names or numbers."""
    if cell is None:
        return ()
    cell = plain(list(cell) if isinstance(cell, set | frozenset) else cell)
    items = [cell]
    if multi_label and isinstance(cell, list):
        items = cell
    elif multi_label and isinstance(cell, str):
        items = _split_labels(where, cell.strip(), multi_label)
    labels = []
    for item in items:
        if not isinstance(item, str | int | float | None):
            raise list_error(
                f"{where} has the label {quoted(item)}. Give one number or one name, or pass "
                "multi_label=True for a list of them."
            )
        text = "" if item is None else str(int(item) if isinstance(item, bool) else item)
        if name := plain_name(text):
            labels.append(name)
    return tuple(labels)


def _split_labels(where: str, cell: str, multi_label: str | bool) -> list[str]:
    if cell[:1] + cell[-1:] == "[]" and "]" not in cell[:-1]:
        # A list as JSON or pandas writes it into a text file.
        return ["".join(groups) for groups in _LIST_ITEM.findall(cell[1:-1])]
    if isinstance(multi_label, str):
        return cell.split(multi_label.strip() or None)
    if separator := re.search(r"[,;|]", cell):
        raise list_error(
            f"{where}: {quoted(cell)} is text, and multi_label=True asks for a list. To split it, "
            f'pass multi_label="{separator[0]}".'
        )
    return [cell]


def segment_of(where: str, first: Any, last: Any, unit: str | None) -> tuple[float, float] | None:
    """The start and the end, or None if both cells are empty. `unit` is the `segments` argument."""
    first, last = plain(first), plain(last)
    if first in ("", None) and last in ("", None):
        return None
    if unit is None:
        raise list_error(
            f"{where}: the row has {quoted(first)} and {quoted(last)}, which could be more labels "
            'or a start and an end. For the latter, pass segments="frames" or "seconds". Put '
            "several labels in one cell, or leave cells out with columns=."
        )
    start, end = (
        _seconds(cell) if unit == "seconds" else as_number(cell) for cell in (first, last)
    )
    if start is None or end is None or (unit == "frames" and (start % 1 or end % 1)):
        raise list_error(
            f"{where}: {quoted(first)} and {quoted(last)} are not a start and an end in {unit}."
        )
    if 0 < end <= start:
        raise list_error(f"{where}: the end, {end:g}, must come after the start, {start:g}.")
    return start, end


def _seconds(cell: Any) -> float | None:
    """A number, or a time such as 01:02:03.5."""
    if isinstance(cell, str) and (clock := _CLOCK.fullmatch(cell)):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return as_number(cell)


def typed_column(
    key: str, cells: list[Any], separator: str | None, where: Callable[[int], str]
) -> Column:
    """The column's type, and its cells as values of that type.

    Args:
        separator: That of the text file which the cells come from. None where they have types.
        where: The place of a row, for messages.
    """
    if separator is None:
        kind, cells = _of_one_type([plain(cell) for cell in cells])
        if kind is not str:
            return kind, cells
    if _PROSE.search(key):
        return str, [unicodedata.normalize("NFC", cell) for cell in cells]
    if separator is None:
        return str, cells

    def point_out(row: int, remark: str) -> None:
        log.warning("%s", printable(f"{where(row)}: {quoted(cells[row])} {remark}."))

    # A spreadsheet separates by semicolons where its numbers have a decimal comma.
    parsed = [_parse(cell.strip(), separator == ";") for cell in cells]
    if words := [row for row, value in enumerate(parsed) if isinstance(value, str)]:
        odd = next((row for row in words if not cells[row].strip().isdecimal()), None)
        if odd is not None and 2 * len(words) <= len(parsed) - parsed.count(None):
            point_out(odd, f'is not a plain number, so all of "{key}" is carried as text')
        return str, cells
    kind, values = _of_one_type(parsed)
    if kind is float and separator == ";":
        marked = [row for row, cell in enumerate(cells) if "." in cell or "," in cell]
        if marked and all(_THOUSANDS.fullmatch(cells[row].strip()) for row in marked):
            point_out(marked[0], f"was read as {values[marked[0]]}. Remove any thousands marks")
    return kind, cells if kind is str else values


def _parse(cell: str, decimal_comma: bool) -> int | float | str | None:
    if _WHOLE.fullmatch(cell):
        return int(cell)
    if _FRACTION.fullmatch(cell):
        return float(cell)
    if decimal_comma and _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    return None if cell.lower() in _MISSING else _TRUTH.get(cell.lower(), cell)


def _of_one_type(values: list[Any]) -> Column:
    kinds = set(map(type, values))
    present = kinds - {type(None)}
    if present == {list}:
        values = [value or [] for value in values]
        kind = _number_type(list(_leaves(values)))
        if kind is None:
            return object, values
        return list if _is_rectangular(values) else object, _cast(kind, values)
    if present and (kind := _number_type(values)):
        return kind, values if kinds == {kind} else _cast(kind, values)
    if all(issubclass(kind, str | int | float) for kind in present):
        return str, ["" if value is None else str(value) for value in values]
    return object, values


def _number_type(values: list[Any]) -> type | None:
    """The type of a tensor that holds all the values exactly, with NaN for the missing ones."""
    kinds = set(map(type, values))
    if not kinds <= {bool, int, float, type(None)}:
        return None
    kind = bool if kinds == {bool} else int if kinds <= {bool, int} else float
    limit = 2**63 - 1 if kind is int else 2**53
    return kind if all(abs(value) <= limit for value in values if type(value) is int) else None


def _is_rectangular(values: list[Any]) -> bool:
    """Whether the lists have one shape, so that any batch of them makes a tensor."""
    while (lengths := {len(v) if isinstance(v, list) else None for v in values}) - {None}:
        if len(lengths) > 1:
            return False
        values = [item for value in values for item in value]
    return True


def _leaves(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list):
            yield from _leaves(value)
        else:
            yield value


def _cast(kind: type, value: Any) -> Any:
    if isinstance(value, list):
        return [_cast(kind, item) for item in value]
    return math.nan if value is None else kind(value)
