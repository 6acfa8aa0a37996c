"""A collection's readable videos, with their labels and segments."""

import math
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np

from ...errors import VideoError, shortened
from ..manifest.labels import Label
from ..manifest.messages import printable
from ..manifest.options import ReadOptions
from ..manifest.paths import looks_like_archive
from ..manifest.patterns import parts_of, public_name
from ..manifest.read import Manifest, read_manifest
from ..manifest.row import Row
from ..scanning.info import NO_RATE, TIME_TOLERANCE, VideoInfo
from ..storage import Storage
from .index import Index
from .video import Schema, Video

CAUSES_SHOWN = 5
FOLDER_FPS = 30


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
    bounds: Sequence[int]
    """Each row's first frame and end, in turn. Empty if no row has a segment."""
    carried: Sequence[Sequence[Any]]
    schema: Schema
    source: Index
    _made: dict[int, Video] = field(default_factory=dict)
    """So that `is` and `id` tell videos apart."""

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
        if video := self._made.get(row):
            return video
        info = self.infos[row]
        first, end = self.bounds[2 * row : 2 * row + 2] or (0, info.frames)
        cells = tuple([column[row] for column in self.carried])
        path, label = self.paths[row], self.labels[row]
        video = Video(row, path, label, info, first, end, cells, self.schema, self.source)
        return self._made.setdefault(row, video) if self.source.keeps_videos else video


def read_collection(
    videos: Any, storage: Storage, *, columns: Any, **arguments: Any
) -> tuple[Manifest, ReadOptions]:
    """From the arguments that name a collection to its rows. See `ReadOptions.of` for the rest."""
    first = public_name((parts_of(videos) or [""])[0])
    if isinstance(columns, Mapping) and looks_like_archive(first) and not os.path.isdir(first):
        columns = {"path": "path", **columns}  # A shard's row has only one video, as a rule.
    options = ReadOptions.of(columns=columns, storage=storage, **arguments)
    return read_manifest(videos, options), options


def open_videos(
    manifest: Manifest,
    labels: Sequence[Label],
    schema: Schema,
    segments: str | None,
    index: Index,
    folder_fps: float = FOLDER_FPS,
) -> tuple[Videos, list[Skipped]]:
    paths, bounds = manifest.rows.paths, array("q")
    infos = index.facts(paths)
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
    return Videos(rows, paths, labels, infos, bounds, manifest.carried, schema, index), skipped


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
