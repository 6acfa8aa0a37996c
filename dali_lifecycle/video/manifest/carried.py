"""One type for each carried column, so that a key has the same type in every batch."""

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from .cells import plain
from .messages import printable, quoted

log = logging.getLogger("dali_lifecycle")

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

    def point_out(row: int, remark: str) -> None:
        log.warning("%s", printable(f"{where(row)}: {quoted(cells[row])} {remark}."))

    # A spreadsheet separates by semicolons where its numbers have a decimal comma.
    values = [_parse(cell.strip(), separator == ";") for cell in cells]
    words = [row for row, value in enumerate(values) if isinstance(value, str)]
    if words:
        odd = next((row for row in words if not cells[row].strip().isdecimal()), None)
        if odd is not None and 2 * len(words) <= len(values) - values.count(None):
            point_out(odd, f'is not a plain number, so all of "{key}" is carried as text')
        return str, cells
    kind, values = _of_one_type(values)
    if kind is str or separator is None:
        if kind is not str and not re.search(r"(id|name)s?$", key, re.IGNORECASE):
            point_out(0, f'and the rest of "{key}" are carried as text, since the table has text')
        return str, cells
    if kind is float and separator == ";":
        marked = [row for row, cell in enumerate(cells) if "." in cell or "," in cell]
        if marked and all(_THOUSANDS.fullmatch(cells[row].strip()) for row in marked):
            point_out(marked[0], f"was read as {values[marked[0]]}. Remove any thousands marks")
    return kind, values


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
