"""The `classes` argument: a sequence of names, or a file of them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from ..storage import Storage, is_url
from .cells import plain_name
from .classtable import Entry, entries_of_table, is_number
from .guess.classfile import read_class_lines
from .jsonfile import is_json, json_values
from .messages import list_error, quoted
from .paths import is_path
from .text import read_text


class Classes(NamedTuple):
    names: dict[int, str]
    """In label order, by the numbers that a list would use for them."""
    first_line: str = ""
    """The place of a file's first name, if nothing shows that it is a class and not a heading."""


def read_classes(classes: Any, encoding: str | None, hashtags: bool, storage: Storage) -> Classes:
    """With `hashtags`, a line such as `#dance` is a class and not a comment."""
    if not is_path(classes):
        if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset | Mapping):
            raise ConfigurationError(
                f"classes must be a file or a sequence of names in label order, not {classes!r}."
            )
        entries = [Entry(f"classes[{n}]", n, str(name)) for n, name in enumerate(classes)]
        return Classes(_checked("classes", entries))
    path = os.path.expanduser(os.fsdecode(classes))
    path = storage.allow_file(path) if is_url(path) else path
    file, text = os.path.basename(path), read_text(path, encoding, storage)
    if is_json(file, text):
        return Classes(_checked(file, _from_json(file, text)))
    entries, first_line = read_class_lines(file, text, hashtags)
    return Classes(_checked(file, entries), first_line)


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
        if all(is_number(value) for _, _, value in pairs):
            return [Entry(where, int(number), name) for where, name, number in pairs]
        if all(is_number(key) and isinstance(value, str) for _, key, value in pairs):
            return [Entry(where, int(number), name) for where, number, name in pairs]
    elif isinstance(whole, list):
        if all(isinstance(item, str | int) for item in whole):
            return [Entry(f"{file}[{n}]", n, str(name)) for n, name in enumerate(whole)]
        if all(isinstance(item, dict) for item in whole):
            header = list(whole[0])
            rows = [[str(item.get(key, "")) for key in header] for item in whole]
            return entries_of_table(file, header, [(f"{file}[{n}]", r) for n, r in enumerate(rows)])
    raise list_error(
        f"{file} does not hold classes. Give an array of names, or an object from each name to "
        "its number, or from each number to its name."
    )
