"""How decoded frames lie in memory. It is NVDEC's way, so both routes give DALI the same bytes."""

import functools
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ..index.info import VideoInfo
from ..index.scan import PLANAR_420, colours_of

RGB = "rgb"
"""The colour space of frames whose three planes are green, blue and red."""
_QUICK_BYTES = 2**19
"""Copying so much takes less time than handing over the GIL, as NumPy would."""
_ACCURATE_BILINEAR = 0x40002


class FrameFormat(NamedTuple):
    """A plane of luma, then one in which the two chroma samples alternate. All have 8 bits."""

    height: int
    width: int
    chroma_step: int
    """2 where chroma has half the height and width, else 1."""
    colorspace: str
    full_range: bool
    truncated: bool
    """The samples are the upper 8 of 10 bits."""

    @classmethod
    def of(cls, info: VideoInfo) -> "FrameFormat":
        """For a video of 4:2:0."""
        return cls(info.height, info.width, 2, info.colorspace, info.full_range, info.bit_depth > 8)

    @property
    def pitch(self) -> int:
        return self.width + self.width % 2

    @property
    def chroma_size(self) -> tuple[int, int]:
        return -(-self.height // self.chroma_step), self.pitch // self.chroma_step

    @property
    def luma_bytes(self) -> int:
        """A whole number of chroma's rows too."""
        return self.pitch * (self.height + self.height % 2 * (self.chroma_step == 1))

    @property
    @functools.lru_cache(1024)  # noqa: B019
    def nbytes(self) -> int:
        rows, columns = self.chroma_size
        return self.luma_bytes + 2 * rows * columns


def format_bound(info: VideoInfo) -> FrameFormat:
    """The largest format in which a video's frames may come."""
    return FrameFormat.of(info)._replace(chroma_step=1 if info.cpu_reason else 2)


def planar(
    frame: av.VideoFrame, info: VideoInfo, reformatter: VideoReformatter
) -> tuple[av.VideoFrame, FrameFormat]:
    """A frame of FFmpeg's as three planes. One of another size is scaled to the video's first."""
    if not info.cpu_reason:
        return frame, FrameFormat.of(info)
    size, pixels = (info.height, info.width), frame.format
    if pixels.name in PLANAR_420 and (frame.height, frame.width) == size:
        return frame, FrameFormat(*size, 2, *colours_of(frame), pixels.name.endswith("10le"))
    is_rgb = pixels.is_rgb or pixels.has_palette or len(pixels.components) < 3
    colours = (RGB, True) if is_rgb else colours_of(frame)
    if not is_rgb:
        frame.colorspace = 2  # The scaler refuses some matrices, even where it applies none.
    levels = "JPEG" if colours[1] else "MPEG"
    converted = reformatter.reformat(
        frame, info.width, info.height, "gbrp" if is_rgb else "yuv444p",
        interpolation=_ACCURATE_BILINEAR, dst_color_range=levels, threads=1,
        src_color_range=frame.color_range if is_rgb else levels,
    )  # fmt: skip
    return converted, FrameFormat(*size, 1, *colours, False)


class HostFrames:
    """Frames of one format, collected in host memory. Its buffers are used again and again."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.format = FrameFormat(0, 0, 1, RGB, True, False)
        self._frames = self._chroma = np.empty(0, np.uint8)

    def begin(self, form: FrameFormat, capacity: int) -> None:
        self.numbers, self.format = [], form
        if len(self._frames) < capacity * form.nbytes:
            self._frames, self._chroma = np.empty((2, capacity * form.nbytes), np.uint8)

    def add(self, number: int, frame: av.VideoFrame) -> None:
        form, place = self.format, len(self.numbers)
        rows, columns = form.chroma_size
        luma, *chroma = frame.planes
        _copy_plane(luma, form, self._frames[place * form.nbytes :], form.pitch)
        for count, plane in enumerate(chroma, 2 * place):
            _copy_plane(plane, form, self._chroma[count * rows * columns :], columns)
        self.numbers.append(number)

    def finish(self) -> NDArray[np.uint8]:
        """The frames' bytes. Chroma is interleaved for all at once, to spare the GIL."""
        form, count = self.format, len(self.numbers)
        frames = self._frames[: count * form.nbytes].reshape(count, -1)
        chroma = self._chroma[: count * (form.nbytes - form.luma_bytes)].reshape(count, 2, -1)
        for plane in (0, 1):
            frames[:, form.luma_bytes + plane :: 2] = chroma[:, plane]
        return frames


def _copy_plane(plane: Any, form: FrameFormat, target: NDArray[np.uint8], pitch: int) -> None:
    size = plane.height * pitch
    if plane.buffer_size == size <= _QUICK_BYTES and not form.truncated:
        target.data[:size] = plane
        return
    samples: Any = np.frombuffer(plane, np.uint16 if form.truncated else np.uint8)
    samples = samples.reshape(plane.height, -1)[:, : plane.width]
    target[:size].reshape(-1, pitch)[:, : plane.width] = samples >> 2 if form.truncated else samples
