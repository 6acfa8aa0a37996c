"""How a text list is laid out: its separator, its header, and where its rows begin."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from ...errors import ListError
from .columns import header_columns, positional_columns, warn_of_rival_label
from .headings import is_header, is_known, overrules_position
from .messages import list_error, quoted
from .row import is_file, likeness, looks_like_video
from .selection import Selection
from .splitting import SEPARATORS, WORDS, Splitter, split_rows, unquote
from .table import Columns
from .text import is_filler, starts_with_hash

SAMPLE_LINES = 50

Numbered = tuple[int, list[str]]


class Layout(NamedTuple):
    splitter: Splitter
    columns: Columns
    width: int
    """The most cells that a row may have."""
    after: int
    """The rows are below the line of this number."""
    header: list[str] | None = None
    labels_run_on: bool = False
    """Every cell from the label's onwards is a label."""

    def path_in(self, cells: list[str]) -> str:
        """The path that the cells give, or nothing if they are no row."""
        try:
            return self.columns.path_in("", [unquote(cell) for cell in cells])
        except (ListError, IndexError):
            return ""


def guess_layout(
    name: str, lines: Sequence[str], root: str, label_separator: str | None
) -> Layout | None:
    """The layout of a list that comes without `columns=`, or None if it is empty."""
    splitters = [Splitter(separator, root) for separator in (WORDS, *SEPARATORS)]

    def is_row(line: str) -> bool:
        if starts_with_hash(line):
            return any(is_file(root, splitter.cells(line)[0]) for splitter in splitters)
        return not is_filler(line)

    sample = [line.replace("\0", "") for line in islice(filter(is_row, lines), SAMPLE_LINES)]
    splitter = max(splitters, key=lambda splitter: _videos_found(splitter, sample))
    rows = split_rows(
        name, lines, splitter,
        names_video=lambda cells: any(map(looks_like_video, cells)),
        is_no_comment=lambda _, row: is_file(root, row[0]) or (
            row[0] == "#" and splitter.separator != WORDS and is_header(row)
        ),
    )  # fmt: skip
    head = list(islice(rows, SAMPLE_LINES))
    if not head:
        return None
    table = [[unquote(cell) for cell in cells] for _, cells in head]
    first = next((i for i, row in enumerate(table) if any(likeness(root, c) for c in row)), None)

    named = [i for i, cells in enumerate(table[:first]) if is_header(cells)]
    header = max(named, key=lambda i: sum(map(is_known, table[i])), default=None)
    if header is None and first is not None:
        at = max(range(len(table[first])), key=lambda index: likeness(root, table[first][index]))
        _refuse_data_in_title(name, head[:first], table[first], at)
        # A title's comma is followed by a space, where the rows' separators may not be.
        spaced = [", " in lines[number - 1] for number, _ in head[: first + 1]]
        above = [
            i
            for i in reversed(range(first))
            if spaced[i] <= spaced[first] or any(map(is_known, table[i]))
        ]
        heads = [i for i in above if _heads(table[i], table[first], splitter.separator)]
        header = max(heads, key=lambda i: sum(map(is_known, table[i])), default=None)
    if header is not None:
        number, cells = head[header]
        below = table[header + 1 :]
        if splitter.separator == WORDS:
            written = [lines[n - 1].replace("\0", "") for n, _ in head[header + 1 :]]
            splitter = _under_spaced_header(splitter, cells, written)
            below = [splitter.cells(line) for line in written]
        columns = header_columns(f"{name} line {number}", table[header], below, root)
        return Layout(splitter, columns, len(cells), _last_line(head[header]), cells)
    if first is None:
        last = head[-1][0]
        if any(is_header(splitter.cells(lines[last - 1])) for splitter in splitters):
            raise list_error(f"{name} line {last} is a header with no rows under it. Add them.")
        raise list_error(
            f"{name} line {head[0][0]}: no cell of {quoted(lines[head[0][0] - 1])} names a video. "
            'Give paths with their extensions, or a template such as columns={"path": "{0}.mp4"}. '
            f'Relative paths start at "{root}" unless you pass root=.'
        )
    number = head[first][0]
    if label_separator is not None and label_separator.strip() == splitter.separator.strip():
        # The labels are separated like the cells, so those after the path are all labels.
        alone = splitter.separator != "\t" or label_separator == "\t"
        if alone and likeness(root, table[first][0]):
            return Layout(splitter, Columns(0, 1), 2, number - 1, labels_run_on=True)
    columns, width = positional_columns(f"{name} line {number}", table[first:], root)
    at, cells = _header_in_comment(lines[: number - 1], splitter, table[first])
    label = columns.label
    if not cells:
        warn_of_rival_label(f"{name} line {number}", table[first:], columns)
    elif label is not None and label < len(cells) and overrules_position(cells[label]):
        columns = header_columns(f"{name} line {at}", cells, table[first:], root)
        width = len(cells)
    return Layout(splitter, columns, width, number - 1)


def _header_in_comment(above: Sequence[str], splitter: Splitter, row: list[str]) -> Numbered:
    """A header written as a comment, as NumPy's are. It has no cells if there is none."""
    for number, line in reversed(list(enumerate(above, start=1))):
        cells = splitter.cells(re.sub("# *", "", line, count=1)) if starts_with_hash(line) else []
        if len(cells) == len(row) and is_header(cells):
            return number, cells
    return 0, []


def _under_spaced_header(by_words: Splitter, header: list[str], sample: list[str]) -> Splitter:
    """Cut at every space if that is what it takes to give each heading a cell."""
    by_spaces, width = by_words._replace(separator=" "), len(header)
    two_words = any(is_known(first + second) for first, second in pairwise(header))
    if two_words and any(len(by_spaces.cells(line)) < width for line in sample):
        return by_words  # One heading is in two words, as `Label ID` is.
    short = any(len(by_words.cells(line)) < width <= len(by_spaces.cells(line)) for line in sample)
    as_good = _videos_found(by_spaces, sample)[0] >= _videos_found(by_words, sample)[0]
    return by_spaces if short and as_good else by_words


def _last_line(row: Numbered) -> int:
    return row[0] + sum(cell.count("\n") for cell in row[1])


def _videos_found(splitter: Splitter, sample: list[str]) -> tuple[int, bool]:
    """How well a way of cutting lines finds videos. The list's file name says too little."""
    table = [splitter.cells(line) for line in sample]
    best = [max(likeness(splitter.root, unquote(cell)) for cell in cells) for cells in table]
    cut = all(len(cells) > 1 for cells, found in zip(table, best, strict=True) if found)
    return sum(best), cut and splitter.separator != WORDS


def _heads(cells: list[str], row: list[str], separator: str) -> bool:
    """Whether a line that calls no column a path is a header all the same, and not a title."""
    known = sum(map(is_known, cells))
    if separator == WORDS:
        return known > 1 and len(cells) >= len(row)
    if known > 1 or cells == ["", "0"]:  # The latter is how pandas saves a series.
        return len(cells) >= len(row)
    if len(cells) != len(row) or len(cells) < 2 or any(cell[:1].isdigit() for cell in cells):
        return False
    return all(heading or not cell for heading, cell in zip(cells[1:], row[1:], strict=True))


def _refuse_data_in_title(name: str, titles: list[Numbered], row: list[str], at: int) -> None:
    """Lines above the first video are titles, unless they look like rows with a broken path."""
    for number, cells in titles:
        if len(cells) != len(row):
            continue
        same_folder = "/" in row[at] and cells[at].startswith(row[at].split("/")[0] + "/")
        if same_folder or re.fullmatch(r"\S+\.[a-zA-Z]\w{1,3}", cells[at]):
            raise list_error(
                f"{name} line {number}: {quoted(cells[at])} is not a video. Correct the path, or "
                "start the line with # if it is a title."
            )


def follow_selection(
    name: str, lines: Sequence[str], root: str, selection: Selection
) -> Layout | None:
    """The layout in which the columns that the user named are found, or None for an empty list."""
    numbered = [(n, line) for n, line in enumerate(lines[:1000], start=1) if not is_filler(line)]
    plain = [entry for entry in numbered if not starts_with_hash(entry[1])][:SAMPLE_LINES]
    if not numbered:
        return None
    layouts, misfits = [], []
    for separator in (WORDS, " ", *SEPARATORS):
        splitter = Splitter(separator, root)
        head = [(n, splitter.cells(line.replace("\0", ""))) for n, line in plain or numbered[:50]]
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
        layout = Layout(splitter, columns, width, number if header else 0, header)
        layouts.append((layout, [row for row in head if row[0] > layout.after]))
    if not layouts:
        raise max(misfits, key=lambda misfit: misfit[0])[1]
    layout, head = max(layouts, key=lambda entry: _fit(*entry))
    return layout if layout.header else _below_titles(name, layout, head)


def _fit(layout: Layout, head: list[Numbered]) -> tuple[int, bool, int, int]:
    root, separator = layout.splitter.root, layout.splitter.separator
    return (
        sum(likeness(root, layout.path_in(cells)) for _, cells in head),
        separator in SEPARATORS and layout.width > 1,
        sum(len(cells) == layout.width for _, cells in head),
        sum(len(cells) > layout.width for _, cells in head),  # These get an error; short ones none.
    )


def _below_titles(name: str, layout: Layout, head: list[Numbered]) -> Layout:
    """Columns that are given by position may have a header or a title above them all the same."""
    root, path = layout.splitter.root, layout.columns.path

    def is_row(cells: list[str]) -> bool:
        found = likeness(root, layout.path_in(cells))
        if isinstance(path, int) or found != 1:
            return found > 0
        # A template makes a video's name of anything, a heading too.
        in_path = any(is_known(cells[index]) for index in layout.columns.of_path)
        return not in_path and sum(map(is_known, cells)) < 2

    first = next((i for i, (_, cells) in enumerate(head) if is_row(cells)), 0)
    if isinstance(path, int):
        _refuse_data_in_title(name, head[:first], head[first][1], path)
    elif any(
        len(cells) == layout.width and not any(map(is_known, cells)) for _, cells in head[:first]
    ):
        return layout  # Such a line is a row with a fault, which reading it will report.
    if not first:
        return layout
    return layout._replace(after=head[first - 1][0], header=head[first - 1][1])
