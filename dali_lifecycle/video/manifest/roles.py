"""Which column holds what, where `columns=` does not say."""

from collections.abc import Sequence

from . import headings as known
from .cells import as_number
from .messages import list_error, listed, quoted, warn
from .paths import looks_like_video, video_score
from .table import Columns

SAMPLE_ROWS = 50

Sample = Sequence[Sequence[str]]
"""The first rows of a table, as text."""


def header_columns(where: str, headings: Sequence[str], sample: Sample, root: str) -> Columns:
    """With a header, only a column that is named like a label is one."""
    names = [known.normal(heading) for heading in headings]
    columns = _by_column(sample, len(headings))
    path = _path_column(where, headings, columns, root)
    others = [index for index in range(len(headings)) if index != path]
    # Beside an x, or numbers under an unknown heading, y may as well be a coordinate.
    y_has_rival = any(
        "x" in known.words(headings[index]) or _is_unknown_number(headings[index], columns[index])
        for index in others
    )
    label_names = [name for name in known.LABEL if not (name == "y" and y_has_rival)]
    label, start, end = (
        next((names.index(name) for name in role if name in names), None)
        for role in (label_names, known.START, known.END)
    )
    for index in (path, label, start, end):
        if index is not None and names[index] and names.count(names[index]) > 1:
            raise list_error(
                f"{where}: two columns are headed {quoted(headings[index])}. Rename one."
            )
    if (start is None) != (end is None):
        raise list_error(
            f"{where}: a segment needs both a start and an end column. Add the other, or say with "
            "columns= which columns to read."
        )
    if label is not None and label != path:
        return Columns(path, label, start, end)

    named = [index for index in others if known.ends_in_label(headings[index])]
    if len(named) == 1:
        return Columns(path, named[0], start, end)
    doubtful = named or [
        index
        for index in others
        if not known.is_never_a_label(headings[index]) and _could_be_labels(columns[index])
    ]
    if doubtful:
        unlabelled = {"path": headings[path] or path}
        labelled = {**unlabelled, "label": headings[doubtful[0]]}
        which = "one of " * (len(doubtful) > 1) + listed(headings[index] for index in doubtful)
        raise list_error(
            f"{where}: it is not clear whether {which} holds the labels. Pass columns={labelled}, "
            f"or columns={unlabelled} for no labels."
        )
    return Columns(path, None, start, end)


def _is_unknown_number(heading: str, column: Sequence[str]) -> bool:
    unknown = not (known.is_known(heading) or known.is_never_a_label(heading))
    return unknown and bool(column) and all(as_number(cell) is not None for cell in column)


def _path_column(where: str, headings: Sequence[str], columns: Sample, root: str) -> int:
    """The column that is named like a path, unless only another one holds videos."""
    names = [known.normal(heading) for heading in headings]
    named = [names.index(name) for name in known.PATH if name in names]
    scores = [sum(video_score(root, cell) for cell in column) for column in columns]
    best = scores.index(max(scores))
    if with_videos := [index for index in named if scores[index]]:
        return with_videos[0]
    if scores[best] and (not named or any(map(looks_like_video, columns[best]))):
        return best
    if named:
        return named[0]
    raise list_error(
        f"{where}: none of the columns {listed(headings)} names a video. Say how paths are made, "
        'as in columns={"path": "{id}.mp4"}.'
    )


def _could_be_labels(column: Sequence[str]) -> bool:
    """Whether a column holds whole numbers or short names, and not fractions or sentences."""
    numbers = [as_number(cell) for cell in column]
    if any(number is not None and number % 1 for number in numbers):
        return False
    sentences = sum(cell.count(" ") > 4 or (" " in cell and cell[-1] in ".!?") for cell in column)
    return sentences < len(column) / 2


def positional_columns(where: str, sample: Sample, root: str) -> tuple[Columns, int]:
    """Without a header: the path, then the label, then a start and an end.

    Returns:
        The columns, and how many cells a row may have.
    """
    path = max(range(len(sample[0])), key=lambda index: video_score(root, sample[0][index]))
    width = max(map(len, sample))
    columns = _by_column(sample, width)
    numeric = [all(as_number(cell) is not None for cell in column) for column in columns]
    before = [index for index in range(path) if columns[index]]
    after = [index for index in range(path + 1, width) if columns[index]]
    if not after and len(before) == 1 and columns[before[0]] != _row_numbers(columns[before[0]]):
        return Columns(path, before[0]), width
    if len(after) == 1 or not (after or before):
        # A long list may give labels or segments only further down.
        label = after[0] if after else path + 1
        return Columns(path, label, label + 1, label + 2), label + 3
    if len(after) > 2 and numeric[after[1]] and numeric[after[2]]:
        if not any(numeric[index] for index in after[3:]):
            return Columns(path, after[0], after[1], after[2]), width
    elif after and numeric[after[0]] and not any(numeric[index] for index in after[1:]):
        return Columns(path, after[0]), width
    raise list_error(
        f"{where}: it is not clear which cell of {listed(sample[0])} is the label. Add a header "
        f"such as `path,label`, or give positions with columns={{'path': {path}, ...}}."
    )


def warn_of_rival_label(where: str, sample: Sample, columns: Columns) -> None:
    """Without a header, the number after the path may be a duration, and another cell the label."""
    if (label := columns.label) is None:
        return
    for other in sorted(set(range(max(map(len, sample)))) - columns.used):
        rows = [row for row in sample if max(label, other) < len(row) and row[label] and row[other]]
        if _names_rival_numbers([row[other] for row in rows], [row[label] for row in rows]):
            warn(
                f"{where}: the number {rows[0][label]} was taken as the label, but "
                f"{quoted(rows[0][other])} could be it too. Add a header, or pass "
                f"columns={{'path': {columns.path}, 'label': ...}} with {label} or {other}."
            )
            return


def _names_rival_numbers(names: list[str], cells: list[str]) -> bool:
    """Whether `names` could be labels, and `cells` are numbers that do not number them."""
    numbers = [number for number in map(as_number, cells) if number is not None]
    if len(numbers) < len(cells) or any(as_number(name) is not None for name in names):
        return False
    if not _could_be_labels(names) or all(name.lower() in known.SPLITS for name in names):
        return False
    pairs = len(set(zip(numbers, names, strict=True)))
    if len(set(names)) < pairs:  # One name has two numbers.
        return True
    always_together = len(set(numbers)) == pairs < len(names)
    return min(numbers) > 1 and not always_together


def _by_column(sample: Sample, width: int) -> list[list[str]]:
    """The cells of each column, less the empty ones."""
    return [[row[i] for row in sample if i < len(row) and row[i]] for i in range(width)]


def _row_numbers(column: list[str]) -> list[str]:
    """The row numbers that a table's export would put in this column."""
    first = int(column[0]) if column[0] in ("0", "1") else 0
    return [str(first + number) for number in range(len(column))]
