"""One readable video of a collection."""

import copy
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._core.arguments import whole_number
from ...errors import ConfigurationError, VideoError
from ..manifest.messages import printable
from ..scanning.info import VideoInfo
from ..scanning.packets import KEY
from ..storage import Unreadable
from .index import Index, PacketTables, Ticket
from .migration import with_sound


class Schema(NamedTuple):
    """What the videos of one collection have in common."""

    classes: list[str]
    multi_label: bool
    column_types: dict[str, type]
    classes_given: bool = False


@dataclass(frozen=True, slots=True, repr=False)
class Video:
    """From `open_video`, or a row of a `VideoSet`, which may be a segment. It holds no pixels.

    Attributes:
        row: Its place in the set's `files`. A batch's `index` is this number.
        path: The file's absolute path, or its URL without any password and query.
        label: Its class number, or -1 if it has none. With `multi_label`, a tuple of numbers.
    """

    row: int
    path: str
    label: int | tuple[int, ...]
    # The rest is for the package's own use.
    info: VideoInfo = field(hash=False)
    first: int
    end: int
    """Clips come from the frames `first` to `end`, the latter excluded."""
    cells: tuple[Any, ...] = field(hash=False)
    """The carried values, in the order of the schema's `column_types`."""
    schema: Schema = field(compare=False)
    index: Index = field(compare=False)
    table: bytes = field(default=b"", compare=False)
    """Its packed table of packets, if `open_video` had that at hand."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A sample takes its videos to the main process, so the index stays behind."""
        info, times = self.info._replace(load_times=None), self.info.load_times
        own = self.row, self.path, self.label, info, self.first, self.end, self.cells, self.schema
        ticket = self.index.ticket(self.path)
        return _unpickled, (own, ticket, self.table, getattr(times, "packed", None))

    @property
    def frames(self) -> int:
        """The number of frames in the whole file."""
        return self.info.frames

    @property
    def fps(self) -> float:
        """Frames a second; their average, if the rate varies."""
        return self.info.rate

    @property
    def seconds(self) -> float:
        """How long the whole file plays."""
        if self.info.variable_rate:
            return float(self.info.times()[-1]) + 1 / self.info.rate
        return self.info.frames / self.info.rate

    @property
    def has_audio(self) -> bool:
        """Whether the file has a sound track. Without one, an `Audio` of it is silence."""
        if self.info.has_audio is None:
            return bool(with_sound(self.index.storage.locate(self.path), self.info).has_audio)
        return self.info.has_audio

    @property
    def key_frames(self) -> list[int]:
        """The numbers of the frames at which decoding can start, in the whole file."""
        try:
            with closing(PacketTables()) as tables:
                table = tables.stored(self)
                table = table or tables.current(self, self.index.storage.locate(self.path), None)
        except Unreadable as error:
            raise VideoError(printable(f'"{self.path}" {error}.')) from None
        if table.facts.needs_counting:
            return [0]
        is_key = np.asarray(table.flags)[np.asarray(table.of_frame)] & KEY
        is_key[0] = True  # An edit list may hide the key frame from which it is decoded.
        return is_key.nonzero()[0].tolist()  # type: ignore[no-any-return]

    def time_of(self, frame: int) -> float:
        """The seconds from the first frame to this one, as `Audio` and `Clip(times=)` count them.

        Args:
            frame: Its number in the whole file.

        Returns:
            The frame's own time, also where the rate varies.

        Raises:
            ConfigurationError: The video has no such frame.
        """
        if not 0 <= (number := whole_number("frame", frame)) < self.frames:
            raise ConfigurationError(
                f"There is no frame {number}: the video has the frames 0 to {self.frames - 1}."
            )
        return float(self.info.times_of([number])[0])

    @property
    def height(self) -> int:
        """The height of the upright picture, in pixels."""
        return self.info.upright_size[0]

    @property
    def width(self) -> int:
        """The width of the upright picture, in pixels."""
        return self.info.upright_size[1]

    @property
    def segment(self) -> range:
        """The frames from the row's start to its end, or all frames if it gives none."""
        return range(self.first, self.end)

    @property
    def columns(self) -> dict[str, Any]:
        """The row's value for each carried key of `columns=`. Changing them changes nothing."""
        return {
            key: copy.deepcopy(cell) if isinstance(cell, list | dict) else cell
            for key, cell in zip(self.schema.column_types, self.cells, strict=True)
        }

    def __repr__(self) -> str:
        whole = len(self.segment) == self.frames
        frames = f"{self.frames} frames" if whole else f"frames {self.first} to {self.end}"
        return f"<Video {self.row}: {self.path!r}, {self.width}x{self.height}, {frames}>"


def _unpickled(own: tuple[Any, ...], ticket: Ticket, table: bytes, times: bytes | None) -> Video:
    row, path, label, info, first, end, cells, schema = own
    index = ticket.redeem()
    if times is not None:
        info = index.with_times(path, info, times)
    return Video(row, path, label, info, first, end, cells, schema, index, table)
