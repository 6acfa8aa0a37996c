"""What is kept in memory of one video. Its size does not depend on the video's length."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..storage import Unreadable

TRANSPOSE, FLIP_X, FLIP_Y = 4, 2, 1
"""Bits of `orientation`, applied in this order to make a stored frame upright."""
TIME_TOLERANCE = 0.00075
"""Seconds. Containers and tables both round times to the millisecond."""
NO_RATE = 0.0
"""The `rate` that is stored for images. A collection gives them its `folder_fps`."""
DAMAGE = "signs of damage"
"""The `cpu_reason` of a file that the scan or `check --decode` found damaged."""


class VideoInfo(NamedTuple):
    """Frames are numbered as FFmpeg shows them, from 0. All fields but the last are cached."""

    frames: int
    width: int
    height: int
    """As stored, before any rotation."""
    codec: str
    rate: float
    timing: int
    """A checksum of the frames' times; 0 at a constant rate."""
    orientation: int
    colorspace: str
    full_range: bool
    bit_depth: int
    cpu_reason: str
    """Why the CPU must decode this file; empty if NVDEC decodes it exactly as FFmpeg does."""
    references: int
    """An upper bound on the frames that a decoder keeps."""
    missing_frames: int = 0
    """The packets that gave no picture. A mended copy of the file may have so many more frames."""
    has_audio: bool | None = None
    """None in an older index's entry for a file that did not open when it was taken over."""
    load_times: Callable[[], NDArray[np.float64]] | None = None
    """Reads the times of a video of variable rate from the cache. It may raise `Unreadable`."""

    @property
    def variable_rate(self) -> bool:
        return self.timing != 0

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
            # If the file has gone or changed, reading its frames will report that.
            with suppress(Unreadable):
                return self.load_times()
        return np.arange(self.frames, dtype=np.float64) / self.rate

    def times_of(self, frames: Sequence[int]) -> NDArray[np.float64]:
        if self.load_times is not None:
            return self.times()[list(frames)]
        return np.array(frames, np.float64) / self.rate

    def frames_at(self, times: Sequence[float]) -> list[int]:
        """The frame that is showing at each of these times, which must not be negative."""
        if self.load_times is not None:
            return (self.times().searchsorted(times, "right") - 1).tolist()  # type: ignore[no-any-return]
        return [min(int(time * self.rate), self.frames - 1) for time in times]


def can_stand_in(now: VideoInfo, planned: VideoInfo) -> bool:
    """Whether a file as it is `now` may serve the clips that were planned for it earlier."""
    if now == planned:
        return True
    shape = planned.width, planned.height, planned.orientation
    if (now.width, now.height, now.orientation) != shape:
        return False
    if not 0 <= now.frames - planned.frames <= planned.missing_frames:
        return False
    if now.rate == NO_RATE:
        return True
    same_times = now.timing == planned.timing and math.isclose(now.rate, planned.rate, rel_tol=1e-3)
    # The frames that a damaged file lacks also leave gaps in its times.
    return same_times or planned.cpu_reason == DAMAGE or now.frames > planned.frames


def timing_of(times: NDArray[np.float64]) -> int:
    """A checksum of uneven times. It is never 0, which stands for a constant rate."""
    return zlib.crc32(np.round(times * 1000).astype("<i8").tobytes()) | 1


def count_kinds(infos: Iterable[VideoInfo]) -> Counter[VideoInfo]:
    """Videos that differ only in their length, timing and sound are of one kind."""
    counts = Counter(info[1:4] + info[6:12] for info in infos)
    return Counter(
        {VideoInfo._make((0, *k[:3], 0, 0, *k[3:], 0, None, None)): n for k, n in counts.items()}
    )


class Stamp(NamedTuple):
    """A file is scanned again when its size or its time of change differs from the index's."""

    size: int
    changed_ns: int
