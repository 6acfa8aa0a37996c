"""The `classes` argument: a sequence of names, or a file of them."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from ..storage import Storage, is_url
from .cells import plain_name
from .columns import LABEL, normal, words
from .messages import list_error, listed, quoted
from .paths import is_path
from .tables import is_json, json_values
from .text import Cells, find_layout, is_comment, read_text, split_rows

_NAME_HEADINGS = ["name", "displayname", "key", *LABEL]
_NUMBER_HEADINGS = {"id", "index", "idx", "no", "nr", "number", *LABEL}
_ONLY_A_HEADING = re.compile(r"(id|index|label|class|name)+")
_GAP = r"(?: ?[:=] *|\s+(?:[-:=]\s+)?)"
_NUMBERED = re.compile(rf"(\d+){_GAP}(.+)|(.*?\S){_GAP}(\d+)")

_Placed = list[tuple[str, Cells]]
"""Rows, each with its place for messages."""


class _Class(NamedTuple):
    where: str
    number: int
    name: str


class Classes(NamedTuple):
    names: dict[int, str]
    """In label order, by the numbers that a list would use for them."""
    first_line: str = ""
    """The place of a file's first name, if nothing shows that it is a class and not a heading."""


def read_classes(classes: Any, encoding: str | None, storage: Storage) -> Classes:
    if not is_path(classes):
        if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset | Mapping):
            raise ConfigurationError(
                f"classes must be a file or a sequence of names in label order, not {classes!r}."
            )
        entries = [_Class(f"classes[{n}]", n, str(name)) for n, name in enumerate(classes)]
        return Classes(_checked("classes", entries))
    path = os.path.expanduser(os.fsdecode(classes))
    path = storage.allow_file(path) if is_url(path) else path
    file, text = os.path.basename(path), read_text(path, encoding, storage)
    if is_json(file, text):
        return Classes(_checked(file, _from_json(file, text)))
    entries, first_line = _from_text(file, text)
    return Classes(_checked(file, entries), first_line)


def _checked(source: str, entries: list[_Class]) -> dict[int, str]:
    if not entries:
        raise list_error(f"{source} must name at least one class.")
    by_name: dict[str, _Class] = {}
    by_number: dict[int, _Class] = {}
    for entry in entries:
        if (earlier := by_name.setdefault(plain_name(entry.name), entry)) is not entry:
            raise list_error(
                f"{entry.where}: the class {quoted(entry.name)} is named twice, first at "
                f"{earlier.where}. classes must name each only once."
            )
        if by_number.setdefault(entry.number, entry) is not entry:
            raise list_error(f"{entry.where}: the number {entry.number} is used twice.")
    return {number: by_number[number].name for number in sorted(by_number)}


def _from_json(file: str, text: str) -> list[_Class]:
    # An object is read as a tuple of pairs, since a dict would hide a name that comes twice.
    values = [value for _, value in json_values(file, text, tuple)]
    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, tuple):
        if all(_is_number(number) for _, number in whole):
            return [_Class(f'{file}["{name}"]', int(number), name) for name, number in whole]
        if all(_is_number(number) and isinstance(name, str) for number, name in whole):
            return [_Class(f'{file}["{number}"]', int(number), name) for number, name in whole]
    elif isinstance(whole, list) and all(isinstance(item, str | int) for item in whole):
        return [_Class(f"{file}[{n}]", n, str(name)) for n, name in enumerate(whole)]
    raise list_error(
        f"{file} does not hold classes. Give an array of names, or an object from each name to "
        "its number, or from each number to its name."
    )


def _from_text(file: str, text: str) -> tuple[list[_Class], str]:
    """The classes, and the place of the first one if that could as well be a heading."""

    def placed(lines: Iterable[tuple[int, Cells]]) -> _Placed:
        shown = (line for line in lines if not is_comment(line[1]))
        return [(f"{file} line {n}", [cell.strip() for cell in cells]) for n, cells in shown]

    layout = find_layout(text, [_split_at_number], _has_number, _is_header)
    rows, spaced = placed(layout.rows(file)), callable(layout.separator)
    # Among bare names, `action, cut` is no header, and `no hand` above `1 finger` is no title.
    is_table = 2 * sum(len(cells) > 1 for _, cells in rows) >= len(rows)
    if layout.header and is_table and not spaced:
        number, header = layout.header
        return _from_table(f"{file} line {number}", header, rows), ""
    if not is_table or len(layout.titles) >= len(rows) or (spaced and not layout.header):
        rows = placed(split_rows(file, layout.text, layout.separator))
    if entries := _from_pairs(rows, spaced):
        return entries, ""
    names = placed(split_rows(file, layout.text, _whole_line))
    headed = bool(names and _ONLY_A_HEADING.fullmatch(normal(names[0][1][0])))
    entries = [_Class(where, n, name) for n, (where, (name,)) in enumerate(names[headed:])]
    return entries, "" if headed or not entries else entries[0].where


def _whole_line(line: str) -> Cells:
    """Without the empty cells and the quotes that a spreadsheet puts around a name."""
    name = line.strip(",; \t")
    return [name[1:-1].replace('""', '"') if name[:1] == name[-1:] == '"' else name]


def _split_at_number(line: str) -> Cells:
    match = _NUMBERED.fullmatch(_whole_line(line)[0])
    return [cell.strip('"') for cell in match.groups() if cell] if match else [line]


def _has_number(cells: Cells) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return len(filled) > 1 and not is_comment(cells) and any(map(_is_number, filled))


def _is_header(cells: Cells, spaced: bool) -> bool:
    if is_comment(cells) and cells[0] != "#":
        return False
    if spaced:
        found = words(" ".join(cells))
        return len(found) > 1 and not {"id", "index", "idx", *_NAME_HEADINGS}.isdisjoint(found)
    headings = [normal(cell) for cell in cells if cell.strip()]
    return len(headings) > 1 and not set(_NAME_HEADINGS).isdisjoint(headings)


def _from_pairs(rows: _Placed, spaced: bool) -> list[_Class]:
    """Lines such as `1 run` or `run,1`. Nothing if the numbers, if any, are part of the names."""
    filled = [(where, list(filter(None, cells))) for where, cells in rows]
    for at in (0, 1):
        entries = [
            _Class(where, int(cells[at]), cells[1 - at])
            for where, cells in filled
            if len(cells) == 2 and _is_number(cells[at])
        ]
        # In `level 1` and `level 2`, the numbers are part of the names.
        is_numbering = len({entry.name for entry in entries}) == len(entries) > int(spaced)
        is_numbering = is_numbering and _are_consecutive([entry.number for entry in entries])
        if len(entries) == len(rows) and (is_numbering or at == 0):
            return entries
        if len(rows) > len(entries) > len(rows) / 2 and (not spaced or (is_numbering and rows[3:])):
            numbered = {entry.where for entry in entries}
            where, cells = next(row for row in filled if row[0] not in numbered)
            raise list_error(
                f"{where}: {listed(cells)} has no number and name, as most lines do. Give it both, "
                "or start it with # if it is no class."
            )
    if not spaced and rows and all(_has_number(cells) for _, cells in rows):
        raise list_error(
            f"{rows[0][0]}: it is not clear which of {listed(filled[0][1])} are the class's number "
            'and name. Add a header that calls them "id" and "name".'
        )
    return []


def _from_table(where: str, header: Cells, rows: _Placed) -> list[_Class]:
    if not rows:
        return []
    rows = [(place, cells + [""] * (len(header) - len(cells))) for place, cells in rows]
    columns = [[cells[index] for _, cells in rows] for index in range(len(header))]
    numbers = [[int(cell) for cell in column if _is_number(cell)] for column in columns]
    numeric = [i for i, found in enumerate(numbers) if 2 * len(found) > len(rows)]
    texts = [i for i, column in enumerate(columns) if i not in numeric and any(column)]
    named = [i for name in _NAME_HEADINGS for i in texts if normal(header[i]) == name]
    # A column of counts is not the classes' numbers.
    ids = [i for i in numeric if _NUMBER_HEADINGS & set(words(header[i])[-1:])]
    ids = ids or [i for i in numeric if _are_consecutive(numbers[i])]
    if not named and (len(texts) != 1 or (numeric and not ids)):
        raise list_error(
            f"{where}: it is not clear which of {listed(header)} hold each class's number and "
            'name. Head them "id" and "name".'
        )
    name, entries = (named or texts)[0], list[_Class]()
    for place, cells in rows:
        if not cells[name] or (ids and not _is_number(cells[ids[0]])) or any(cells[len(header) :]):
            raise list_error(
                f"{place}: {listed(cells)} does not fit the header. Give the class its number and "
                "its name, in quotes if that holds the separator, or remove the line."
            )
        entries.append(_Class(place, int(cells[ids[0]]) if ids else len(entries), cells[name]))
    return entries


def _is_number(cell: Any) -> bool:
    return str(cell).isdecimal() and len(str(cell)) < 19


def _are_consecutive(numbers: list[int]) -> bool:
    """Whether they are all the numbers from 0 or from 1, in any order."""
    return min(numbers) < 2 and sorted(numbers) == list(range(min(numbers), max(numbers) + 1))
