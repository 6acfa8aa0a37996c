"""From the labels in a list to the numbers in a batch."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import ConfigurationError, ListError
from .row import Row, as_number, plain_name
from .text import read_lines

NO_LABEL = -1
MAX_LABEL = 1_000_000


def assign_labels(
    rows: Sequence[Row], classes: Any, labels: str | None
) -> tuple[list[int], list[str]]:
    """Each row's label, and the class names in label order."""
    if labels == "folder":
        rows = [row._replace(label=_parent(row), named=True) for row in rows]
    if classes is None:
        return _from_rows(rows)
    numbered = _read_classes(classes)
    names = list(numbered.values())
    by_name = {plain_name(name): label for label, name in enumerate(names)}
    by_number = {number: label for label, number in enumerate(numbered)}
    if len(by_name) < len(names) or not names:
        raise ListError("classes must name at least one class, and each only once.")
    if all(row.label is None for row in rows) and any(_parent(row) in by_name for row in rows):
        # As in UCF101's test lists, where only the folder tells the class.
        rows = [row._replace(label=_parent(row), named=True) for row in rows]

    def label_of(row: Row) -> int:
        if row.label in by_name:
            return by_name[row.label]
        number = None if row.named or row.label is None else _whole(row)
        if row.label is None or number == NO_LABEL:
            return NO_LABEL
        if number in by_number:
            return by_number[number]
        raise ListError(
            f'{row.where or row.path}: the label "{row.label}" is not among the {len(names)} '
            f"classes ({', '.join(names[:3])}, ...), which are numbered from {min(by_number)}. "
            "Correct it, or add it to classes."
        )

    return [label_of(row) for row in rows], names


def _parent(row: Row) -> str:
    return plain_name(os.path.basename(os.path.dirname(row.path)))


def _whole(row: Row) -> int | None:
    """The label as a number, or None if it is a name."""
    assert row.label is not None
    number = as_number(row.label)
    if number is None:
        if re.fullmatch(r"[\d\s,;.]+", row.label):
            raise ListError(
                f'{row.where}: "{row.label}" is not one label. Give one number or name.'
            )
        return None
    if number % 1 or not NO_LABEL <= number <= MAX_LABEL:
        raise ListError(
            f'{row.where}: the label "{row.label}" is not a whole number from -1 to {MAX_LABEL:,}. '
            "Look other targets up by the batch's index."
        )
    return int(number)


def _from_rows(rows: Sequence[Row]) -> tuple[list[int], list[str]]:
    examples = {row.label: row for row in reversed(rows) if row.label is not None}
    numbers = {text: None if row.named else _whole(row) for text, row in examples.items()}
    names = sorted(text for text, number in numbers.items() if number is None)
    known = {text: number for text, number in numbers.items() if number is not None}
    if names:
        if other := next((text for text, number in known.items() if number != NO_LABEL), None):
            raise ListError(
                f'{examples[names[0]].where}: the label "{names[0]}" is a name, but '
                f"{examples[other].where} has the number {other}. Use one kind, or pass classes=."
            )
        known |= {name: label for label, name in enumerate(names)}
    else:
        names = [str(number) for number in range(max(known.values(), default=NO_LABEL) + 1)]
    return [NO_LABEL if row.label is None else known[row.label] for row in rows], names


def _read_classes(classes: Any) -> dict[int, str]:
    """Names in label order, by the numbers that a list would use for them."""
    if not isinstance(classes, str | os.PathLike):
        if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset | Mapping):
            raise ConfigurationError(
                f"classes must be a file or a sequence of names in label order, not {classes!r}."
            )
        return dict(enumerate(map(str, classes)))
    lines = [(number, line.strip()) for number, line in read_lines(os.fspath(classes))]
    if lines and re.fullmatch(
        r"(?i)(\W*(id|index|label|class|name)(_?(id|name))?\W*)+", lines[0][1]
    ):
        del lines[0]
    matches = [re.fullmatch(r'"?(\d+)"?[\s,;:]+"?(.+?)"?', line) for _, line in lines]
    if not all(matches):
        return dict(enumerate(line.strip('"') for _, line in lines))
    numbered: dict[int, str] = {}
    for (number, _), match in zip(lines, matches, strict=True):
        assert match is not None
        if int(match[1]) in numbered:
            name = os.path.basename(classes)
            raise ListError(f"{name} line {number}: the number {match[1]} is used twice.")
        numbered[int(match[1])] = match[2]
    return dict(sorted(numbered.items()))
