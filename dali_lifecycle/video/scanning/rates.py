"""A video's frame rate, and whether its frames come at even steps."""

import av.container
import av.video
import numpy as np
from numpy.typing import NDArray

DRIFT = 0.45
"""How far, in frames, an even video may stray from the rate that its container states."""
_NO_TIMESTAMPS = 0x80
_DEFAULT_RATE = 25
_MILLISECOND = 0.001
_FINEST_TICK = 0.00025


def stated_rate(container: av.container.InputContainer, stream: av.video.VideoStream) -> float:
    kind = container.format.name
    if not container.format.flags & _NO_TIMESTAMPS and kind != "dv":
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
