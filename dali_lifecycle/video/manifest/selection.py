"""The `columns` argument."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ConfigurationError
from .headings import normal
from .messages import list_error, listed, quoted
from .table import Columns
from .template import Template

BATCH_KEYS = ("video", "index", "valid", "frames", "times", "mask", "box", "flipped")


class Selection:
    """The columns that a user asked for, before the table is seen."""

    def __init__(self, columns: Any) -> None:
        if not isinstance(columns, Mapping) or "path" not in columns:
            raise ConfigurationError(
                'columns must be a dict with a "path", such as {"path": "file_name", "label": 1}, '
                f"not {columns!r}."
            )
        self._wanted: dict[str, Any] = {}
        for key, column in columns.items():
            position = isinstance(column, numbers.Integral) and not isinstance(column, bool)
            if not isinstance(key, str) or not (
                int(column) >= 0 if position else isinstance(column, str)
            ):
                raise ConfigurationError(
                    f"columns has {key!r}: {column!r}. Each key is text, and each value is a "
                    "column's name or its position from 0."
                )
            if key in BATCH_KEYS:
                raise ConfigurationError(
                    f'columns has the key "{key}", which a batch has already. Carry that column '
                    f'under another key, such as "source_{key}".'
                )
            self._wanted[key] = int(column) if position else column
        path = self._wanted.pop("path")
        self._path = Template.parse(path) if isinstance(path, str) and "{" in path else path
        of_path = [f.column for f in self._path.fields] if self._path is not path else [path]
        self.names = {name for name in (*of_path, *self._wanted.values()) if isinstance(name, str)}

    def found_in(self, headings: Sequence[str]) -> int:
        """How many of the wanted names are among the headings."""
        return sum(bool(_matches(name, headings)) for name in self.names)

    def bind(self, where: str, headings: Sequence[str] | None, width: int) -> Columns:
        """The positions of the wanted columns, in a table of `width` columns."""

        def position(column: str | int) -> int:
            if isinstance(column, int):
                if column >= width:
                    raise list_error(
                        f"{where}: columns= asks for position {column}, but there are only "
                        f"{width} columns. Positions count from 0."
                    )
                return column
            if headings is None:
                raise list_error(
                    f"{where}: columns= asks for {quoted(column)}, but the columns have no names. "
                    "Give positions."
                )
            found = _matches(column, headings)
            if not found:
                raise list_error(
                    f"{where}: no column is headed {quoted(column)}; there are {listed(headings)}. "
                    "Correct columns=, or give positions if the list has no header."
                )
            if len(found) > 1:
                raise list_error(f"{where}: two columns are headed {quoted(column)}. Rename one.")
            return found[0]

        path = (
            self._path.bind(position) if isinstance(self._path, Template) else position(self._path)
        )
        found = {key: position(column) for key, column in self._wanted.items()}
        label, start, end = (found.pop(role, None) for role in ("label", "start", "end"))
        return Columns(path, label, start, end, found)


def _matches(name: str, headings: Sequence[str]) -> list[int]:
    """The columns with this very heading, or else with one that differs in case or spacing."""
    exact = [index for index, heading in enumerate(headings) if heading == name]
    if exact or not normal(name):
        return exact
    return [index for index, heading in enumerate(headings) if normal(heading) == normal(name)]
