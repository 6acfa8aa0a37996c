"""A collection's readable videos, with their labels and segments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import VideoError, shortened
from ..manifest.labels import Label
from ..manifest.messages import printable
from ..manifest.read import Manifest
from ..manifest.row import Row
from .build import build_index
from .info import NO_RATE, TIME_TOLERANCE, VideoInfo
from .video import Schema, Video

CAUSES_SHOWN = 5
FOLDER_FPS = 30


class Skipped(NamedTuple):
    """A video that was left out."""

    path: str
    cause: str
    row: int
    """Its place in `files`."""


def open_videos(
    manifest: Manifest,
    labels: Sequence[Label],
    schema: Schema,
    segments: str | None,
    folder_fps: float = FOLDER_FPS,
) -> tuple[list[Video], list[Skipped]]:
    index = build_index(row.path for row in manifest.rows)
    videos, skipped = [], []
    for number, (row, label) in enumerate(zip(manifest.rows, labels, strict=True)):
        path = row.path
        if path in index.causes:
            skipped.append(Skipped(path, index.causes[path], number))
            continue
        info, stamp = index.infos[path], index.stamps[path]
        if info.rate == NO_RATE:
            info = info._replace(rate=folder_fps)
        first, end = _frame_range(info, row.segment, segments)
        if first < end:
            cells = tuple([column[number] for column in manifest.carried])
            videos.append(Video(number, path, label, info, stamp, first, end, cells, schema))
        else:
            cause = f"has {info.frames} frames, none of them in the segment {row.segment}"
            skipped.append(Skipped(path, cause, number))
    return videos, skipped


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
