"""Valid CSV and TSV, read by Python's `csv` module."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from ...errors import ListError
from .headings import could_head, is_header, is_known
from .layout import SEPARATORS, Layout, Numbered, layout_without_header, table_of, trimmed
from .options import ReadOptions
from .paths import is_file, may_be_file, video_score
from .roles import SAMPLE_ROWS, header_columns, warn_of_rival_label
from .selection import Selection
from .table import Table
from .text import is_filler, starts_with_hash


def read_csv(name: str, text: str, options: ReadOptions) -> Table | None:
    """The table, or None unless the text is valid CSV that starts with a header or a video."""
    lines = text.split("\n")
    for separator in SEPARATORS:
        if not _is_valid(text, lines, separator):
            continue
        head = list(islice(_rows(lines, separator), SAMPLE_ROWS))
        if options.selection is None:
            layout = _find_columns(name, lines, head, separator, options)
        else:
            layout = _follow_selection(name, head, separator, options.root, options.selection)
        if layout is not None:
            rows = (row for row in _rows(lines, separator) if row[0] > layout.after)
            return table_of(name, lines, rows, layout, options)
    return None


def _rows(lines: Sequence[str], separator: str) -> Iterator[Numbered]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, strict=True)
    number = 1
    for cells in reader:
        if not is_filler(lines[number - 1]):
            yield number, cells
        number = reader.line_num + 1


def _is_valid(text: str, lines: Sequence[str], separator: str) -> bool:
    """As in RFC 4180, quotes enclose whole cells, and all rows have as many cells as the first."""
    # The csv module lets a quote pass in the middle of a cell that is not in quotes.
    other = f'[^"\r\n{separator}]'
    if re.search(f'"(?<={other}"){other}', text):
        return False
    widths = (len(cells) for _, cells in _rows(lines, separator))
    try:
        first = next(widths, 0)
        return first > 1 and all(width == first for width in widths)
    except csv.Error:
        return False


def _find_columns(
    name: str, lines: Sequence[str], head: list[Numbered], separator: str, options: ReadOptions
) -> Layout | None:
    root, (number, first) = options.root, head[0]
    sample = [
        [trimmed(root, cell) for cell in cells]
        for at, cells in head
        if at == number or not starts_with_hash(lines[at - 1]) or is_file(root, cells[0])
    ]
    if any(may_be_file(root, cell) for cell in first):
        layout = layout_without_header(name, number, sample, separator, options)
        if not layout.labels_run_on:
            warn_of_rival_label(f"{name} line {number}", sample, layout.columns)
        return layout
    # Every caption in the first column may start with a hashtag.
    below = sample[1:] or [cells for _, cells in head[1:]]
    above_video = below and any(video_score(root, cell) for cell in below[0])
    if not (above_video and _is_header(first, below[0], root)):
        return None
    columns = header_columns(f"{name} line {number}", first, below, root)
    return Layout(separator, root, columns, len(first), number, first)


def _follow_selection(
    name: str, head: list[Numbered], separator: str, root: str, selection: Selection
) -> Layout | None:
    number, first = head[0]
    try:
        columns = selection.bind(name, first, len(first))
    except ListError:
        return None  # The columns may be found with another separator, or below a title.
    with_header = Layout(separator, root, columns, len(first), number, first)
    if selection.names:
        return with_header if _is_tidy(first, root) else None
    any_found = any(with_header.may_name_file(cells) for _, cells in head)
    if with_header.names_file(first) or (with_header.names_video(first) and any_found):
        padded = any(first[index] != trimmed(root, first[index]) for index in columns.of_path)
        return None if padded else with_header._replace(after=0, header=None)
    if len(head) < 2 or not with_header.may_name_file(head[1][1]):
        return None
    # With a template, a row whose video is missing has no path that would give it away.
    certain = isinstance(columns.path, int) or sum(map(is_known, first)) > 1
    return with_header if certain and _is_header(first, head[1][1], root) else None


def _is_header(cells: list[str], row: list[str], root: str) -> bool:
    """Whether the cells above the first video's `row` are a header, and not a broken row."""
    score = max(video_score(root, cell) for cell in cells)
    if not _is_tidy(cells, root) or score >= 1:
        return False
    plain = not score and not re.search("[./]", "".join(cells))
    return is_header(cells) or (could_head(cells, row) and plain)


def _is_tidy(header: list[str], root: str) -> bool:
    """A header that is padded or written as a comment shows that the file was typed."""
    commented = header[0].startswith("#") and header[0] != "#"
    return not commented and all(cell == trimmed(root, cell) for cell in header)
