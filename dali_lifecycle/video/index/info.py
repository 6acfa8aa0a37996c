"""What the index knows of one video."""

import array
import bisect
import zlib
from collections.abc import Hashable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TRANSPOSE, FLIP_X, FLIP_Y = 4, 2, 1
"""Bits of `orientation`, applied in this order to make a stored frame upright."""


class VideoInfo(NamedTuple):
    """Frames are numbered as FFmpeg shows them, from 0. The fields are the cache's format."""

    frames: int
    width: int
    height: int
    """As stored, before any rotation."""
    codec: str
    rate: float
    orientation: int
    colorspace: str
    full_range: bool
    bit_depth: int
    stream: int
    origin: float
    """When frame 0 is shown, in the container's seconds."""
    seekable: bool
    """Timestamps identify frames. If not, frames are counted from the start."""
    slow_reason: str
    """Why DALI's GPU reader would get this file wrong on any card; empty if it would not."""
    reader_offset: int
    """The number that DALI's GPU reader gives to frame 0."""
    signature: int
    """Equal for files that one hardware decoder can take in turn."""
    references: int
    """An upper bound on the frames that a decoder keeps."""
    packed_keys: bytes
    """Numbers of the key frames, as native uint32."""
    packed_times: bytes
    """Seconds after `origin` of each frame, as deflated float64; empty at a constant rate."""

    @property
    def transposed(self) -> bool:
        return bool(self.orientation & TRANSPOSE)

    @property
    def variable_rate(self) -> bool:
        return bool(self.packed_times)

    @property
    def upright_size(self) -> tuple[int, int]:
        """Height and width."""
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    @property
    def format(self) -> Hashable:
        """One DALI reader takes only videos that agree in this.

        It keeps the first file's decoder, and garbles another size or a deeper reference buffer.
        """
        return (
            self.codec, self.width, self.height, self.bit_depth, self.signature,
            self.colorspace, self.full_range,
        )  # fmt: skip

    @property
    def longest_interval(self) -> int:
        """The most frames from one key frame to the next."""
        keys = [*array.array("I", self.packed_keys), self.frames]
        return max(later - key for key, later in pairwise(keys))

    def key_before(self, frame: int) -> int:
        """The last key frame at or before `frame`."""
        keys = memoryview(self.packed_keys).cast("I")
        return keys[bisect.bisect_right(keys, frame) - 1]

    def times(self) -> NDArray[np.float64]:
        """Seconds from frame 0 to each frame."""
        if self.packed_times:
            return np.frombuffer(zlib.decompress(self.packed_times), np.float64)
        return np.arange(self.frames, dtype=np.float64) / self.rate


class Stamp(NamedTuple):
    """A file is taken to be unchanged while these are."""

    size: int
    changed_ns: int
