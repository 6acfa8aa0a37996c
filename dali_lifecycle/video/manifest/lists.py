"""Text lists: CSV and TSV tables, and lines that are cut at spaces, as DALI's and UCF101's are."""

import re
from collections.abc import Iterator

from ..._core.warn import log
from ...errors import ListError
from .cells import as_number
from .columns import PATH, Columns, Table, header_columns, is_known, normal, positional_columns
from .messages import list_error, printable, quoted
from .options import ReadOptions
from .paths import EXTENSIONS, holds_images, may_be_file, video_score
from .text import Cells, Layout, Line, find_layout, is_comment

_WORD = re.compile(r'"([^"]*)"|(\S+)')
_PATH_FIRST = re.compile(
    rf'(?:"([^"]+)"|(.*(?:{"|".join(map(re.escape, EXTENSIONS))})|.*?\.[a-z]\w+))(?:\s+(.*))?',
    re.IGNORECASE,
)
_UNIT = re.compile(r"\W*|[(\[].*[)\]]|m?s|sec(ond)?s?|min|frames?|fps|px|[kmg]b|hh:mm:ss", re.I)


def read_list(name: str, text: str, options: ReadOptions) -> Table:
    layout = find_layout(
        text,
        [_split_after_path, _split_words],
        lambda cells: _row_score(cells, options),
        lambda cells, spaced: _header_score(cells, spaced, options),
    )
    if not layout.sample and not layout.header:
        # The list is empty, or its first line has a fault that reading it will report.
        rows = (cells for _, cells in layout.rows(name) if not is_comment(cells))
        return Table(((name, cells) for cells in rows), Columns(0))
    columns = _find_columns(name, layout, options)
    separator = " " if callable(layout.separator) else layout.separator
    return Table(_records(name, layout, columns, options), columns, separator)


def _split_words(line: str) -> Cells:
    return ["".join(groups) for groups in _WORD.findall(line)] if '"' in line else line.split()


def _split_after_path(line: str) -> Cells:
    """`path [label] [start end]`, where the path and the label may have spaces."""
    if not (match := _PATH_FIRST.fullmatch(line)):
        return _split_words(line)
    words = _split_words(match[3] or "")
    if not all(word.isdecimal() or as_number(word) is not None for word in words):
        has_segment = len(words) > 2 and all(as_number(word) is not None for word in words[-2:])
        end = len(words) - 2 * has_segment
        words[:end] = [" ".join(words[:end])]
    return [match[1] or match[2], *words]


def _path_in(cells: Cells, columns: Columns) -> str:
    """The path that the cells give, or "" if they give none."""
    try:
        return columns.path_in("", list(map(str.strip, cells)))
    except (ListError, IndexError):
        return ""


def _exists(root: str, path: str) -> bool:
    return may_be_file(root, path) or holds_images(root, path)


def _row_score(cells: Cells, options: ReadOptions) -> float:
    """How sure it is that the cells name a video."""
    root, selection = options.root, options.selection
    if selection is None:
        if is_comment(cells):
            return 3 * any(may_be_file(root, cell.strip()) for cell in cells)
        return max(video_score(root, cell.strip()) for cell in cells)
    if selection.names:  # The names find the header, and all below it are rows.
        return 0
    columns = selection.columns
    path = _path_in(cells, columns)
    if not path or (is_comment(cells) and not _exists(root, path)):
        return 0
    score, is_complete = video_score(root, path), len(cells) > max(columns.used)
    if not isinstance(columns.path, int):
        # A template makes a video's name of anything, even of a title or a heading.
        known = [index for index, cell in enumerate(cells) if is_known(cell)]
        is_header = len(known) > 1 or not set(known).isdisjoint(columns.of_path)
        is_header = is_header and all(as_number(cell) is None for cell in cells)
        score = 3 if _exists(root, path) else is_complete and not is_header
    return score * (1.25 if is_complete else 1)


def _header_score(cells: Cells, spaced: bool, options: ReadOptions) -> int:
    if options.selection is not None and options.selection.names:
        return options.selection.found_in(cells)
    headings = [cell for cell in cells if normal(cell)]
    known = sum(map(is_known, headings))
    if spaced and 2 * known <= len(headings):  # A title, such as "Video and label list".
        return 0
    if len(cells) == 2 and spaced and normal(cells[1]) in ("id", "idx", "index", "name"):
        return 0  # In `# video id`, as lists of DALI's form have it, the id is the label.
    return known if known > 1 or (len(headings) == 1 and normal(headings[0]) in PATH) else 0


def _find_columns(name: str, layout: Layout, options: ReadOptions) -> Columns:
    root, selection = options.root, options.selection
    sample = [list(map(str.strip, cells)) for _, cells in layout.sample]
    widest = (line for line in layout.sample if len(line[1]) == layout.width)
    number, cells = layout.header or next(widest)
    where, headings = f"{name} line {number}", list(map(str.strip, cells))
    if sample and not (selection and selection.names):
        _refuse_rows_among_titles(name, layout, root)
    if selection is not None:
        return selection.bind(where, headings, layout.width)
    if layout.header:
        return header_columns(where, headings, sample, root)
    if not _row_score(layout.sample[0][1], options):
        raise list_error(
            f"{where}: no cell of {quoted(' '.join(cells))} names a video, and no rows below it "
            "do. Give paths with their extensions, or a template such as "
            f'columns={{"path": "{{0}}.mp4"}}. Relative paths start at "{root}" unless you pass '
            "root=."
        )
    return positional_columns(f"{name} line {layout.sample[0][0]}", sample, root)


def _refuse_rows_among_titles(name: str, layout: Layout, root: str) -> None:
    """A first row with a broken path must not be passed over as a title or as a header."""
    row = list(map(str.strip, layout.sample[0][1]))
    path = max(range(len(row)), key=lambda index: video_score(root, row[index]))
    # A folder of frames has no extension that would tell it from a title.
    of_frames = not layout.header and holds_images(root, row[path])
    for number, cells in [*layout.titles, layout.header] if layout.header else layout.titles:
        if len(cells) != len(row) or is_known(cell := cells[path].strip()):
            continue
        if re.fullmatch(r"\S+\.[a-zA-Z]\w{1,3}|\S+/\S+", cell) or (of_frames and all(cells)):
            raise list_error(
                f"{name} line {number}: {quoted(cell)} is not a video. Correct the path, or "
                "start the line with # if it is a title."
            )


def _records(
    name: str, layout: Layout, columns: Columns, options: ReadOptions
) -> Iterator[tuple[str, Cells]]:
    header = layout.header[1] if layout.header else None
    first = layout.sample[0][1] if layout.sample else []
    if header and first and columns.label is not None:
        _refuse_units(name, layout.sample[0], columns, options.root)
    # Spaces around a caption are its own, unless the header or the path is padded too.
    telling = header or [first[index] for index in columns.of_path if index < len(first)]
    is_padded = any(cell != cell.strip() for cell in telling)
    with_roles = columns.used - set(columns.carried.values())
    width = max(layout.width, max(columns.used) + 1)
    # Under a header, a missing word would move the others into the wrong columns.
    must_be_full = bool(header) and callable(layout.separator)
    for number, cells in _without_comments(name, layout, columns, options):
        if cells == header:  # Joined files repeat their header.
            continue
        if len(cells) != width:
            if "".join(cells[width:]).strip() or (must_be_full and 1 < len(cells) < width):
                raise list_error(
                    f"{name} line {number}: the row has {len(cells)} cells where the table has "
                    f"{layout.width}. Put quotes around a cell that holds the separator."
                )
            cells += [""] * (width - len(cells))
        if is_padded:
            cells = [cell.strip() for cell in cells]
        for index in with_roles:
            cells[index] = cells[index].strip()
        yield f"{name} line {number}", cells


def _refuse_units(name: str, line: Line, columns: Columns, root: str) -> None:
    """Under `skip_bad`, the label in a row of units would silently become a class."""
    number, cells = line
    are_units = all(_UNIT.fullmatch(cell.strip()) for cell in cells)
    if are_units and not _exists(root, _path_in(cells, columns)):
        raise list_error(
            f"{name} line {number} looks like a row of units or a rule under the header. Remove "
            "it, or start it with #."
        )


def _without_comments(
    name: str, layout: Layout, columns: Columns, options: ReadOptions
) -> Iterator[Line]:
    """A line that starts with # is a comment, unless it names a file that exists."""
    doubt = ""
    for line in layout.rows(name):
        number, cells = line
        if "#" in cells[0] and is_comment(cells):
            if not _exists(options.root, _path_in(cells, columns)):
                continue
            # `#dance,a.mp4` may have a label that starts with #, or may be commented out.
            if 0 not in columns.of_path:
                doubt = doubt or f"{name} line {number} starts with # and names a video"
                if options.selection is None:
                    raise list_error(f"{doubt}. Delete the line, or pass columns= to read it.")
        yield line
    if doubt:
        log.warning("%s. Such lines are rows; delete them to leave them out.", printable(doubt))
