"""The `classes` argument: a sequence of names, or a file of them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from .headings import LABEL, normal, words
from .jsonfile import is_json, json_values
from .messages import list_error, listed, quoted
from .row import plain_name
from .splitting import SEPARATORS, Splitter
from .text import is_blank, read_text, split_lines, starts_with_hash

_NUMBER_FIRST = re.compile(r'"?(\d{1,18})"?(?:\s+-\s+|[\s,;:|=]+)"?(.+?)"?')
_NUMBER_AND_SEPARATOR = re.compile(r'"?\d+"? *([\t,;|=]|:(?!\d))')
_NUMBER_LAST = re.compile(r'"?(.+?)"?(?: *[\t,;|=] *|:? +)"?(\d{1,18})"?')
_NAME_HEADINGS = ["name", "displayname", "key", *LABEL]
_ONLY_A_HEADING = re.compile(r"(id|index|label|class|name)+")


class Entry(NamedTuple):
    where: str
    number: int
    name: str


class Classes(NamedTuple):
    names: dict[int, str]
    """In label order, by the numbers that a list would use for them."""
    bare_first_line: str = ""
    """The place of a file's first name, if nothing shows that it is a class and not a heading."""


def read_classes(classes: Any, encoding: str | None, hashtags: bool) -> Classes:
    """With `hashtags`, a line such as `#dance` is a class and not a comment."""
    if not isinstance(classes, str | os.PathLike):
        if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset | Mapping):
            raise ConfigurationError(
                f"classes must be a file or a sequence of names in label order, not {classes!r}."
            )
        entries = [Entry(f"classes[{n}]", n, str(name)) for n, name in enumerate(classes)]
        return Classes(_checked("classes", entries))
    path = os.path.expanduser(os.fspath(classes))
    file, text = os.path.basename(path), read_text(path, encoding)
    if is_json(file, text):
        return Classes(_checked(file, _from_json(file, text)))
    lines = [
        (f"{file} line {number}", line.strip())
        for number, line in enumerate(split_lines(file, text), start=1)
        if not is_blank(line)
        and (not starts_with_hash(line) or (hashtags and re.match(r'\s*"?#\w', line)))
    ]
    if all(line.endswith((",", ";")) for _, line in lines):  # A spreadsheet's empty columns.
        lines = [(where, line.rstrip(",; ")) for where, line in lines]
    if table := _from_headed_table(lines):
        return Classes(_checked(file, table))
    headed = _title_lines(lines)
    lines = lines[headed:]
    if numbered := _from_numbered_lines(lines):
        return Classes(_checked(file, numbered))
    unnumbered = [entry for entry in lines if not _NUMBER_AND_SEPARATOR.match(entry[1])]
    if 0 < len(unnumbered) < len(lines) / 2:
        where, line = unnumbered[-1]
        raise list_error(
            f"{where}: {quoted(line)} has no number, as most lines do. Give it one, or remove it."
        )
    entries = [Entry(where, n, line.strip('"')) for n, (where, line) in enumerate(lines)]
    return Classes(_checked(file, entries), "" if headed else entries[0].where)


def _checked(source: str, entries: list[Entry]) -> dict[int, str]:
    if not entries:
        raise list_error(f"{source} must name at least one class.")
    by_name: dict[str, Entry] = {}
    by_number: dict[int, Entry] = {}
    for entry in entries:
        if (earlier := by_name.setdefault(plain_name(entry.name), entry)) is not entry:
            raise list_error(
                f"{entry.where}: the class {quoted(entry.name)} is named twice, first at "
                f"{earlier.where}. classes must name each only once."
            )
        if by_number.setdefault(entry.number, entry) is not entry:
            raise list_error(f"{entry.where}: the number {entry.number} is used twice.")
    return {number: by_number[number].name for number in sorted(by_number)}


def _is_number(cell: Any) -> bool:
    return str(cell).isdecimal() and len(str(cell)) < 19


def _count_up(numbers: list[int]) -> bool:
    """Whether they are all the numbers from 0 or from 1, in any order."""
    return min(numbers) < 2 and sorted(numbers) == list(range(min(numbers), max(numbers) + 1))


def _from_numbered_lines(lines: list[tuple[str, str]]) -> list[Entry]:
    """Lines such as `1 run` or `run,1`; nothing unless all are alike."""
    first = [(where, m) for where, line in lines if (m := _NUMBER_FIRST.fullmatch(line))]
    if len(first) == len(lines):
        return [Entry(where, int(match[1]), match[2]) for where, match in first]
    last = [(where, m) for where, line in lines if (m := _NUMBER_LAST.fullmatch(line))]
    if len(last) < len(lines) or not _count_up([int(match[2]) for _, match in last]):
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
        if separated or {"id", "index", "idx", *_NAME_HEADINGS} & set(words(lines[top - 1][1])):
            return top
    return int(_ONLY_A_HEADING.fullmatch(normal(lines[0][1])) is not None)


def _from_headed_table(lines: list[tuple[str, str]]) -> list[Entry]:
    """Rows of several cells under a header; nothing if the lines are not that."""
    for separator in SEPARATORS if len(lines) > 1 else ():
        header, *rows = (Splitter(separator, "").cells(line) for _, line in lines)
        if len(header) < 2 or any(len(row) != len(header) for row in rows):
            continue
        numbered = any(all(_is_number(row[i]) for row in rows) for i in range(len(header)))
        named = any(normal(heading) in _NAME_HEADINGS for heading in header)
        if (numbered or named) and not any(map(_is_number, header)):
            places = [where for where, _ in lines[1:]]
            return _from_columns(lines[0][0], header, list(zip(places, rows, strict=True)))
    return []


def _from_columns(where: str, header: list[str], rows: list[tuple[str, list[str]]]) -> list[Entry]:
    filled = [i for i in range(len(header)) if all(row[i] for _, row in rows)]
    numeric = [i for i in filled if all(_is_number(row[i]) for _, row in rows)]
    texts = [i for i in filled if i not in numeric]
    named = [i for name in _NAME_HEADINGS for i in texts if normal(header[i]) == name]
    # A column of counts is not the classes' numbers.
    id_words = {"id", "index", "idx", "no", "nr", "number", *LABEL}
    ids = [i for i in numeric if id_words & set(words(header[i])[-1:])]
    ids = ids or [i for i in numeric if _count_up([int(row[i]) for _, row in rows])]
    if (not named and len(texts) != 1) or (numeric and not ids and not named):
        raise list_error(
            f"{where}: it is not clear which of {listed(header)} hold each class's number and "
            'name. Head them "id" and "name", and fill in every cell of both.'
        )
    name = (named or texts)[0]
    return [
        Entry(place, int(row[ids[0]]) if ids else position, row[name])
        for position, (place, row) in enumerate(rows)
    ]


def _from_json(file: str, text: str) -> list[Entry]:
    def refusing_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{quoted(key)} is named twice. Name each class only once")
        return dict(pairs)

    values = [value for _, value in json_values(file, text, refusing_repeats)]
    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, dict):
        pairs = [(f'{file}["{key}"]', key, value) for key, value in whole.items()]
        if all(_is_number(value) for _, _, value in pairs):
            return [Entry(where, int(number), name) for where, name, number in pairs]
        if all(_is_number(key) and isinstance(value, str) for _, key, value in pairs):
            return [Entry(where, int(number), name) for where, number, name in pairs]
    elif isinstance(whole, list):
        if all(isinstance(item, str | int) for item in whole):
            return [Entry(f"{file}[{n}]", n, str(name)) for n, name in enumerate(whole)]
        if all(isinstance(item, dict) for item in whole):
            header = list(whole[0])
            rows = [[str(item.get(key, "")) for key in header] for item in whole]
            return _from_columns(file, header, [(f"{file}[{n}]", r) for n, r in enumerate(rows)])
    raise list_error(
        f"{file} does not hold classes. Give an array of names, or an object from each name to "
        "its number, or from each number to its name."
    )
