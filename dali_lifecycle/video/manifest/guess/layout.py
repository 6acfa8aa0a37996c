"""The separator, the header and the first row of an untidy list that has no `columns=`."""

import re
from collections.abc import Sequence
from itertools import islice, pairwise

from ..cells import unquote
from ..headings import could_head, is_header, is_known, overrules_position
from ..layout import SEPARATORS, Layout, Numbered, layout_without_header
from ..messages import list_error, quoted
from ..options import ReadOptions
from ..paths import is_file, looks_like_video, video_score
from ..roles import SAMPLE_ROWS, header_columns, warn_of_rival_label
from ..text import is_filler, starts_with_hash
from .splitting import WORDS, Splitter, split_rows


def guess_layout(name: str, lines: Sequence[str], options: ReadOptions) -> Layout | None:
    """The list's layout, or None if it is empty."""
    root = options.root
    splitter = _best_splitter(lines, root)

    def is_no_comment(cells: list[str]) -> bool:
        numbers_rows = cells[0] == "#" and splitter.separator != WORDS and is_header(cells)
        return numbers_rows or is_file(root, cells[0])

    def names_video(cells: list[str]) -> bool:
        return any(map(looks_like_video, cells))

    rows = split_rows(name, lines, splitter, names_video=names_video, is_no_comment=is_no_comment)
    head = list(islice(rows, SAMPLE_ROWS))
    if not head:
        return None
    table = [[unquote(cell) for cell in cells] for _, cells in head]
    first = next((i for i, row in enumerate(table) if any(video_score(root, c) for c in row)), None)

    headers = [i for i, cells in enumerate(table[:first]) if is_header(cells)]
    if not headers and first is not None:
        at = max(range(len(table[first])), key=lambda index: video_score(root, table[first][index]))
        refuse_data_in_title(name, head[:first], table[first], at)
        written = [lines[number - 1] for number, _ in head]
        headers = _unfamiliar_headers(written, table[: first + 1], splitter.separator)
    if headers:
        header = max(headers, key=lambda i: sum(map(is_known, table[i])))
        number, cells = head[header]
        below = table[header + 1 :]
        if splitter.separator == WORDS:
            written = [lines[n - 1].replace("\0", "") for n, _ in head[header + 1 :]]
            splitter = _under_spaced_header(splitter, cells, written)
            below = [splitter.cells(line) for line in written]
        columns = header_columns(f"{name} line {number}", table[header], below, root)
        last_line = number + sum(cell.count("\n") for cell in cells)
        return Layout(splitter.separator, root, columns, len(cells), last_line, cells)
    if first is None:
        raise list_error(
            f"{name} line {head[0][0]}: no cell of {quoted(lines[head[0][0] - 1])} names a video, "
            "and no rows below it do. Give paths with their extensions, or a template such as "
            f'columns={{"path": "{{0}}.mp4"}}. Relative paths start at "{root}" unless you pass '
            "root=."
        )

    number, sample = head[first][0], table[first:]
    layout = layout_without_header(name, number, sample, splitter.separator, options)
    if layout.labels_run_on:
        return layout
    at, cells = _header_in_comment(lines[: number - 1], splitter, sample[0])
    label = layout.columns.label
    if not cells:
        warn_of_rival_label(f"{name} line {number}", sample, layout.columns)
    elif label is not None and label < len(cells) and overrules_position(cells[label]):
        columns = header_columns(f"{name} line {at}", cells, sample, root)
        return layout._replace(columns=columns, width=len(cells))
    return layout


def _best_splitter(lines: Sequence[str], root: str) -> Splitter:
    """The way of cutting lines that finds the most videos. A file's name says too little."""
    splitters = [Splitter(separator, root) for separator in (WORDS, *SEPARATORS)]

    def is_row(line: str) -> bool:
        if starts_with_hash(line):
            return any(is_file(root, splitter.cells(line)[0]) for splitter in splitters)
        return not is_filler(line)

    sample = [line.replace("\0", "") for line in islice(filter(is_row, lines), SAMPLE_ROWS)]
    return max(splitters, key=lambda splitter: _videos_found(splitter, sample))


def _unfamiliar_headers(written: list[str], table: list[list[str]], separator: str) -> list[int]:
    """Which rows above the last could be its header, nearest first. `written` are their lines."""
    *above, row = table
    found = []
    for index, cells in reversed(list(enumerate(above))):
        known = sum(map(is_known, cells))
        # A title's comma is followed by a space, where the rows' separators may not be.
        is_title = not known and ", " in written[index] and ", " not in written[len(above)]
        if not is_title and could_head(cells, row) and (separator != WORDS or known > 1):
            found.append(index)
    return found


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


def _videos_found(splitter: Splitter, sample: list[str]) -> tuple[float, bool]:
    """A score for the videos that the splitter finds, and whether it cuts all their rows."""
    table = [splitter.cells(line) for line in sample]
    best = [max(video_score(splitter.root, unquote(cell)) for cell in cells) for cells in table]
    cut = all(len(cells) > 1 for cells, found in zip(table, best, strict=True) if found)
    return sum(best), cut and splitter.separator != WORDS


def refuse_data_in_title(name: str, titles: list[Numbered], row: list[str], at: int) -> None:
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
