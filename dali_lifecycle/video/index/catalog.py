"""A collection's readable videos, with their labels and segments."""

import math
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import VideoError, shortened
from ..manifest.folders import parts_of, public_name
from ..manifest.labels import assign_labels
from ..manifest.messages import printable
from ..manifest.options import ReadOptions, checked_options
from ..manifest.paths import looks_like_archive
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


def read_collection(
    videos: Any, storage: Storage, *, columns: Any, **arguments: Any
) -> tuple[Manifest, ReadOptions]:
    """From the arguments that name a collection to its rows. The rest go to `checked_options`."""
    first = public_name((parts_of(videos) or [""])[0])
    if isinstance(columns, Mapping) and looks_like_archive(first) and not os.path.isdir(first):
        columns = {"path": "path", **columns}  # A shard's row has only one video, as a rule.
    options = checked_options(storage, columns=columns, **arguments)
    return read_manifest(videos, options), options


class Catalog:
    """Columns with an entry for each row of a manifest.

    A `Video` is made when it is asked for, since millions of them would take seconds and gigabytes.
    """

    def __init__(
        self,
        manifest: Manifest,
        options: ReadOptions,
        index: Index,
        classes: Any = None,
        labels: str | None = None,
        folder_fps: float = FOLDER_FPS,
    ) -> None:
        self._labels, names = assign_labels(manifest.rows, classes, labels, options)
        self._index, self._carried = index, manifest.carried
        self._made: dict[int, Video] = {}
        """So that `is` and `id` tell videos apart."""
        self._bounds = array("q")
        """Each row's first frame and end, in turn. Empty if no row has a segment."""
        multi_label, given = bool(options.multi_label), classes is not None
        self.schema = Schema(names, multi_label, manifest.column_types, given)
        self.paths = manifest.rows.paths
        self.infos: list[Any] = index.facts(self.paths)
        """Each row's `VideoInfo`, or why it cannot be read."""
        for row, info in enumerate(self.infos):
            if not isinstance(info, str) and info.rate == NO_RATE:
                self.infos[row] = info._replace(rate=folder_fps)
        if any(manifest.rows.segments):
            self._place_segments(manifest.rows.segments, options.segments)
        self.skipped = skipped_rows(self.paths, self.infos)
        self.readable: Sequence[int] = range(len(self.paths))
        if self.skipped:
            self.readable = array("q", (n for n in self.readable if type(self.infos[n]) is not str))

    def video(self, row: int) -> Video:
        if video := self._made.get(row):
            return video
        path, label, info = self.paths[row], self._labels[row], self.infos[row]
        first, end = self._bounds[2 * row : 2 * row + 2] or (0, info.frames)
        cells = tuple([column[row] for column in self._carried])
        video = Video(row, path, label, info, first, end, cells, self.schema, self._index)
        return self._made.setdefault(row, video) if self._index.keeps_videos else video

    def _place_segments(self, segments: Iterable[Any], unit: str | None) -> None:
        for row, (info, segment) in enumerate(zip(self.infos, segments, strict=True)):
            first = end = 0
            if not isinstance(info, str):
                first, end = _frame_range(info, segment, unit)
                if first >= end:
                    cause = f"has {info.frames} frames, none of them in the segment {segment}"
                    self.infos[row] = cause
            self._bounds.extend((first, end) if first < end else (0, 0))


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


def skipped_rows(paths: Sequence[str], facts: Iterable[object]) -> list[Skipped]:
    """The rows that have a cause in place of their facts."""
    return [Skipped(paths[n], cause, n) for n, cause in enumerate(facts) if isinstance(cause, str)]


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
