"""What a source asks the engine for, as plain data, and the `Recipe` that makes it."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...errors import ConfigurationError
from ..index.video import Video
from ..manifest.paths import shared_folder
from ..scanning.info import VideoInfo

Size = tuple[int, int]
"""Height and width."""

INTERPOLATIONS = ("bilinear", "bicubic", "nearest")
"""In the order of `Interpolation` in the core."""
MAX_BATCH_BYTES = 128 * 2**30
MAX_BATCH_FRAMES = 2**24


class View(NamedTuple):
    """A box in the upright picture, stretched to `size` and then perhaps mirrored."""

    top: float
    left: float
    bottom: float
    right: float
    size: Size
    mirrored: bool
    cut_first: bool = False
    """The resize sees nothing beyond the box. If not, it is as if the crop came after it."""
    interpolation: str = "bilinear"


class ClipPlan(NamedTuple):
    video: Video
    frames: Sequence[int]
    view: View
    format: str = "rgb24"

    @property
    def pixels(self) -> int:
        return len(self.frames) * self.view.size[0] * self.view.size[1]


@dataclass(eq=False)
class ClipStack:
    """Clips of one shape, one for each sample, that become one tensor."""

    clips: list[ClipPlan]
    first_row: int = 0
    """Where samples differ in shape, each has a stack of its own, and this says which."""


class AudioPlan(NamedTuple):
    video: Video
    start: float
    length: int
    """In samples."""
    rate: int
    channels: int


@dataclass(eq=False)
class AudioStack:
    """Sounds of one shape, as a `ClipStack` holds clips."""

    sounds: list[AudioPlan]
    first_row: int = 0


class Draw(NamedTuple):
    """One row of a batch, as the epoch's order chose it."""

    place: int
    """In the epoch, over all ranks."""
    item: int
    """The sample's number or, with weights, the number of the weight that was drawn."""
    valid: bool
    repeat: int = 0
    """Tells an item's draws apart, where an `epoch_size` brings it twice in one epoch."""


class BatchPlan(NamedTuple):
    content: Any
    """The batch, with a `ClipStack` in the place of each video tensor. `valid` comes later.

    For a user's `collate`, it is the list of samples, and each clip has a stack of its own.
    """
    stacks: list[ClipStack]
    valid: list[bool]
    sounds: Sequence[AudioStack] = ()
    replan: "Callable[[int, Mapping[int, int]], BatchPlan] | None" = None
    """For the reader, which has no `valid`: it gives the plan with other clips in the rows that
    failed. It takes the batch's seed, and how often each of those rows has failed."""
    stacked: bool = True
    """If not, `content` is the list of samples."""
    failed: Sequence[tuple[int, str]] = ()
    """The rows whose samples could not be made, and why. Each holds a copy of another sample."""


class Workload(NamedTuple):
    """What an epoch will ask for, as far as buffers must be planned for it."""

    kinds: Counter[VideoInfo]
    sample_pixels: int
    clip_frames: int
    """The different frames that a sample takes from one video."""
    in_order: bool
    """Neighbouring samples come from the same video."""
    other_bytes: int = 0
    """What a sample holds besides its `sample_pixels`, which are those in "rgb24"."""


class Recipe(Protocol):
    """Says what each sample holds. The two sources and the reader differ only in this."""

    def fingerprint(self) -> str:
        """A digest of the samples in their order, which moving the files does not change."""

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        """`draws` are some of epoch 0's, to try. `seed` is None until a manager has one."""

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        """The batch of these draws. It depends on nothing but its arguments."""


def check_batch_size(clips: int, frames: int, size: Size, itemsize: int) -> None:
    nbytes = clips * frames * size[0] * size[1] * 3 * itemsize
    if nbytes > MAX_BATCH_BYTES or clips * frames > MAX_BATCH_FRAMES:
        raise ConfigurationError(
            f"A batch of {clips:,} clips of {frames:,} frames of {size[1]}x{size[0]} would take "
            f"{nbytes / 2**30:,.1f} GiB. The limits are {MAX_BATCH_BYTES // 2**30} GiB and "
            f"{MAX_BATCH_FRAMES:,} frames: lower frames, batch_size or the size."
        )


def digest_of(items: Sequence[Any]) -> str:
    """A digest of videos, numbers and names in order. Moving their folder does not change it."""
    paths = [item.path if isinstance(item, Video) else str(item) for item in items]
    root = len(shared_folder(paths))
    names = (
        f"{path[root:]} {getattr(item, 'first', '')}"
        for path, item in zip(paths, items, strict=True)
    )
    return hashlib.blake2b(os.fsencode("\0".join(names)), digest_size=8).hexdigest()
