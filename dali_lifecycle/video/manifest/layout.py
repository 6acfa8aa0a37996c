"""Where the data is in a text table, and how its rows of cells become records."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...errors import ListError
from .cells import unquote
from .messages import list_error, printable, warn
from .options import ReadOptions
from .paths import holds_images, is_file, looks_like_video, may_be_file, video_score
from .roles import Sample, positional_columns
from .table import Columns, Table
from .text import starts_with_hash

log = logging.getLogger("dali_lifecycle")

SEPARATORS = ("\t", ",", ";", "|")
_UNIT = re.compile(r"|[(\[].*[)\]]|\W|m?s|sec(ond)?s?|min|frames?|fps|px|[kmg]b|hh:mm:ss", re.I)

Numbered = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


class Layout(NamedTuple):
    separator: str
    root: str
    columns: Columns
    width: int
    """The most cells that a row may have."""
    after: int
    """The rows are below the line of this number."""
    header: list[str] | None = None
    labels_run_on: bool = False
    """Every cell from the label's onwards is a label."""

    def path_in(self, cells: list[str]) -> str:
        """The path that the cells give, or "" if they give none."""
        try:
            return self.columns.path_in("", [trimmed(self.root, cell) for cell in cells])
        except (ListError, IndexError):
            return ""

    def names_file(self, cells: list[str]) -> bool:
        path = self.path_in(cells)
        return is_file(self.root, path) or holds_images(self.root, path)

    def may_name_file(self, cells: list[str]) -> bool:
        return may_be_file(self.root, self.path_in(cells)) or self.names_file(cells)

    def names_video(self, cells: list[str]) -> bool:
        """The extension counts too, unless a template would add it to anything."""
        by_extension = isinstance(self.columns.path, int) and looks_like_video(self.path_in(cells))
        return by_extension or self.names_file(cells)


def trimmed(root: str, cell: str) -> str:
    """A path or label without spaces and single quotes around it, unless a file is named so."""
    inner = unquote(cell.strip())
    return cell if inner == cell or is_file(root, cell) else inner


def layout_without_header(
    name: str, number: int, sample: Sample, separator: str, options: ReadOptions
) -> Layout:
    """For a list that has neither a header nor `columns=`. `sample` starts at line `number`."""
    root, between_labels = options.root, options.multi_label
    if isinstance(between_labels, str) and options.segments is None:
        # If labels are separated like the cells, all the cells after the path are labels.
        alike = between_labels == "\t" if separator == "\t" else between_labels.strip() == separator
        if alike and video_score(root, sample[0][0]):
            return Layout(separator, root, Columns(0, 1), 2, number - 1, labels_run_on=True)
    columns, width = positional_columns(f"{name} line {number}", sample, root)
    return Layout(separator, root, columns, width, number - 1)


def table_of(
    name: str, lines: Sequence[str], rows: Iterable[Numbered], layout: Layout, options: ReadOptions
) -> Table:
    """`rows` are those of `lines` below `layout.after`, without the blank ones."""
    rows = _without_comments(name, lines, rows, layout, options)
    return Table(_records(name, rows, layout, options), layout.columns, layout.separator)


def _without_comments(
    name: str, lines: Sequence[str], rows: Iterable[Numbered], layout: Layout, options: ReadOptions
) -> Iterator[Numbered]:
    """A line that starts with # is a comment, unless it names a file that exists."""
    unsure = []
    for number, cells in rows:
        if not starts_with_hash(line := lines[number - 1]):
            yield number, cells
        elif layout.may_name_file(cells):
            # `#dance,a.mp4` may have a label that starts with #, or may be commented out.
            sure = 0 in layout.columns.of_path or line.lstrip().startswith('"') or not cells[0]
            if not sure:
                unsure.append(number)
            if sure or options.selection is not None:
                yield number, cells
    if unsure:
        what = f"{name} line {unsure[0]} starts with # and names a video ({len(unsure)} such lines)"
        if options.selection is not None:
            log.warning("%s. It was read as a row; delete it to leave it out.", printable(what))
        else:
            warn(f"{what}. It was left out as a comment; to read it, pass columns=.")


def _records(
    name: str, rows: Iterable[Numbered], layout: Layout, options: ReadOptions
) -> Iterator[tuple[str, list[str]]]:
    columns, width = layout.columns, layout.width
    with_roles = columns.used - set(columns.carried.values())
    for place, (number, cells) in enumerate(rows):
        if cells == layout.header:  # Joined files repeat their header.
            continue
        if not place and layout.header and _are_units(cells, layout):
            raise list_error(
                f"{name} line {number} looks like a row of units under the header. Remove it, or "
                "start it with #."
            )
        if layout.labels_run_on:
            cells = [cells[0], str(options.multi_label).join(cells[1:])]
        if any(cells[width:]):
            raise list_error(
                f"{name} line {number}: the row has {len(cells)} cells where the others have "
                f"{width}. Put quotes around a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        for index in with_roles:
            cells[index] = trimmed(layout.root, cells[index])
        yield f"{name} line {number}", cells


def _are_units(cells: list[str], layout: Layout) -> bool:
    """Under `skip_bad`, the label of a row of units would silently become a class."""
    units = all(_UNIT.fullmatch(cell.strip()) for cell in cells)
    return units and layout.columns.label is not None and not layout.names_video(cells)
