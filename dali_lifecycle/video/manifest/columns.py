"""Which column holds what: as `columns=` says, or else by the headings and the first rows."""

import numbers
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from .cells import as_number, path_of, plain
from .messages import list_error, listed, quoted
from .paths import looks_like_video, video_score

BATCH_KEYS = ("video", "index", "valid", "frames", "times", "mask", "box", "flipped")
_FOR_NUMBERS = re.compile(r"^(.?[<>=^])?[-+ ]?#?0|[bdeEfFgGnoxX%]$")

Template = list[tuple[str, Any, str]]
"""A path such as `{id}_{start:06}.mp4`, in pieces: literal text, a column or None, its format."""

SAMPLE_ROWS = 50
Sample = Sequence[Sequence[str]]
"""The first rows of a table, as text."""

# The earlier name wins where a table has two.
PATH = (
    "path videopath filepath clippath relativepath fullpath filename videofile file videoname "
    "video clip clipname url name"
).split()
LABEL = (
    "label labels class classname labelname category target action activity labelid classid "
    "classindex labelindex classidx categoryid tag classes actions categories gesture gt "
    "groundtruth"
).split()
START = "start startframe starttime timestart startseconds startsec begin from first".split()
END = "end endframe endtime timeend endseconds endsec stop stopframe to last".split()
_NEVER_A_LABEL = set(
    "id index idx videoid split subset duration length frames numframes nframes fps width height "
    "size notes note comment comments caption captions description text prompt sentence "
    "title narration transcript summary question answer instruction seconds framerate resolution "
    "bitrate codec bytes date time timestamp source license licence score weight fold uuid md5 "
    "hash indexlevel0 unnamed level0".split()
)
_KNOWN = {*PATH, *LABEL, *START, *END, *_NEVER_A_LABEL}


class Columns(NamedTuple):
    """Positions in a record. In a `Selection`, they may still be names."""

    path: int | Template
    label: int | None = None
    start: int | None = None
    end: int | None = None
    carried: Mapping[str, int] = MappingProxyType({})

    @property
    def of_path(self) -> list[int]:
        """The columns that the path is made from."""
        if isinstance(self.path, list):
            return [column for _, column, _ in self.path if column is not None]
        return [self.path]

    @property
    def used(self) -> set[int]:
        roles = [index for index in (self.label, self.start, self.end) if index is not None]
        return {*self.of_path, *roles, *self.carried.values()}

    def path_in(self, where: str, cells: Sequence[Any]) -> str:
        if isinstance(self.path, int):
            return path_of(where, cells[self.path])
        path = ""
        for text, column, spec in self.path:
            path += text if column is None else text + _formatted(where, cells[column], spec)
        return path

    def with_positions(self, position: Callable[[Any], int]) -> "Columns":
        def moved(column: Any) -> Any:
            if isinstance(column, list):
                return [(text, moved(inner), spec) for text, inner, spec in column]
            return None if column is None else position(column)

        path, label, start, end = map(moved, self[:4])
        return Columns(path, label, start, end, {k: moved(v) for k, v in self.carried.items()})


class Table(NamedTuple):
    """What every reader of a list hands on."""

    records: Iterable[tuple[str, Sequence[Any]]]
    """Each row's place, for messages, and its cells. There is a cell for every used column."""
    columns: Columns
    separator: str | None = None
    """Of a text list, whose cells are all text. None where cells have types of their own."""


class Selection:
    """The columns that a user asked for, before the table is seen."""

    def __init__(self, columns: Any) -> None:
        if not isinstance(columns, Mapping) or "path" not in columns:
            raise ConfigurationError(
                'columns must be a dict with a "path", such as {"path": "file_name", "label": 1}, '
                f"not {columns!r}."
            )
        wanted: dict[str, Any] = {}
        for key, column in columns.items():
            position = isinstance(column, numbers.Integral) and not isinstance(column, bool)
            is_valid = int(column) >= 0 if position else isinstance(column, str)
            if not (isinstance(key, str) and is_valid):
                raise ConfigurationError(
                    f"columns has {key!r}: {column!r}. Each key is text, and each value is a "
                    "column's name or its position from 0."
                )
            if key in BATCH_KEYS:
                raise ConfigurationError(
                    f'columns has the key "{key}", which a batch has already. Carry that column '
                    f'under another key, such as "source_{key}".'
                )
            wanted[key] = int(column) if position else column
        path, label, start, end = (wanted.pop(role, None) for role in Columns._fields[:4])
        path = _template(path) if isinstance(path, str) and "{" in path else path
        self.columns = Columns(path, label, start, end, wanted)
        used: set[Any] = self.columns.used
        self.names = {name for name in used if isinstance(name, str)}

    def found_in(self, headings: Sequence[str]) -> int:
        """How many of the wanted names are among the headings."""
        return sum(bool(_matches(name, headings)) for name in self.names)

    def bind(self, where: str, headings: Sequence[str], width: int) -> Columns:
        """The positions of the wanted columns, in a table of `width` columns."""

        def position(column: str | int) -> int:
            if isinstance(column, int):
                if column >= width:
                    raise list_error(
                        f"{where}: columns= asks for position {column}, but there are only "
                        f"{width} columns. Positions count from 0."
                    )
                return column
            found = _matches(column, headings)
            if not found:
                raise list_error(
                    f"{where}: no column is headed {quoted(column)}; there are "
                    f"{listed(headings) or 'no names'}. Correct columns=, or give positions if the "
                    "list has no header."
                )
            if len(found) > 1:
                raise list_error(f"{where}: two columns are headed {quoted(column)}. Rename one.")
            return found[0]

        return self.columns.with_positions(position)


def normal(heading: str) -> str:
    """A heading without case, spacing or a unit in brackets."""
    return re.sub(r"\([^()]*\)|\[[^][]*\]|[\W_]", "", heading.lower())


def _matches(name: str, headings: Sequence[str]) -> list[int]:
    """The columns with this very heading, or else with one that differs in case or spacing."""
    exact = [index for index, heading in enumerate(headings) if heading == name]
    if exact or not normal(name):
        return exact
    return [index for index, heading in enumerate(headings) if normal(heading) == normal(name)]


def _template(path: str) -> Template:
    template: Template = []
    try:
        for text, name, spec, conversion in string.Formatter().parse(path):
            spec = spec or ""
            if name == "" or conversion or re.search(r"\{|\d{4}", spec):
                raise ValueError("a field is {column} or {column:format}")
            format(0 if _FOR_NUMBERS.search(spec) else "", spec)
            template.append((text, int(name) if name and name.isdecimal() else name, spec))
        if not Columns(template).of_path:
            raise ValueError("it names no column")
    except ValueError as error:
        raise ConfigurationError(
            f"The path {quoted(path)} in columns is not a template: {error}. Write it like "
            '"{id}_{start:06}.mp4".'
        ) from None
    return template


def _formatted(where: str, cell: Any, spec: str) -> str:
    """A cell as a part of a path. Each is formatted on its own, so its braces stay as they are."""
    if (cell := plain(cell)) is None or cell == "":
        raise list_error(f"{where}: a part of the path is empty. Fill it in, or remove the row.")
    if not (spec and _FOR_NUMBERS.search(spec)):
        return format(str(cell), spec)
    try:
        if str(cell).isdecimal():  # A float would round a long id.
            return format(int(cell), spec)
        if (number := as_number(cell)) is not None:
            return format(number if number % 1 else int(number), spec)
    except (ValueError, OverflowError):
        pass
    raise list_error(
        f'{where}: {quoted(cell)} is not a number that the path\'s format "{spec}" can write. '
        "Correct the cell, or the template."
    )


def words(heading: str) -> list[str]:
    """The words of `video_id`, `videoId` or `Video ID`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def is_known(heading: str) -> bool:
    return normal(heading) in _KNOWN


def _is_never_a_label(heading: str) -> bool:
    """Whether the heading names something else, as `duration_ms` and `short_caption` do."""
    if normal(heading) in ("", *PATH, *START, *END, *_NEVER_A_LABEL):
        return True
    # `verb_id`, `sign_index` and `text_label` may well be labels.
    telling = set(words(heading)) - {"id", "idx", "index"}
    return telling.isdisjoint(LABEL) and not telling.isdisjoint(_NEVER_A_LABEL)


def header_columns(where: str, headings: Sequence[str], sample: Sample, root: str) -> Columns:
    """With a header, only a column that is named like a label is one."""
    names = [normal(heading) for heading in headings]
    columns = _by_column(sample, len(headings))
    path = _path_column(where, headings, columns, root)
    label, start, end = (
        next((names.index(name) for name in role if name in names), None)
        for role in (LABEL, START, END)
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
    filled = (heading for i, heading in enumerate(headings) if i != path and columns[i])
    if doubtful := [heading for heading in filled if not _is_never_a_label(heading)]:
        unlabelled = {"path": headings[path] or path}
        labelled = {**unlabelled, "label": doubtful[0]}
        which = "one of " * (len(doubtful) > 1) + listed(doubtful)
        raise list_error(
            f"{where}: it is not clear whether {which} holds the labels. Pass columns={labelled}, "
            f"or columns={unlabelled} for no labels."
        )
    return Columns(path, None, start, end)


def _path_column(where: str, headings: Sequence[str], columns: Sample, root: str) -> int:
    """The column that is named like a path, unless only another one holds videos."""
    names = [normal(heading) for heading in headings]
    named = [names.index(name) for name in PATH if name in names]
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


def positional_columns(where: str, sample: Sample, root: str) -> Columns:
    """Without a header: a path, a label on either side of it, and after both a start and an end."""
    path = max(range(len(sample[0])), key=lambda index: video_score(root, sample[0][index]))
    columns = _by_column(sample, max(map(len, sample)))
    others = [index for index, cells in enumerate(columns) if cells and index != path]
    label, *bounds = others or [path + 1]
    if label > path and not bounds:  # A long list may give labels or segments only further down.
        return Columns(path, label, label + 1, label + 2)
    are_numbers = all(as_number(cell) is not None for index in bounds for cell in columns[index])
    if label > path and len(bounds) == 2 and are_numbers:
        return Columns(path, label, bounds[0], bounds[1])
    # An export's row numbers are no labels.
    first = int(columns[label][0] == "1")
    if not bounds and columns[label] != [str(first + n) for n in range(len(columns[label]))]:
        return Columns(path, label)
    raise list_error(
        f"{where}: it is not clear which cell of {listed(sample[0])} is the label. Add a header "
        f"such as `path,label`, or give positions with columns={{'path': {path}, ...}}. Put "
        "several labels in one cell."
    )


def _by_column(sample: Sample, width: int) -> list[list[str]]:
    """The cells of each column, less the empty ones."""
    return [[row[i] for row in sample if i < len(row) and row[i]] for i in range(width)]
