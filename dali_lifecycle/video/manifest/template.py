"""Paths that are made from a row's cells, such as `{id}_{start:06}.mp4`."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from .cells import as_number, plain
from .messages import list_error, quoted

_FOR_NUMBERS = re.compile(r"^(.?[<>=^])?[-+ ]?#?0|[bdeEfFgGnoxX%]$")


class Field(NamedTuple):
    before: str
    """The literal text in front of it."""
    column: Any
    """A name or a position; only a position once the template is bound to a table."""
    format: str


class Template(NamedTuple):
    fields: tuple[Field, ...]
    after: str

    @classmethod
    def parse(cls, text: str) -> "Template":
        fields, literal = [], ""
        try:
            for before, name, spec, conversion in string.Formatter().parse(text):
                literal += before
                if name is None:
                    continue
                if not name or conversion or re.search(r"\{|\d{4}", spec or ""):
                    raise ValueError("a field is {column} or {column:format}")
                format(0 if _FOR_NUMBERS.search(spec or "") else "", spec or "")
                fields.append(Field(literal, int(name) if name.isdecimal() else name, spec or ""))
                literal = ""
            if not fields:
                raise ValueError("it names no column")
        except ValueError as error:
            raise ConfigurationError(
                f"The path {quoted(text)} in columns is not a template: {error}. Write it like "
                '"{id}_{start:06}.mp4".'
            ) from None
        return cls(tuple(fields), literal)

    def bind(self, position: Callable[[str | int], int]) -> "Template":
        fields = (field._replace(column=position(field.column)) for field in self.fields)
        return self._replace(fields=tuple(fields))

    def fill(self, where: str, cells: Sequence[Any]) -> str:
        """Each cell is formatted on its own, so braces in a cell stay as they are."""
        path = ""
        for before, column, spec in self.fields:
            cell = plain(cells[column])
            if cell is None or cell == "":
                raise list_error(
                    f"{where}: column {column}, a part of the path, is empty. Fill it in, or "
                    "remove the row."
                )
            path += before + (_formatted(where, cell, spec) if spec else str(cell))
        return path + self.after


def _formatted(where: str, cell: Any, spec: str) -> str:
    if not _FOR_NUMBERS.search(spec):
        return format(str(cell), spec)
    try:
        if str(cell).isdecimal():  # A float would round a long id.
            return format(int(cell), spec)
        if (number := as_number(cell)) is not None:
            return format(number if number % 1 else int(number), spec)
    except (ValueError, OverflowError):
        pass
    raise list_error(
        f'{where}: {quoted(cell)} is not a number that the path\'s format "{spec}" can write. '
        "Correct the cell, or the template."
    )
