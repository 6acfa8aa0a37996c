"""Which decoders a stream gets, how far it works ahead, and what fits a budget. All is pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._core.sizes import MIB, format_size
from ...errors import BudgetError
from ..planning.runs import PIXELS_A_PICTURE
from ..sampling.pixels import OutputOptions
from ..scanning.info import VideoInfo
from .capabilities import NvdecCapabilities

DECODERS_AN_ENGINE = 2
"""While one decoder starts a clip or hands it over, the other keeps the engine busy."""
MOST_THREADS = 32
AHEAD_BYTES = 320 * MIB
"""For a loop that does not wait."""
CARD_SHARE, HOST_SHARE = 1 / 20, 1 / 16
"""Of the memory where the batches lie, so much may be taken for a loop that waits."""
BUDGET_SHARE = 1 / 2
"""That takes no more of a budget, so that a second loader still fits beside it."""
CLIPS_A_WORKER = 2
CLIPS_A_WORKER_WITHOUT_DECODERS = 4
"""The workers are then few, and would run dry while the next batches are planned and read."""
FRAMES_A_WORKER = 128
"""In order, a worker takes all frames from one key frame to the next, however short the clips."""
MOST_AHEAD = 256
HELPED_REACH = 4
"""In order, the CPU can help only with work that lies so many times as far ahead, as it is slow."""
PARTS_OF_A_CLIP = 8
"""Where too few clips fit ahead, decoders share one in parts no smaller than this fraction."""
CPU_THREAD_PACE = 0.3
"""A CPU thread's share of an engine's pace."""
_SIZE_STEP = 64
"""Encoders pad pictures to whole blocks, of up to this size."""
_SPARE_SHARE = 0.15
"""More decoders can take large frames than their share of the work alone would need."""

# Measured on an H100; benchmarks/memory.py compares the result with real peaks.
DECODER_BYTES = 3 * MIB
CODEC_BYTES = {"vp9": 48 * MIB}
SURFACES_BESIDE_REFERENCES = 5
MARGIN_BYTES = 2 * MIB
MARGIN_SURFACES = 4
SMALL_THINGS_BYTES = 6 * MIB
DALI_BLOCK_BYTES = 64 * MIB
DRIVER_BLOCK_BYTES = 2 * MIB
TORCH_BLOCK_BYTES = 20 * MIB


class DecoderSpec(NamedTuple):
    """A hardware decoder serves one codec and bit depth, at any frame size up to its own."""

    codec: str
    bit_depth: int
    height: int
    width: int
    references: int

    @classmethod
    def of(cls, infos: Sequence[VideoInfo]) -> "DecoderSpec":
        """The least decoder for videos of one codec and bit depth."""
        height, width = max(i.height for i in infos), max(i.width for i in infos)
        fullest = max(infos, key=lambda info: info.references * info.height * info.width)
        size = height + -height % _SIZE_STEP, width + -width % _SIZE_STEP
        return cls(fullest.codec, fullest.bit_depth, *size, fullest.references)

    def covers(self, other: "DecoderSpec") -> bool:
        return self[:2] == other[:2] and self.height >= other.height and self.width >= other.width

    def nbytes(self, worst: bool) -> int:
        row_bytes = -(-self.width // 256) * 256 * (2 if self.bit_depth > 8 else 1)
        surface = row_bytes * self.height * 3 // 2
        # The driver gives a large surface whole blocks.
        surface += -surface % DRIVER_BLOCK_BYTES if 2 * surface > DRIVER_BLOCK_BYTES else 0
        surfaces = self.references + SURFACES_BESIDE_REFERENCES + worst * MARGIN_SURFACES
        fixed = CODEC_BYTES.get(self.codec, DECODER_BYTES) + worst * MARGIN_BYTES
        return fixed + surfaces * surface


@dataclass(frozen=True)
class Routes:
    """Which videos the card can take."""

    card: NvdecCapabilities
    families: Sequence[Mapping[VideoInfo, float]]
    """The work that each kind brings, for each codec and bit depth, the busiest first."""

    @classmethod
    def of(cls, kinds: Mapping[VideoInfo, int], card: NvdecCapabilities) -> "Routes":
        families: dict[tuple[str, int], dict[VideoInfo, float]] = {}
        for info, count in kinds.items():
            if not card.cpu_reason(info):
                work = count * (PIXELS_A_PICTURE + info.height * info.width)
                families.setdefault((info.codec, info.bit_depth), {})[info] = work
        return cls(card, sorted(families.values(), key=lambda work: -sum(work.values())))

    def shares(self) -> list[float]:
        work = [sum(kinds.values()) for kinds in self.families]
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
            for kinds, count in zip(self.families, counts, strict=True)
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


@dataclass(frozen=True)
class BatchNeeds:
    """The most that one of a source's batches asks for."""

    batch_size: int
    batch_bytes: int
    clip_frames: int
    """The different frames that a sample takes from one video."""
    augment_bytes: int
    in_order: bool
    """Neighbouring samples come from the same video."""
    on_request: bool = False


@dataclass(frozen=True)
class DecoderConfig:
    """It decides speed and memory, and never what a batch holds."""

    decoders: tuple[tuple[DecoderSpec, ...], ...]
    threads: int
    """Decoders on the CPU."""
    helpers: int | None
    """Those of them that may take what the GPU could too. None: all, while the loop waits."""
    least_frames: int
    """A request is shared out at its key frames, in parts of so many frames or more."""
    ahead: int
    """Batches that are begun before they are asked for."""
    together: int
    """Batches whose clips share what is decoded."""
    in_order: bool = False
    further: int = 0
    """So many more batches may be begun while the loop waits and there are not `enough_jobs`."""
    enough_jobs: int = 0

    def parts(self, needs: BatchNeeds, *, worst: bool = False) -> dict[str, int]:
        decoders = sum(max(spec.nbytes(worst) for spec in specs) for specs in self.decoders)
        most = self.ahead + self.further
        frames = most * needs.batch_bytes
        # torch cuts allocations of under 10 MiB from larger blocks, and rounds the others up.
        if needs.batch_bytes < TORCH_BLOCK_BYTES // 2:
            unused = -frames % TORCH_BLOCK_BYTES
        else:
            unused = most * (-needs.batch_bytes % (2 * MIB))
        dali = needs.augment_bytes + DALI_BLOCK_BYTES * bool(needs.augment_bytes)
        return {
            "decoder surfaces": decoders,
            "prefetched frames": frames,
            "working space": dali + unused + SMALL_THINGS_BYTES,
        }

    def ceiling(self, needs: BatchNeeds) -> int:
        return sum(self.parts(needs, worst=True).values())


def choose_config(
    name: str,
    needs: BatchNeeds,
    routes: Routes,
    options: OutputOptions,
    cores: int,
    budget: int | None,
    room: int = 0,
) -> DecoderConfig:
    """The fastest that fits. `room` is for the batches ahead of a loop that waits."""
    usual = max(2, DECODERS_AN_ENGINE * routes.card.engines)
    count = options.decoders or usual + sum(share * usual < 0.5 for share in routes.shares())
    decoders = tuple(routes.assign(count))
    threads = options.cpu_threads or options.decoders or min(cores, MOST_THREADS)
    helping = threads if options.cpu_threads != 0 or not decoders else 0
    workers = len(decoders) + helping
    clips = jobs = workers * (CLIPS_A_WORKER if decoders else CLIPS_A_WORKER_WITHOUT_DECODERS)
    if needs.in_order:
        clips = max(clips, workers * FRAMES_A_WORKER // needs.clip_frames)
    wanted = min(math.ceil(clips / needs.batch_size), MOST_AHEAD)
    most = 0 if needs.on_request else max(1, min(max(2, wanted), AHEAD_BYTES // needs.batch_bytes))

    def config(specs: tuple[tuple[DecoderSpec, ...], ...], ahead: int) -> DecoderConfig:
        together = max(1, ahead // 4) if needs.in_order else 1
        least = needs.clip_frames if ahead >= wanted else needs.clip_frames // PARTS_OF_A_CLIP
        least = max(1, min(least, FRAMES_A_WORKER))
        return DecoderConfig(
            specs, threads, options.cpu_threads, least, ahead, together, needs.in_order
        )

    def pace(config: DecoderConfig) -> float:
        engines, count = routes.card.engines, len(config.decoders)
        able = min(count, engines) + max(0, count - engines) / 4 + helping * CPU_THREAD_PACE
        # With fewer clips under way, workers more often have none.
        under_way = (config.ahead + 0.5) * needs.batch_size / clips * workers
        return able * math.pow(min(1, under_way / max(1, count + helping)), 0.7)

    best = config(decoders, most)
    if budget is None or best.ceiling(needs) <= budget:
        reach = HELPED_REACH if needs.in_order and decoders and helping else 1
        if budget is not None:
            spare = int(budget * BUDGET_SHARE) - best.ceiling(needs) - TORCH_BLOCK_BYTES
            room = min(room, most * needs.batch_bytes + spare)
        further = 0 if needs.on_request else min(reach * wanted, room // needs.batch_bytes) - most
        return replace(best, further=max(0, further), enough_jobs=reach * jobs)
    fitting = []
    for number in range(len(decoders) + 1):
        specs = tuple(routes.assign(number))
        configs = (config(specs, ahead) for ahead in range(most, -1, -1))
        fitting += [next((each for each in configs if each.ceiling(needs) <= budget), None)]
    if found := [each for each in fitting if each is not None]:
        return max(found, key=pace)
    raise _refusal(name, replace(best, decoders=(), ahead=0).parts(needs, worst=True), budget)


def _refusal(name: str, least: dict[str, int], budget: int) -> BudgetError:
    needed = math.ceil(sum(least.values()) / MIB)
    return BudgetError(
        f'Loader "{name}" cannot run in a memory_budget of {format_size(budget)}. Even if the CPU '
        f"decodes each batch only when it is asked for, it needs {needed} MiB of working space. "
        f'Raise the budget to "{needed}MiB" or more.'
    )
