"""Which videos go to the GPU's engines, and why the others do not.

The two decoders differ by a level here and there. So a route depends on the collection and the
card, but never on the budget or the number of decoders, which must not change a batch.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..index.info import VideoInfo
from .capabilities import NvdecCapabilities
from .kinds import Kind

RARE_VIDEOS_TOLERATED = 32
RARE = "a frame size or encoding that is rare in this collection"


@dataclass(frozen=True)
class Routes:
    card: NvdecCapabilities
    rare: frozenset[Hashable]

    @classmethod
    def of(cls, kinds: Sequence[Kind], card: NvdecCapabilities, long_reads: bool) -> "Routes":
        """Changing a hardware decoder's format takes longer than decoding a clip on the CPU.

        So unless videos are read at length, the engines take as many formats as there are engines.
        """
        pixels: Counter[Hashable] = Counter()
        videos: Counter[Hashable] = Counter()
        for kind in kinds:
            if not card.slow_reason(kind.info):
                pixels[kind.info.format] += kind.videos * kind.info.width * kind.info.height
                videos[kind.info.format] += kind.videos
        rare = [key for key, _ in pixels.most_common()[card.engines :]]
        tolerated = long_reads or sum(videos[key] for key in rare) <= RARE_VIDEOS_TOLERATED
        return cls(card, frozenset(() if tolerated else rare))

    def slow_reason(self, info: VideoInfo) -> str:
        """Empty for a video that goes to the hardware."""
        return self.card.slow_reason(info) or (
            RARE if self.rare and info.format in self.rare else ""
        )
