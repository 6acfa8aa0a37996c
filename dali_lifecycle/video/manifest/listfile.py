"""Text lists as people have them: DALI's, UCF101's, and tables from any spreadsheet."""

import logging
from collections.abc import Iterator, Sequence

from .asides import are_units, names_a_total
from .layout import Layout, follow_selection, guess_layout
from .messages import list_error, printable, warn
from .reading import Reading
from .row import is_file, looks_like_video
from .splitting import split_rows, unquote
from .table import Columns, Table
from .text import split_lines

log = logging.getLogger("dali_lifecycle")


def read_list(name: str, text: str, reading: Reading) -> Table:
    lines = split_lines(name, text)
    if reading.selection is not None:
        layout = follow_selection(name, lines, reading.root, reading.selection)
    else:
        splits_labels = isinstance(reading.multi_label, str) and reading.segments is None
        separator = str(reading.multi_label) if splits_labels else None
        layout = guess_layout(name, lines, reading.root, separator)
    if layout is None:
        return Table([], Columns(0))
    records = _records(name, lines, layout, reading)
    return Table(records, layout.columns, layout.splitter.separator)


def _records(
    name: str, lines: Sequence[str], layout: Layout, reading: Reading
) -> Iterator[tuple[str, list[str]]]:
    columns, width = layout.columns, layout.width
    with_roles = columns.used - set(columns.carried.values())
    unsure: list[int] = []

    def names_video(cells: list[str]) -> bool:
        path = layout.path_in(cells)
        return is_file(reading.root, path) or (
            isinstance(columns.path, int) and looks_like_video(path)
        )

    def is_no_comment(number: int, cells: list[str]) -> bool:
        if not is_file(reading.root, layout.path_in(cells)):
            return False
        if 0 in columns.of_path or lines[number - 1].lstrip().startswith('"'):
            return True
        # Either the first cell starts with #, or someone has commented the row out.
        unsure.append(number)
        return reading.selection is not None

    rows = split_rows(
        name, lines, layout.splitter,
        after=layout.after, names_video=names_video, is_no_comment=is_no_comment,
    )  # fmt: skip
    for place, (number, cells) in enumerate(rows):
        if cells == layout.header:  # Joined files repeat their header.
            continue
        # Where such a row has a path and no label, `skip_bad` can leave it out without harm.
        units = not place and layout.header and are_units(cells) and not names_video(cells)
        if units and (columns.label is not None or not layout.path_in(cells)):
            raise list_error(
                f"{name} line {number} looks like a row of units under the header. Remove it, or "
                "start it with #."
            )
        if names_a_total(cells[0]) and not layout.path_in(cells):
            raise list_error(
                f"{name} line {number} has no path, and looks like a row of totals. Remove it, or "
                "start it with #."
            )
        if layout.labels_run_on:
            cells = [cells[0], str(reading.multi_label).join(cells[1:])]
        if any(cells[width:]):
            raise list_error(
                f"{name} line {number}: the row has {len(cells)} cells where the others have "
                f"{width}. Put quotes around a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        for index in with_roles:
            cells[index] = unquote(cells[index])
        yield f"{name} line {number}", cells

    if unsure:
        what = f"{name} line {unsure[0]} starts with # and names a video ({len(unsure)} such lines)"
        if reading.selection is not None:
            log.warning("%s. It was read as a row; delete it to leave it out.", printable(what))
        else:
            warn(f"{what}. It was left out as a comment; to read it, pass columns=.")
