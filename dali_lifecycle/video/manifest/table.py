"""What every reader of a list hands on: its records, and which column holds what."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from .cells import path_of
from .template import Template


class Columns(NamedTuple):
    """Positions in a record."""

    path: int | Template
    label: int | None = None
    start: int | None = None
    end: int | None = None
    carried: Mapping[str, int] = MappingProxyType({})

    @property
    def of_path(self) -> list[int]:
        """The positions that the path is made from."""
        return [self.path] if isinstance(self.path, int) else [f.column for f in self.path.fields]

    @property
    def used(self) -> set[int]:
        roles = [index for index in (self.label, self.start, self.end) if index is not None]
        return {*self.of_path, *roles, *self.carried.values()}

    def path_in(self, where: str, cells: Sequence[Any]) -> str:
        if isinstance(self.path, int):
            return path_of(where, cells[self.path])
        return self.path.fill(where, cells)


class Table(NamedTuple):
    records: Iterable[tuple[str, Sequence[Any]]]
    """Each row's place, for messages, and its cells. There is a cell for every used column."""
    columns: Columns
    separator: str | None = None
    """Of a text list, whose cells are all text. None where cells have types of their own."""
