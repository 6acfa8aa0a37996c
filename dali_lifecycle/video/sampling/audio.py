"""`Audio`, and its translation into what the engine decodes."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..index.video import Video
from ..manifest.messages import printable
from .plans import AudioPlan, AudioStack

RATES = range(1000, 384_001)
MAX_CHANNELS = 8
MAX_VALUES = 2**28
"""Of one `Audio`. That is over four hours of one channel at 16 kHz."""
MAX_START = 10**9


@dataclass(frozen=True, eq=False)
class Audio:
    """Describes a stretch of a video's sound. A `ClipSource` puts the sound in its place.

    That is float32, of the shape (channels, round(seconds * rate)). It is silent where the file
    has no sound: before its start, after its end, and throughout unless `video.has_audio`.

    Args:
        video: A `Video` of a `VideoSet`.
        start: Seconds from the first frame of the whole file, as `Video.time_of` gives them.
        seconds: The length.
        rate: Samples a second, from 1,000 to 384,000.
        channels: From 1 to 8. The file's own are mixed to these as FFmpeg mixes floats, which
            keeps their power: one channel is 0.707 times the sum of two, and may pass 1.
    """

    video: Video
    start: float
    seconds: float
    _: KW_ONLY
    rate: int = 16000
    channels: int = 1


def stack_audio(audios: Sequence[Audio]) -> AudioStack:
    """Raises `ConfigurationError` with what is wrong."""
    plans = []
    for audio in audios:
        if not isinstance(video := audio.video, Video):
            raise ConfigurationError(f"an Audio needs a Video of a VideoSet, not {video!r:.200}")
        try:
            plans.append(_plan(audio))
        except ConfigurationError as error:
            raise ConfigurationError(f'in an Audio of "{printable(video.path)}", {error}') from None
    if len(shapes := list({(plan.channels, plan.length): None for plan in plans})) > 1:
        raise ConfigurationError(
            f"one has sound of the shape {shapes[0]}, and the other of {shapes[1]}. Give them the "
            "same seconds, rate and channels, keep them apart with bucket=, or join them with a "
            "collate= of your own"
        )
    return AudioStack(plans)


def _plan(audio: Audio) -> AudioPlan:
    start, seconds = _seconds("start", audio.start), _seconds("seconds", audio.seconds)
    rate, channels = whole_number("rate", audio.rate), whole_number("channels", audio.channels)
    if rate not in RATES:
        raise ConfigurationError(f"rate={rate} must be from {RATES[0]:,} to {RATES[-1]:,}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise ConfigurationError(f"channels={channels} must be from 1 to {MAX_CHANNELS}")
    if not 1 <= (length := round(seconds * rate)) <= MAX_VALUES // channels:
        raise ConfigurationError(
            f"seconds={seconds:g} gives {length:,} samples, and must give from 1 to the limit of "
            f"{MAX_VALUES // channels:,}"
        )
    return AudioPlan(audio.video, start, length, rate, channels)


def _seconds(name: str, given: Any) -> float:
    value: Any = given.tolist() if isinstance(given, torch.Tensor | np.ndarray) else given
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) <= MAX_START):
        raise ConfigurationError(
            f"{name} must be a number of seconds, up to {MAX_START:,}, not {given!r:.80}"
        )
    return float(value)
