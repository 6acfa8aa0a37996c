"""When a video's frames are shown, its frame rate, and whether they come at even steps."""

import av
import numpy as np
from numpy.typing import NDArray

from .container import kind_of

_DRIFT = 0.45
"""How far, in frames, an even video may stray from the rate that its container states."""
_NO_TIMESTAMPS = 0x80
_DEFAULT_RATE = 25
_MILLISECOND = 0.001
_FINEST_TICK = 0.00025


def frame_times(
    stream: av.VideoStream, stamps: list[int], frames: int, packets: int
) -> tuple[NDArray[np.float64], float, bool]:
    """From the shown packets' PTS: the frames' seconds, the rate, and whether it is even."""
    kind, rate = kind_of(stream), _stated_rate(stream)
    stamps = sorted(stamps) if kind in ("mov", "matroska") else stamps
    if kind in ("h264", "hevc"):  # Any stamps in a raw stream are FFmpeg's own invention.
        stamps = []
    seconds = np.array(stamps, np.float64) * float(stream.time_base or 1)
    if len(seconds) != frames or not np.all(np.diff(seconds) > 0):
        return (seconds[0] if stamps else 0) + np.arange(frames, dtype=float) / rate, rate, True
    # Where no index states when the first frame is shown, the grid starts at time 0.
    indexed = kind == "mov" and stream.frames >= packets
    grid = float(seconds[0]) if indexed else round(seconds[0] * rate) / rate
    near = np.all(np.abs((seconds - grid) * rate - np.arange(frames)) < _DRIFT)
    even = even_rate(seconds, rate, stream) if near else 0
    return seconds, even or rate, bool(even)


def _stated_rate(stream: av.VideoStream) -> float:
    kind = kind_of(stream)
    if not stream.container.format.flags & _NO_TIMESTAMPS and kind != "dv":
        return float(stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
    # A raw stream has no container, so FFmpeg makes up its average, and guesses that for a fast
    # stream. For H.264 and MPEG-2, its base rate may be that of the fields.
    rate = stream.codec_context.framerate if kind in ("h264", "mpegvideo") else stream.base_rate
    # An encoder that was given no rate states its clock's, such as 1000 or 90000.
    return float(rate if rate and rate < 1000 else _DEFAULT_RATE)


def even_rate(seconds: NDArray[np.float64], rate: float, stream: av.video.VideoStream) -> float:
    """The constant rate that explains these times, or 0 if none does.

    Rounding alone may move a time: to the container's tick, and before that to the millisecond,
    if the video was copied from a container such as Matroska. A stated `rate` can be slightly off,
    since it is often the number of frames over a rounded duration.
    """
    numbers = np.arange(len(seconds))
    rounding = _MILLISECOND + max(float(stream.time_base or 0), _FINEST_TICK) - 1e-9
    for candidate in (rate, float(stream.guessed_rate or rate)):
        if np.ptp(seconds - numbers / candidate) < rounding:
            return candidate
    step = float(np.polyfit(numbers, seconds, 1)[0])
    return 1 / step if np.ptp(seconds - numbers * step) < rounding else 0
