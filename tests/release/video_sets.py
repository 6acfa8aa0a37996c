"""A few VideoSets, and what they and their videos tell, as plain data."""

# ruff: noqa: C408  # Sets read as the arguments that they are.

from pathlib import Path

import dali_lifecycle as dl

from .recipes import BY_SECONDS, CARRIED, ROWS, TABLE

SETS = {
    "carried columns": dict(videos=TABLE, columns=dict(path="file", label="verb", **CARRIED)),
    "multi_label": dict(
        videos=TABLE[:3], columns=dict(path="file", label="tags"), multi_label=";",
        classes=["walk", "sit", "run", "jump"],
    ),
    "segments": dict(videos=BY_SECONDS, segments="seconds"),
    "skip_bad": dict(videos=[ROWS[0], ("missing.mp4", 1), ROWS[2]], skip_bad=True),
}  # fmt: skip


def describe(name):
    videos = dl.VideoSet(**SETS[name])
    return {
        "files": [Path(path).name for path in videos.files],
        "classes": videos.classes,
        "skipped": [[Path(path).name, row] for path, _, row in videos.skipped],
        "multi_label": videos.multi_label,
        "column_types": {key: kind.__name__ for key, kind in videos.column_types.items()},
        "videos": [_describe_video(video) for video in videos],
    }


def _describe_video(video):
    return [
        f"row {video.row}, {Path(video.path).name}, label {video.label}, {video.segment}",
        f"{video.frames} frames of {video.width}x{video.height}",
        f"{video.fps:.3f} fps, {video.seconds:.3f} s",
        video.columns,
    ]
