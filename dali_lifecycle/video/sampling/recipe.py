"""What the engine asks of a source of clips. `VideoSource` and `ClipSource` each have one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..scanning.info import VideoInfo
from .pixels import LEVELS, Pixels, plain_pixels
from .plans import BatchPlan, Draw

MAX_DECODERS = 1024


@dataclass(frozen=True)
class OutputOptions:
    """The arguments that both kinds of source share."""

    pixels: Pixels
    augment: Callable[[Any], Any] | None
    skip_bad: bool
    decoders: int | None
    cpu_threads: int | None

    def decoded_pixels(self, format: str) -> Pixels:
        """What the decoders write for a clip: finished pixels, or the levels for `augment`."""
        if format != "rgb24":
            return plain_pixels(format, self.pixels.layout)
        return self.pixels if self.augment is None else LEVELS

    @classmethod
    def of(
        cls, pixels: Pixels, augment: Any, skip_bad: Any, decoders: Any, cpu_threads: Any = None
    ) -> "OutputOptions":
        if augment is not None and not callable(augment):
            raise ConfigurationError(
                f"augment must be a function from a DALI data node to another, not {augment!r}."
            )
        counts = _count("decoders", decoders, 1), _count("cpu_threads", cpu_threads, 0)
        return cls(pixels, augment, bool(skip_bad), *counts)


def _count(name: str, value: Any, least: int) -> int | None:
    count = None if value is None else whole_number(name, value, least)
    if count is not None and count > MAX_DECODERS:
        raise ConfigurationError(f"{name}={count} is past the limit of {MAX_DECODERS}.")
    return count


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
    def fingerprint(self) -> str:
        """A digest of the samples in their order, which moving the files does not change."""

    def workload(self, seed: int | None, draws: Callable[[], Sequence[Draw]]) -> Workload:
        """`draws` gives some of epoch 0's, to try. `seed` is None until a manager has one."""

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        """The batch of these draws. It is called on the stream's own thread."""
