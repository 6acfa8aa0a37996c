"""What a `Clip` or an `Audio` asks for, and the checks that turn that into plans for the engine."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch

from ..._core.arguments import one_of, whole_number
from ...errors import ConfigurationError
from ..index.video import Video
from ..manifest.messages import printable
from ..scanning.container import MAX_SIDE
from ..scanning.info import TIME_TOLERANCE
from .pixels import FORMATS
from .plans import (
    INTERPOLATIONS,
    MAX_BATCH_FRAMES,
    AudioPlan,
    AudioStack,
    ClipPlan,
    ClipStack,
    View,
    check_batch_size,
)

RATES = range(1000, 384_001)
MAX_CHANNELS = 8
MAX_VALUES = 2**28
"""The most that an `Audio` holds. That is over four hours of one channel at 16 kHz."""
MAX_SECONDS = 10**9
_BOX_TOLERANCE = 0.001
_FORMAT_NAMES = tuple(FORMATS)
_OR_ELSE = "keep them apart with bucket=, or join them with a collate= of your own"


class _Spec:
    def __post_init__(self) -> None:
        """It is read later, and by then the caller may have reused a list or an array."""
        for name, value in (fields := vars(self)).items():
            if isinstance(value, list | np.ndarray):
                fields[name] = value.copy()
            elif isinstance(value, torch.Tensor):
                fields[name] = value.clone()


@dataclass(frozen=True, eq=False)
class ClipSpec(_Spec):
    """The fields of a `Clip`, which explains them."""

    video: Video
    frames: Any = None
    _: KW_ONLY
    times: Any = None
    box: Any = None
    size: Any = None
    hflip: bool = False
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    format: Literal["rgb24", "rgb48", "gray", "gray16"] = "rgb24"


@dataclass(frozen=True, eq=False)
class AudioSpec(_Spec):
    """The fields of an `Audio`, which explains them."""

    video: Video
    start: float
    seconds: float
    _: KW_ONLY
    rate: int = 16000
    channels: int = 1


def stack_clips(clips: Sequence[ClipSpec], itemsize: int) -> ClipStack:
    """Its errors, like all of this file's, end a sentence that the recipe begins."""
    plans = [_planned(_plan_clip, "a Clip", clip) for clip in clips]
    shapes = {(len(plan.frames), *plan.view.size): plan.video for plan in plans}
    if len(shapes) > 1:
        first, second = (
            f'{frames} frames of {width}x{height} from "{printable(video.path)}"'
            for (frames, height, width), video in list(shapes.items())[:2]
        )
        raise ConfigurationError(
            f"one has {first}, and the other {second}. Give them one size= and one length, "
            f"{_OR_ELSE}"
        )
    if len(formats := sorted({plan.format for plan in plans})) > 1:
        raise ConfigurationError("one has the format {}, and the other {}".format(*formats))
    check_batch_size(len(plans), len(plans[0].frames), plans[0].view.size, itemsize)
    return ClipStack(plans)


def stack_audio(audios: Sequence[AudioSpec]) -> AudioStack:
    plans = [_planned(_plan_audio, "an Audio", audio) for audio in audios]
    if len(shapes := list({(plan.channels, plan.length): None for plan in plans})) > 1:
        raise ConfigurationError(
            f"one has sound of the shape {shapes[0]}, and the other of {shapes[1]}. Give them the "
            f"same seconds, rate and channels, {_OR_ELSE}"
        )
    return AudioStack(plans)


def _planned(plan: Callable[[Any], Any], noun: str, wanted: ClipSpec | AudioSpec) -> Any:
    if not isinstance(video := wanted.video, Video):
        raise ConfigurationError(
            f"{noun} needs a Video of a VideoSet or from open_video, not {video!r:.200}"
        )
    try:
        return plan(wanted)
    except ConfigurationError as error:
        raise ConfigurationError(f'in {noun} of "{printable(video.path)}", {error}') from None


def _plan_clip(clip: ClipSpec) -> ClipPlan:
    video = clip.video
    top, left, height, width = _box(clip.box, video)
    size = max(1, round(height)), max(1, round(width))
    if clip.size is not None:
        sides = _numbers("size", [clip.size] * 2 if np.ndim(clip.size) == 0 else clip.size)
        if len(sides) != 2 or not all(1 <= side <= MAX_SIDE and side % 1 == 0 for side in sides):
            raise ConfigurationError(
                f"size={clip.size!r} must be (height, width), whole numbers from 1 to {MAX_SIDE}"
            )
        size = int(sides[0]), int(sides[1])
    if isinstance(flip := clip.hflip, float | np.floating | str):
        raise ConfigurationError(f"hflip={flip!r} must be True or False, as rng.random() < 0.5 is")
    interpolation = one_of("interpolation", clip.interpolation, INTERPOLATIONS)
    if one_of("format", clip.format, _FORMAT_NAMES) == "gray" and video.info.bit_depth > 8:
        raise ConfigurationError(
            f'its values have {video.info.bit_depth} bits, which format="gray" cannot hold. Pass '
            'format="gray16"'
        )
    view = View(top, left, top + height, left + width, size, bool(flip), True, interpolation)
    return ClipPlan(video, _frames(clip, video), view, clip.format)


def _frames(clip: ClipSpec, video: Video) -> list[int]:
    if clip.times is not None:
        if clip.frames is not None:
            raise ConfigurationError("a Clip takes frames or times, not both")
        times, end = _numbers("times", clip.times), video.seconds
        if outside := [time for time in times if not -TIME_TOLERANCE <= time < end]:
            raise ConfigurationError(
                f"the time {outside[0]:g} s is outside the video, which plays for {end:g} s"
            )
        return video.info.frames_at([time + TIME_TOLERANCE for time in times])
    frames = _numbers("frames", video.segment if clip.frames is None else clip.frames)
    count = video.frames
    if wrong := [frame for frame in frames if not 0 <= frame < count or frame % 1]:
        hint = ". Round the numbers, or pass seconds as times=" if wrong[0] % 1 else ""
        raise ConfigurationError(
            f"there is no frame {wrong[0]}: the video has the frames 0 to {count - 1}{hint}"
        )
    return list(map(int, frames))


def _box(given: Any, video: Video) -> tuple[float, float, float, float]:
    full = video.info.upright_size
    if given is None:
        return 0, 0, *full
    box = _numbers("box", given)
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ConfigurationError(f"box={given!r} must be (top, left, height, width)")
    top, left, height, width = box
    beyond = max(top + height - full[0], left + width - full[1], -top, -left)
    if min(height, width) < 1 or beyond > _BOX_TOLERANCE:
        raise ConfigurationError(
            f"box={tuple(box)}, as (top, left, height, width), is empty or outside the picture, "
            f"which is {full[0]} high and {full[1]} wide"
        )
    return top, left, height, width


def _numbers(name: str, given: Any) -> list[Any]:
    try:
        length = len(given)
        if length <= MAX_BATCH_FRAMES:
            values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except (TypeError, ValueError, OverflowError):
        length = 0
    if length > MAX_BATCH_FRAMES:
        raise ConfigurationError(f"{name} is longer than the limit of {MAX_BATCH_FRAMES:,}")
    if not length or values.ndim != 1 or values.dtype.kind not in "iuf":
        raise ConfigurationError(f"{name} must be a sequence of numbers, not {given!r:.80}")
    return values.tolist()  # type: ignore[no-any-return]


def _plan_audio(audio: AudioSpec) -> AudioPlan:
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
    if not (is_number and abs(value) <= MAX_SECONDS):
        raise ConfigurationError(
            f"{name} must be a number of seconds, up to {MAX_SECONDS:,}, not {given!r:.80}"
        )
    return float(value)
