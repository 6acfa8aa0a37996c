"""A collection's readable videos, with their labels and segments."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np

from ...errors import VideoError, shortened
from ..manifest.labels import Label
from ..manifest.messages import printable
from ..manifest.read import Manifest
from ..manifest.row import Row
from ..scanning.info import NO_RATE, TIME_TOLERANCE, Stamp, VideoInfo
from ..storage.kinds import NOT_ALLOWED
from .access import Access
from .build import build_index
from .portable import MISSING, IndexFile
from .times import StoredTimes
from .video import Schema, Video

CAUSES_SHOWN = 5
FOLDER_FPS = 30
_NO_STAMP = Stamp(0, 0)
"""Of a video that is known from an index alone."""

Facts = tuple[list[VideoInfo | str], list[Stamp]]
"""For each row: its video's facts or why it has none, and its stamp."""


class Skipped(NamedTuple):
    """A video that was left out."""

    path: str
    cause: str
    row: int
    """Its place in `files`."""


@dataclass(eq=False, repr=False)
class Videos(Sequence[Video]):
    """Columns with an entry for each row. A `Video` is made when it is asked for, since millions
    of them would take seconds and gigabytes."""

    rows: Sequence[int]
    """Those that can be read."""
    paths: Sequence[str]
    labels: Sequence[Label]
    infos: Sequence[Any]
    stamps: Sequence[Stamp]
    bounds: Sequence[int]
    """Each row's first frame and end, in turn. Empty if no row has a segment."""
    carried: Sequence[Sequence[Any]]
    schema: Schema
    access: Access
    _made: dict[int, Video] = field(default_factory=dict)
    """So that `is` and `id` tell videos apart. Those of an index file are too many to keep."""

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Video: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Video]: ...
    def __getitem__(self, index: int | slice) -> Video | Sequence[Video]:
        if isinstance(index, slice):
            return list(map(self._video, self.rows[index]))
        return self._video(self.rows[index])

    def __iter__(self) -> Iterator[Video]:
        return map(self._video, self.rows)

    def _video(self, row: int) -> Video:
        if self.access.index is not None:
            return self._make(row)
        return self._made.get(row) or self._made.setdefault(row, self._make(row))

    def _make(self, row: int) -> Video:
        info = self.infos[row]
        first, end = self.bounds[2 * row : 2 * row + 2] or (0, info.frames)
        cells = tuple([column[row] for column in self.carried])
        return Video(
            row, self.paths[row], self.labels[row], info, self.stamps[row], first, end, cells,
            self.schema, self.access,
        )  # fmt: skip


def open_videos(
    manifest: Manifest,
    labels: Sequence[Label],
    schema: Schema,
    segments: str | None,
    access: Access,
    folder_fps: float = FOLDER_FPS,
) -> tuple[Videos, list[Skipped]]:
    paths, bounds = manifest.rows.paths, array("q")
    if access.index is None:
        infos, stamps = _from_files(paths, access)
    else:
        infos, stamps = _from_index(paths, access, access.index)
    for row, info in enumerate(infos):
        if not isinstance(info, str) and info.rate == NO_RATE:
            infos[row] = info._replace(rate=folder_fps)
    for row, segment in enumerate(manifest.rows.segments if any(manifest.rows.segments) else ()):
        first = end = 0
        if not isinstance(info := infos[row], str):
            first, end = _frame_range(info, segment, segments)
            if first >= end:
                infos[row] = f"has {info.frames} frames, none of them in the segment {segment}"
        bounds.extend((first, end) if first < end else (0, 0))
    skipped = [Skipped(paths[n], info, n) for n, info in enumerate(infos) if isinstance(info, str)]
    rows: Sequence[int] = range(len(paths))
    if skipped:
        rows = array("q", (row for row in rows if not isinstance(infos[row], str)))
    videos = Videos(rows, paths, labels, infos, stamps, bounds, manifest.carried, schema, access)
    return videos, skipped


def _from_files(paths: list[str], access: Access) -> Facts:
    index = build_index(paths, access)
    infos: list[VideoInfo | str] = [index.causes.get(path) or index.infos[path] for path in paths]
    return infos, [index.stamps.get(path, _NO_STAMP) for path in paths]


def _from_index(paths: list[str], access: Access, index: IndexFile) -> Facts:
    """No video is touched, unless an earlier release has misread it."""
    index.place(paths)
    numbers = index.info_numbers(paths)
    shared: list[VideoInfo | str] = [*index.infos, ""]
    infos = list(map(shared.__getitem__, numbers.data))
    variable = np.array([*(info.variable_rate for info in index.infos), False])
    for row in variable[numbers].nonzero()[0].tolist():
        info = index.infos[numbers[row]]
        times = StoredTimes(paths[row], _NO_STAMP, info.timing, access)
        infos[row] = info._replace(load_times=times.load)
    if outdated := np.array([*index.outdated, False])[numbers].nonzero()[0].tolist():
        found, _ = _from_files([paths[row] for row in outdated], access)
        for row, anew in zip(outdated, found, strict=True):
            infos[row] = anew
    unknown = []
    for row in (numbers == MISSING).nonzero()[0].tolist():
        if cause := index.cause(paths[row]):
            infos[row] = f"{cause}, according to the index"
        else:
            unknown.append(paths[row])
    if unknown:
        raise VideoError(
            f'The index "{printable(index.name)}" lacks {len(unknown):,} of the {len(paths):,} '
            f'videos, such as "{printable(unknown[0])}". If it belongs to this collection, update '
            "it with `dali-lifecycle index VIDEOS --output FILE`."
        )
    for row in access.storage.forbidden(paths):
        infos[row] = NOT_ALLOWED
    return infos, [_NO_STAMP] * len(paths)


def _frame_range(
    info: VideoInfo, segment: tuple[float, float] | None, unit: str | None
) -> tuple[int, int]:
    """As in DALI's lists, a negative bound counts from the end, and an end of 0 is the end."""
    if segment is None:
        return 0, info.frames
    start, end = segment[0], segment[1] or math.inf
    if unit == "frames":
        bounds = [bound + info.frames if bound < 0 else bound for bound in (start, end)]
        return int(max(0, bounds[0])), int(min(info.frames, bounds[1]))
    times = info.times()
    duration = times[-1] + 1 / info.rate
    bounds = [(bound + duration if bound < 0 else bound) - TIME_TOLERANCE for bound in (start, end)]
    first, last = np.searchsorted(times, bounds)
    return int(first), int(last)


def describe_skipped(rows: Sequence[Row], entry: Skipped) -> str:
    where = rows[entry.row].where
    path = shortened(entry.path, 300)
    return printable(f'{where + ": " if where else ""}"{path}" {entry.cause}.')


def skipped_error(rows: Sequence[Row], skipped: Sequence[Skipped]) -> VideoError:
    lines = [f"{len(skipped)} of {len(rows)} videos cannot be read:"]
    lines += [f"  {describe_skipped(rows, entry)}" for entry in skipped[:CAUSES_SHOWN]]
    if len(skipped) > CAUSES_SHOWN:
        lines.append(f"  and {len(skipped) - CAUSES_SHOWN} more; `dali-lifecycle check` lists all.")
    if len(skipped) == len(rows):
        lines.append("Check the paths; relative ones start at root=, or else at the list.")
    else:
        lines.append("Mend or remove them, or pass skip_bad=True.")
    return VideoError("\n".join(lines))
