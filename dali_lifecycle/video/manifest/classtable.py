"""Which columns of a table of classes hold their names and numbers."""

from typing import Any, NamedTuple

from .headings import LABEL, normal, words
from .messages import list_error, listed

NAME_HEADINGS = ["name", "displayname", "key", *LABEL]


class Entry(NamedTuple):
    """One class, and its place in the file for messages."""

    where: str
    number: int
    name: str


def is_number(cell: Any) -> bool:
    return str(cell).isdecimal() and len(str(cell)) < 19


def are_consecutive(numbers: list[int]) -> bool:
    """Whether they are all the numbers from 0 or from 1, in any order."""
    return min(numbers) < 2 and sorted(numbers) == list(range(min(numbers), max(numbers) + 1))


def entries_of_table(
    where: str, header: list[str], rows: list[tuple[str, list[str]]]
) -> list[Entry]:
    filled = [i for i in range(len(header)) if all(row[i] for _, row in rows)]
    numeric = [i for i in filled if all(is_number(row[i]) for _, row in rows)]
    texts = [i for i in filled if i not in numeric]
    named = [i for name in NAME_HEADINGS for i in texts if normal(header[i]) == name]
    # A column of counts is not the classes' numbers.
    id_words = {"id", "index", "idx", "no", "nr", "number", *LABEL}
    ids = [i for i in numeric if id_words & set(words(header[i])[-1:])]
    ids = ids or [i for i in numeric if are_consecutive([int(row[i]) for _, row in rows])]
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
