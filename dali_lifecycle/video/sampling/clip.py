"""`Clip`, and its translation into what the engine decodes."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from ...errors import ConfigurationError
from ..index.video import Video
from ..scanning.container import MAX_SIDE
from ..scanning.info import TIME_TOLERANCE
from .pixels import FORMATS
from .plans import MAX_BATCH_FRAMES, ClipPlan, View, checked_interpolation

_BOX_TOLERANCE = 0.001


@dataclass(frozen=True, eq=False)
class Clip:
    """Describes pixels, and holds none. A `ClipSource` puts them in its place.

    Args:
        video: A `Video` of a `VideoSet`.
        frames: Frame numbers in the whole file, in any order and with repeats. Without `frames`
            and `times`, all frames of the video's segment.
        times: Instead, seconds from the first frame. Each takes the frame that is showing then.
        box: Top, left, height and width in the upright picture. Default: all of it.
        size: The height and width to which the box is stretched. Default: its own.
        hflip: Mirror the result.
        interpolation: "bilinear" or "bicubic", both antialiased, or "nearest" for masks.
        format: "rgb24"; "rgb48", uint16 over its full range; or "gray" (uint8) and "gray16"
            (uint16), one channel of the stored values, for masks and depth. Only "rgb24" has HDR
            mapped to ordinary tones, and gets the source's `dtype`, `mean`, `std` and `augment`.
    """

    video: Video
    frames: Any = None
    _: KW_ONLY
    times: Any = None
    box: Any = None
    size: Any = None
    hflip: bool = False
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    format: Literal["rgb24", "rgb48", "gray", "gray16"] = "rgb24"


def plan_clip(clip: Clip) -> ClipPlan:
    """Raises `ConfigurationError` with what is wrong."""
    video = clip.video
    if not isinstance(video, Video):
        raise ConfigurationError(f"a Clip needs a Video of a VideoSet, not {video!r}")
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
    view = View(
        top, left, top + height, left + width, size, bool(clip.hflip), cut_first=True,
        interpolation=checked_interpolation(clip.interpolation),
    )  # fmt: skip
    return ClipPlan(video, _frames(clip, video), view, _format(clip.format, video))


def _format(name: Any, video: Video) -> str:
    if not isinstance(name, str) or name not in FORMATS:
        raise ConfigurationError(f"format must be one of {tuple(FORMATS)}, not {name!r}")
    if name == "gray" and video.info.bit_depth > 8:
        raise ConfigurationError(
            f'its values have {video.info.bit_depth} bits, which format="gray" cannot hold. Pass '
            'format="gray16"'
        )
    return name


def _numbers(name: str, given: Any) -> list[Any]:
    try:
        if len(given) > MAX_BATCH_FRAMES:
            raise ConfigurationError(f"{name} is longer than the limit of {MAX_BATCH_FRAMES:,}")
        values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except (TypeError, ValueError, OverflowError) as error:
        if isinstance(error, ConfigurationError):
            raise
        values = np.empty(())
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not len(values):
        raise ConfigurationError(f"{name} must be a sequence of numbers, not {given!r:.80}")
    return values.tolist()  # type: ignore[no-any-return]


def _frames(clip: Clip, video: Video) -> list[int]:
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
        raise ConfigurationError(
            f"there is no frame {wrong[0]}: the video has the frames 0 to {count - 1}"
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
