"""Which column of a list holds what."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ...errors import ListError
from .row import as_number

# The earlier name wins where a table has two.
_PATH = (
    "path videopath filepath clippath relativepath fullpath filename videofile file videoname "
    "video clip clipname url name"
).split()
_LABEL = (
    "label labels class classname labelname category target action activity labelid classid "
    "classindex labelindex classidx categoryid tag y"
).split()
_START = "start startframe starttime timestart startseconds startsec begin from first".split()
_END = "end endframe endtime timeend endseconds endsec stop stopframe to last".split()
_NEVER_A_LABEL = (
    "id index videoid split subset duration length frames numframes fps width height size notes "
    "note comment caption description unnamed0"
).split()


class Columns(NamedTuple):
    path: int
    label: int | None
    start: int | None
    end: int | None
    width: int


def _normal(cells: list[str]) -> list[str]:
    """Headings without case, spacing or a unit in brackets."""
    return [re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", cell.lower()) for cell in cells]


def _find(names: list[str], headings: list[str]) -> int | None:
    return next((headings.index(name) for name in names if name in headings), None)


def is_header(cells: list[str]) -> bool:
    """Whether a line heads columns. A title that merely starts with "video" does not."""
    headings = _normal(cells)
    known = [heading in _PATH + _LABEL + _START + _END + _NEVER_A_LABEL for heading in headings]
    return _find(_PATH, headings) is not None and (len(cells) == 1 or sum(known) > 1)


def header_columns(where: str, cells: list[str]) -> Columns:
    headings = _normal(cells)
    path, label, start, end = (_find(names, headings) for names in (_PATH, _LABEL, _START, _END))
    assert path is not None
    for index in (path, label, start, end):
        if index is not None and headings.count(headings[index]) > 1:
            raise ListError(f'{where}: two columns are headed "{cells[index]}". Rename one.')
    if (start is None) != (end is None):
        raise ListError(f"{where}: a segment needs both a start and an end column.")
    known = ["", *_PATH, *_START, *_END, *_NEVER_A_LABEL]
    unknown = [cell for cell, name in zip(cells, headings, strict=True) if name not in known]
    if label is None and unknown:
        raise ListError(
            f"{where}: it is not clear whether one of {unknown} holds the labels. Head that column "
            '"label", or add an empty one so headed.'
        )
    return Columns(path, label, start, end, len(cells))


def positional_columns(
    where: str, table: list[list[str]], likeness: Callable[[str], int]
) -> Columns:
    """Without a header: the path, then the label, then a start and an end."""
    path = max(range(len(table[0])), key=lambda index: likeness(table[0][index]))
    width = max(map(len, table))
    columns = [[row[i] for row in table if i < len(row) and row[i]] for i in range(width)]
    numeric = [all(as_number(cell) is not None for cell in column) for column in columns]
    before = [index for index in range(path) if columns[index]]
    after = [index for index in range(path + 1, width) if columns[index]]
    if not after and len(before) == 1 and columns[before[0]] != _counting(columns[before[0]]):
        return Columns(path, before[0], None, None, width)
    if len(after) == 1 or not (after or before):
        # A long list may give labels or segments only further down.
        label = after[0] if after else path + 1
        return Columns(path, label, label + 1, label + 2, label + 3)
    if len(after) > 2 and numeric[after[1]] and numeric[after[2]]:
        if not any(numeric[index] for index in after[3:]):
            return Columns(path, after[0], after[1], after[2], width)
    elif after and numeric[after[0]] and not any(numeric[index] for index in after[1:]):
        return Columns(path, after[0], None, None, width)
    raise ListError(
        f"{where}: it is not clear which cell of {table[0]} is the label. Give `path label` or "
        "`path label start end`, or add a header such as `path,label`."
    )


def _counting(column: list[str]) -> list[str]:
    """The row numbers that a table's export would put in this column."""
    first = int(column[0]) if column[0] in ("0", "1") else 0
    return [str(first + number) for number in range(len(column))]
