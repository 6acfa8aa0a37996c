"""What one cell says: a path, labels, or the bounds of a segment."""

import datetime
import decimal
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from .messages import list_error, quoted
from .paths import is_path

_CLOCK = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]\d(?:[.,]\d+)?)")
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,'"\s][^,]*)""")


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


def unquote(cell: str) -> str:
    """A path or label without the single quotes that some programs put around it."""
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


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
        # A list as JSON, pandas or NumPy writes it into a text file. NumPy leaves out the commas.
        if re.fullmatch(r"[\d\s.,-]*", cell[1:-1]):
            return cell[1:-1].replace(",", " ").split()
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
            'or a start and an end. For the latter, pass segments="frames" or "seconds". To leave '
            "them out, name the other columns with columns=."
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
