"""Which hardware decoders a collection gets. These are pure functions.

A decoder serves one codec and bit depth, and any frame size up to the one that it was made for.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..planning.runs import PIXELS_A_PICTURE
from ..scanning.info import VideoInfo
from .capabilities import NvdecCapabilities

_SIZE_STEP = 64
"""Encoders pad pictures to whole blocks, of up to this size."""
_SPARE_SHARE = 0.15
"""More decoders can take large frames than their share of the work alone would need."""


class Family(NamedTuple):
    """What videos must share to share a decoder."""

    codec: str
    bit_depth: int

    @classmethod
    def of(cls, info: VideoInfo) -> "Family":
        return cls(info.codec, info.bit_depth)


class DecoderSpec(NamedTuple):
    family: Family
    height: int
    width: int
    references: int

    @property
    def frame_bytes(self) -> int:
        return self.height * self.width * 3 // 2 * (1 + (self.family.bit_depth > 8))

    def covers(self, other: "DecoderSpec") -> bool:
        return (
            self.family == other.family
            and self.height >= other.height
            and self.width >= other.width
        )

    @classmethod
    def of(cls, infos: Iterable[VideoInfo]) -> "DecoderSpec":
        """The least decoder for videos of one family."""
        infos = list(infos)
        height, width = max(i.height for i in infos), max(i.width for i in infos)
        fullest = max(infos, key=lambda info: info.references * info.height * info.width)
        return cls.least(fullest._replace(height=height, width=width))

    @classmethod
    def least(cls, info: VideoInfo) -> "DecoderSpec":
        height, width = (
            info.height + -info.height % _SIZE_STEP,
            info.width + -info.width % _SIZE_STEP,
        )
        return cls(Family.of(info), height, width, info.references)


def work_of(info: VideoInfo, count: int) -> float:
    return count * (PIXELS_A_PICTURE + info.height * info.width)


@dataclass(frozen=True)
class Routes:
    """Which videos the card can take."""

    card: NvdecCapabilities
    families: Mapping[Family, Mapping[VideoInfo, float]]
    """The work that each kind brings, by family, the busiest first."""

    @classmethod
    def of(cls, kinds: Mapping[VideoInfo, int], card: NvdecCapabilities) -> "Routes":
        families: dict[Family, dict[VideoInfo, float]] = {}
        for info, count in kinds.items():
            if not card.cpu_reason(info):
                families.setdefault(Family.of(info), {})[info] = work_of(info, count)
        ranked = sorted(families.items(), key=lambda entry: -sum(entry[1].values()))
        return cls(card, dict(ranked))

    def shares(self) -> list[float]:
        work = [sum(kinds.values()) for kinds in self.families.values()]
        return [part / sum(work) for part in work]

    def assign(self, workers: int) -> list[tuple[DecoderSpec, ...]]:
        """For each worker, the decoders that it may hold, one at a time."""
        shares = self.shares()
        counts = [1] * len(shares)
        for _ in range(workers - len(shares) if shares else 0):
            neediest = max(range(len(shares)), key=lambda n: shares[n] / counts[n])
            counts[neediest] += 1
        specs = [
            spec
            for kinds, count in zip(self.families.values(), counts, strict=True)
            for spec in _graded(kinds, count)
        ]
        return [tuple(specs[first::workers]) for first in range(min(workers, len(specs)))]


def _graded(kinds: Mapping[VideoInfo, float], count: int) -> list[DecoderSpec]:
    """Decoders of falling size, since memory follows the size. The first takes every video."""
    rising = sorted(kinds, key=lambda info: (info.height * info.width, info.height))
    specs, total = [], sum(kinds.values())
    for number in range(count):
        share, covered, done = 1 - number / count + _SPARE_SHARE, [], 0.0
        for info in rising:
            if done < share * total:
                covered.append(info)
                done += kinds[info]
        specs.append(DecoderSpec.of(covered))
    return specs
