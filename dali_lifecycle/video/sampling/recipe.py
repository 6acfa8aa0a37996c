"""A `VideoSource`, as the stages below it see it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..index.catalog import Video
from .framing import Framing
from .pixels import Pixels
from .timing import Sampling


@dataclass
class Recipe:
    """The checked arguments, and the readable videos."""

    videos: Sequence[Video]
    sampling: Sampling
    framing: Framing
    pixels: Pixels
    batch_size: int
    shuffle: bool
    skip_bad: bool
    decoders: int | None
    clips_before: list[int] = field(init=False)
    """For each video the number of clips in earlier ones, and last the number in all."""

    def __post_init__(self) -> None:
        self.clips_before = [0, *itertools.accumulate(map(self.sampling.count, self.videos))]

    def __len__(self) -> int:
        return self.clips_before[-1] * self.framing.views
