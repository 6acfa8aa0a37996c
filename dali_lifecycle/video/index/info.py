"""What is kept in memory of one video. Its size does not depend on the video's length."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TRANSPOSE, FLIP_X, FLIP_Y = 4, 2, 1
"""Bits of `orientation`, applied in this order to make a stored frame upright."""


class VideoInfo(NamedTuple):
    """Frames are numbered as FFmpeg shows them, from 0. All fields but the last are cached."""

    frames: int
    width: int
    height: int
    """As stored, before any rotation."""
    codec: str
    rate: float
    variable_rate: bool
    orientation: int
    colorspace: str
    full_range: bool
    bit_depth: int
    cpu_reason: str
    """Why no card's decoder may have this file; empty if one may."""
    references: int
    """An upper bound on the frames that a decoder keeps."""
    load_times: Callable[[], NDArray[np.float64]] | None = None
    """Reads the times of a video of variable rate from the cache."""

    @property
    def transposed(self) -> bool:
        return bool(self.orientation & TRANSPOSE)

    @property
    def upright_size(self) -> tuple[int, int]:
        """Height and width."""
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    def times(self) -> NDArray[np.float64]:
        """Seconds from frame 0 to each frame."""
        if self.load_times is not None:
            return self.load_times()
        return np.arange(self.frames, dtype=np.float64) / self.rate

    def times_of(self, frames: Sequence[int]) -> NDArray[np.float64]:
        if self.load_times is not None:
            return self.load_times()[list(frames)]
        return np.array(frames, np.float64) / self.rate

    def frames_at(self, times: Sequence[float]) -> list[int]:
        """The frame that is showing at each of these times, which must not be negative."""
        if self.load_times is not None:
            return (self.load_times().searchsorted(times, "right") - 1).tolist()  # type: ignore[no-any-return]
        return [min(int(time * self.rate), self.frames - 1) for time in times]


def count_kinds(infos: Iterable[VideoInfo]) -> Counter[VideoInfo]:
    """Videos that differ only in their length and timing are of one kind."""
    counts = Counter(info[1:4] + info[6:-1] for info in infos)
    return Counter(
        {VideoInfo._make((0, *k[:3], 0, False, *k[3:], None)): n for k, n in counts.items()}
    )


class Stamp(NamedTuple):
    """A file's cached facts are taken to hold while these do."""

    size: int
    changed_ns: int
