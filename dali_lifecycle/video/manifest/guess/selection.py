"""Finding the columns that `columns=` names in an untidy list."""

import re
from collections import Counter
from collections.abc import Sequence

from ....errors import ListError
from ..headings import is_known
from ..layout import SEPARATORS, Layout, Numbered
from ..paths import video_score
from ..roles import SAMPLE_ROWS
from ..selection import Selection
from ..text import is_filler, starts_with_hash
from .layout import refuse_data_in_title
from .splitting import WORDS, Splitter


def follow_selection(
    name: str, lines: Sequence[str], root: str, selection: Selection
) -> Layout | None:
    """The layout in which the columns that the user named are found, or None for an empty list."""
    numbered = [(n, line) for n, line in enumerate(lines[:1000], start=1) if not is_filler(line)]
    plain = [entry for entry in numbered if not starts_with_hash(entry[1])][:SAMPLE_ROWS]
    if not numbered:
        return None
    layouts, misfits = [], []
    for separator in (WORDS, " ", *SEPARATORS):
        splitter = Splitter(separator, root)
        head = [
            (n, splitter.cells(line.replace("\0", "")))
            for n, line in plain or numbered[:SAMPLE_ROWS]
        ]
        if selection.names:
            # NumPy and others write a header as a comment.
            above = [(n, line) for n, line in numbered if starts_with_hash(line) and n < head[0][0]]
            comments = [(n, splitter.cells(re.sub("# *", "", line, count=1))) for n, line in above]
            number, header = max(head + comments[::-1], key=lambda row: selection.found_in(row[1]))
            width = len(header)
        else:
            widths = Counter(len(cells) for _, cells in head)
            width = max(widths, key=lambda width: (widths[width], width))
            number, header = head[0][0], None
        try:
            columns = selection.bind(f"{name} line {number}", header, width)
        except ListError as error:
            found = selection.found_in(header or [])
            misfits.append(((found, separator in SEPARATORS and width > 1, width), error))
            continue
        layout = Layout(separator, root, columns, width, number if header else 0, header)
        layouts.append((layout, [row for row in head if row[0] > layout.after]))
    if not layouts:
        raise max(misfits, key=lambda misfit: misfit[0])[1]
    layout, head = max(layouts, key=lambda entry: _fit(*entry))
    return layout if layout.header else _below_titles(name, layout, head)


def _fit(layout: Layout, head: list[Numbered]) -> tuple[float, bool, int, int]:
    """A key that sorts layouts by how well they fit the first rows."""
    root, separator = layout.root, layout.separator
    return (
        sum(video_score(root, layout.path_in(cells)) for _, cells in head),
        separator in SEPARATORS and layout.width > 1,
        sum(len(cells) == layout.width for _, cells in head),
        sum(len(cells) > layout.width for _, cells in head),  # A long row gets a clear error.
    )


def _below_titles(name: str, layout: Layout, head: list[Numbered]) -> Layout:
    """Columns that are given by position may have a header or a title above them all the same."""
    root, path = layout.root, layout.columns.path

    def is_row(cells: list[str]) -> bool:
        found = video_score(root, layout.path_in(cells))
        if isinstance(path, int) or found != 1:
            return found > 0
        # A template makes a video's name of anything, a heading too.
        in_path = any(is_known(cells[index]) for index in layout.columns.of_path)
        return not in_path and sum(map(is_known, cells)) < 2

    first = next((i for i, (_, cells) in enumerate(head) if is_row(cells)), 0)
    if isinstance(path, int):
        refuse_data_in_title(name, head[:first], head[first][1], path)
    elif any(
        len(cells) == layout.width and not any(map(is_known, cells)) for _, cells in head[:first]
    ):
        return layout  # Such a line is a row with a fault, which reading it will report.
    if not first:
        return layout
    return layout._replace(after=head[first - 1][0], header=head[first - 1][1])
