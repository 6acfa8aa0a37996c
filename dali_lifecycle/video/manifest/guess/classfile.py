"""Class files in text: a name on each line, with or without numbers, a title or a header."""

import re

from ..classtable import NAME_HEADINGS, Entry, are_consecutive, entries_of_table, is_number
from ..headings import normal, words
from ..layout import SEPARATORS
from ..messages import list_error, quoted
from ..text import is_blank, split_lines, starts_with_hash
from .splitting import Splitter

_NUMBER_FIRST = re.compile(r'"?(\d{1,18})"?(?:\s+-\s+|[\s,;:|=]+)"?(.+?)"?')
_NUMBER_AND_SEPARATOR = re.compile(r'"?\d+"? *([\t,;|=]|:(?!\d))')
_NUMBER_LAST = re.compile(r'"?(.+?)"?(?: *[\t,;|=] *|:? +)"?(\d{1,18})"?')
_ONLY_A_HEADING = re.compile(r"(id|index|label|class|name)+")


def read_class_lines(file: str, text: str, hashtags: bool) -> tuple[list[Entry], str]:
    """The classes, and the place of the first one if that could as well be a heading."""
    lines = [
        (f"{file} line {number}", line.strip())
        for number, line in enumerate(split_lines(file, text), start=1)
        if not is_blank(line)
        and (not starts_with_hash(line) or (hashtags and re.match(r'\s*"?#\w', line)))
    ]
    if all(line.endswith((",", ";")) for _, line in lines):  # A spreadsheet's empty columns.
        lines = [(where, line.rstrip(",; ")) for where, line in lines]
    if table := _from_headed_table(lines):
        return table, ""
    headed = _title_lines(lines)
    lines = lines[headed:]
    if numbered := _from_numbered_lines(lines):
        return numbered, ""
    unnumbered = [entry for entry in lines if not _NUMBER_AND_SEPARATOR.match(entry[1])]
    if 0 < len(unnumbered) < len(lines) / 2:
        where, line = unnumbered[-1]
        raise list_error(
            f"{where}: {quoted(line)} has no number, as most lines do. Give it one, or remove it."
        )
    entries = [Entry(where, n, line.strip('"')) for n, (where, line) in enumerate(lines)]
    return entries, "" if headed or not entries else entries[0].where


def _from_numbered_lines(lines: list[tuple[str, str]]) -> list[Entry]:
    """Lines such as `1 run` or `run,1`; nothing unless all are alike."""
    first = [(where, m) for where, line in lines if (m := _NUMBER_FIRST.fullmatch(line))]
    if len(first) == len(lines):
        return [Entry(where, int(match[1]), match[2]) for where, match in first]
    last = [(where, m) for where, line in lines if (m := _NUMBER_LAST.fullmatch(line))]
    if len(last) < len(lines) or not are_consecutive([int(match[2]) for _, match in last]):
        return []
    # In `level 1` and `level 2`, the numbers are part of the names.
    spaced = all(line[len(m[1])] == " " for (_, line), (_, m) in zip(lines, last, strict=True))
    if not spaced or len({match[1] for _, match in last}) == len(last) > 1:
        return [Entry(where, int(match[2]), match[1]) for where, match in last]
    return []


def _title_lines(lines: list[tuple[str, str]]) -> int:
    """How many lines at the top are certainly no classes."""
    if not lines:
        return 0
    top = next((i for i, (_, line) in enumerate(lines[:5]) if _NUMBER_FIRST.fullmatch(line)), 0)
    if top and all(_NUMBER_FIRST.fullmatch(line) for _, line in lines[top:]):
        # After a space, the number may be part of a name: `no hand`, `1 finger`, `2 fingers`.
        separated = all(_NUMBER_AND_SEPARATOR.match(line) for _, line in lines[top:])
        if separated or {"id", "index", "idx", *NAME_HEADINGS} & set(words(lines[top - 1][1])):
            return top
    return int(_ONLY_A_HEADING.fullmatch(normal(lines[0][1])) is not None)


def _from_headed_table(lines: list[tuple[str, str]]) -> list[Entry]:
    """Rows of several cells under a header; nothing if the lines are not that."""
    for separator in SEPARATORS if len(lines) > 1 else ():
        header, *rows = (Splitter(separator, "").cells(line) for _, line in lines)
        if len(header) < 2 or any(len(row) != len(header) for row in rows):
            continue
        numbered = any(all(is_number(row[i]) for row in rows) for i in range(len(header)))
        named = any(normal(heading) in NAME_HEADINGS for heading in header)
        if (numbered or named) and not any(map(is_number, header)):
            places = [where for where, _ in lines[1:]]
            return entries_of_table(lines[0][0], header, list(zip(places, rows, strict=True)))
    return []
