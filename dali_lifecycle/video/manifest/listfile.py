"""Lists of videos as people have them: DALI's, UCF101's, and tables from any spreadsheet."""

import csv
import os
import re
from collections.abc import Callable
from functools import partial

from ...errors import ListError
from .columns import Columns, header_columns, is_header, positional_columns
from .row import EXTENSIONS, Row, as_number, looks_like_video, resolve
from .text import read_lines

SAMPLE_LINES = 50

Split = Callable[[str], list[str]]

_PATH_FIRST = re.compile(
    rf"""\s*(?:"([^"]+)"|'([^']+)'|(.*(?:{"|".join(map(re.escape, EXTENSIONS))})))(?:\s+(.*))?""",
    re.IGNORECASE,
)
_OPEN_CELL = re.compile(r'(?:^|[\t,;|]) *"(?:[^"]|"")*$')


def read_list(path: str, root: str, segments: str | None) -> list[Row]:
    name = os.path.basename(path)
    lines = read_lines(path)
    if not lines:
        return []

    def likeness(cell: str) -> int:
        """How sure it is that a cell is a video's path."""
        return looks_like_video(cell) + 2 * (bool(cell) and os.path.isfile(resolve(root, cell)))

    split = _choose_split([line for _, line in lines[:SAMPLE_LINES]], root, likeness)
    lines = _join_quoted(name, lines, split)
    head = [split(line) for _, line in lines[:SAMPLE_LINES]]
    first = next((i for i, cells in enumerate(head) if any(map(likeness, cells))), None)
    header = next((i for i, cells in enumerate(head[:first]) if is_header(cells)), None)
    if header is not None:
        first = header + 1
        columns = header_columns(f"{name} line {lines[header][0]}", head[header])
    elif first is None:
        raise ListError(
            f'{name} line {lines[0][0]}: no cell of "{lines[0][1][:80]}" names a video. Give paths '
            f'with their extensions; relative ones start at "{root}" unless you pass root=.'
        )
    else:
        _refuse_data_in_title(name, lines[:first], head[:first], head[first], likeness)
        columns = positional_columns(f"{name} line {lines[first][0]}", head[first:], likeness)

    rows = []
    for number, line in lines[first:]:
        cells = split(line)
        if header is None or cells != head[header]:  # Joined files repeat their header.
            rows.append(_row(f"{name} line {number}", cells, columns, root, segments))
    return rows


def _join_quoted(name: str, lines: list[tuple[int, str]], split: Split) -> list[tuple[int, str]]:
    """A quoted cell may run over several lines, but must not swallow another video's row."""
    joined = []
    rest = iter(lines)
    for number, line in rest:
        while line.count('"') % 2 and _OPEN_CELL.search(line):
            _, more = next(rest, (0, None))
            if more is None or any(map(looks_like_video, split(more))):
                raise ListError(f"{name} line {number}: a quote is not closed. Close or remove it.")
            line += " " + more
        joined.append((number, line))
    return joined


def _row(where: str, cells: list[str], columns: Columns, root: str, segments: str | None) -> Row:
    if any(cells[columns.width :]):
        raise ListError(
            f"{where}: the row has {len(cells)} cells where the others have {columns.width}. "
            "Put quotes around a path or label that holds the separator."
        )

    def cell(index: int | None) -> str:
        return cells[index] if index is not None and index < len(cells) else ""

    bounds = [cell(columns.start), cell(columns.end)]
    return Row.of(where, root, cell(columns.path), cell(columns.label), bounds, segments)


def _refuse_data_in_title(
    name: str,
    lines: list[tuple[int, str]],
    titles: list[list[str]],
    data: list[str],
    likeness: Callable[[str], int],
) -> None:
    """Lines above the first video are titles, unless they look like rows with a broken path."""
    at = max(range(len(data)), key=lambda index: likeness(data[index]))
    for (number, _), cells in zip(lines, titles, strict=True):
        if len(cells) != len(data):
            continue
        same_folder = "/" in data[at] and cells[at].startswith(data[at].split("/")[0] + "/")
        if same_folder or re.fullmatch(r"\S+\.[a-zA-Z]\w{1,3}", cells[at]):
            raise ListError(
                f'{name} line {number}: "{cells[at]}" is not a video. Correct the path, or start '
                "the line with # if it is a title."
            )


def _choose_split(lines: list[str], root: str, likeness: Callable[[str], int]) -> Split:
    """The way of cutting lines that finds the most videos. A file's name says too little."""
    splits: list[Split] = [partial(_split_table, separator) for separator in "\t,;|"]
    splits.insert(0, partial(_split_words, root))

    def score(split: Split) -> tuple[int, bool]:
        table = [split(line) for line in lines]
        best = [max(map(likeness, cells)) for cells in table]
        cut = all(len(cells) > 1 for cells, found in zip(table, best, strict=True) if found)
        return sum(best), cut and split is not splits[0]

    return max(splits, key=score)


def _split_table(separator: str, line: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [_unquote(cell) for cell in cells]


def _unquote(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def _split_words(root: str, line: str) -> list[str]:
    """`path [label] [start end]`, where both the path and the label may hold spaces."""
    line = line.strip()
    if match := _PATH_FIRST.fullmatch(line):
        path, rest = match[1] or match[2] or match[3], match[4] or ""
    else:
        # An unusual extension, or none: the path is the longest start of the line that exists.
        ends = [len(line), *reversed([gap.start() for gap in re.finditer(r"\s+", line)])][:16]
        end = next((end for end in ends if os.path.isfile(resolve(root, line[:end]))), None)
        if end is None:
            return line.split() or [""]
        path, rest = line[:end], line[end:].strip()
    words = rest.split()
    if all(as_number(word) is not None for word in words):
        return [path, *words]
    if len(words) > 2 and all(as_number(word) is not None for word in words[-2:]):
        return [path, rest.rsplit(maxsplit=2)[0].strip("\"'"), *words[-2:]]
    return [path, rest.strip("\"'")]
