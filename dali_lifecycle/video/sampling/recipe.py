"""What the engine asks of a source of clips. `VideoSource` and `ClipSource` each have one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..._core.arguments import whole_number
from ...errors import ConfigurationError
from ..index.info import VideoInfo
from .clips import BatchPlan, Draw, View
from .pixels import Pixels


@dataclass(frozen=True)
class Delivery:
    """The arguments that both kinds of source share."""

    pixels: Pixels
    augment: Callable[[Any], Any] | None
    skip_bad: bool
    decoders: int | None

    @classmethod
    def of(cls, pixels: Pixels, augment: Any, skip_bad: Any, decoders: Any) -> "Delivery":
        if augment is not None and not callable(augment):
            raise ConfigurationError(
                f"augment must be a function from a DALI data node to another, not {augment!r}."
            )
        count = None if decoders is None else whole_number("decoders", decoders, 1)
        if count is not None and count > MAX_DECODERS:
            raise ConfigurationError(f"decoders={count} is past the limit of {MAX_DECODERS}.")
        return cls(pixels, augment, bool(skip_bad), count)


MAX_DECODERS = 1024


class Outlook(NamedTuple):
    """What an epoch will ask for, as far as buffers must be planned for it."""

    kinds: Counter[VideoInfo]
    views: Sequence[tuple[VideoInfo, View]]
    """The largest that each kind of video may be asked for."""
    sample_pixels: int
    clip_frames: int
    """The different frames that a sample takes from one video."""
    in_order: bool
    """Neighbouring samples come from the same video."""


class Recipe(Protocol):
    def fingerprint(self) -> str:
        """A digest of the samples in their order, which moving the files does not change."""

    def outlook(self, seed: int | None, draws: Callable[[], Sequence[Draw]]) -> Outlook:
        """`draws` gives some of epoch 0's, to try. `seed` is None until a manager has one."""

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        """The batch of these draws. It is called on the stream's own thread."""
