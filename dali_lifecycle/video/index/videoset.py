"""`VideoSet`: a collection of videos, read and indexed."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from ...errors import ConfigurationError
from ..manifest.labels import assign_labels
from ..manifest.rows import read_rows
from .catalog import Skipped, open_videos, refusal
from .video import Video

log = logging.getLogger("dali_lifecycle")

PathLike = str | os.PathLike[str]


class VideoSet(Sequence[Video]):
    """The readable videos of a folder, list or table, as a sequence of `Video`."""

    def __init__(
        self,
        videos: Any,
        *,
        root: PathLike | None = None,
        classes: PathLike | Sequence[str] | None = None,
        labels: Literal["folder"] | None = None,
        segments: Literal["frames", "seconds"] | None = None,
        columns: Mapping[str, str | int] | None = None,
        multi_label: str | bool | None = None,
        encoding: str | None = None,
        skip_bad: bool = False,
    ) -> None:
        reading = {
            "root": root, "classes": classes, "labels": labels, "segments": segments,
            "columns": columns, "multi_label": multi_label, "encoding": encoding,
        }  # fmt: skip
        given = [f"{name}=" for name, value in reading.items() if value is not None]
        if isinstance(videos, VideoSet):
            if given:
                raise ConfigurationError(
                    f"videos has been read already, so {', '.join(given)} would have no effect. "
                    "Pass that to the VideoSet that reads the list."
                )
            vars(self).update(vars(videos))
            return
        if not (labels is None or (isinstance(labels, str) and labels == "folder")):
            raise ConfigurationError(
                'labels must be None or "folder". To give each video its own, pass videos as '
                "(path, label) pairs."
            )
        if segments not in (None, "frames", "seconds"):
            raise ConfigurationError(f'segments must be "frames" or "seconds", not {segments!r}.')
        if (columns, multi_label, encoding) != (None, None, None):
            raise ConfigurationError("columns=, multi_label= and encoding= are not read yet.")
        rows = read_rows(videos, root, segments)
        numbers, names = assign_labels(rows, classes, labels)
        readable, skipped = open_videos(rows, numbers, segments)
        if skipped and not (skip_bad and readable):
            raise refusal(rows, skipped)
        if skipped:
            log.warning("Skipping %d of %d videos; .skipped lists them.", len(skipped), len(rows))
        self._videos = readable
        self.files: list[str] = [row.path for row in rows]
        self.classes: list[str] = names
        self.skipped: list[Skipped] = skipped
        self.multi_label: bool = False
        self.column_types: dict[str, type] = {}

    def __len__(self) -> int:
        return len(self._videos)

    @overload
    def __getitem__(self, index: int) -> Video: ...
    @overload
    def __getitem__(self, index: slice) -> list[Video]: ...
    def __getitem__(self, index: int | slice) -> Video | list[Video]:
        return self._videos[index]

    def __iter__(self) -> Iterator[Video]:
        return iter(self._videos)

    def __repr__(self) -> str:
        return f"<VideoSet of {len(self)} videos in {len(self.classes)} classes>"
