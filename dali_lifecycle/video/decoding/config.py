"""How many decoders and batches a stream gets, what memory that takes, and what fits a budget."""

import math
from dataclasses import dataclass, replace

from ..._core.sizes import MIB, format_size
from ...errors import BudgetError
from ..sampling.pixels import OutputOptions
from .assignment import DecoderSpec, Routes

DECODERS_AN_ENGINE = 2
"""While one decoder starts a clip or hands it over, the other keeps the engine busy."""
MOST_THREADS = 32
AHEAD_BYTES = 320 * MIB
CLIPS_A_WORKER = 2
CLIPS_A_WORKER_WITHOUT_DECODERS = 4
"""The workers are then few, and would run dry while the next batches are planned and read."""
FRAMES_A_WORKER = 128
"""In order, a worker takes all frames from one key frame to the next, however short the clips."""
MOST_AHEAD = 256
CPU_THREAD_PACE = 0.3
"""A CPU thread's share of an engine's pace."""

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
    clip_frames: int
    ahead: int
    """Batches that are begun before they are asked for."""
    together: int
    """Batches whose clips share what is decoded."""

    def parts(self, needs: BatchNeeds, *, worst: bool = False) -> dict[str, int]:
        decoders = sum(max(_bytes_of(spec, worst) for spec in specs) for specs in self.decoders)
        frames = self.ahead * needs.batch_bytes
        # torch cuts allocations of under 10 MiB from larger blocks, and rounds the others up.
        if needs.batch_bytes < TORCH_BLOCK_BYTES // 2:
            unused = -frames % TORCH_BLOCK_BYTES
        else:
            unused = self.ahead * (-needs.batch_bytes % (2 * MIB))
        dali = needs.augment_bytes + DALI_BLOCK_BYTES * bool(needs.augment_bytes)
        return {
            "decoder surfaces": decoders,
            "prefetched frames": frames,
            "working space": dali + unused + SMALL_THINGS_BYTES,
        }

    def ceiling(self, needs: BatchNeeds) -> int:
        return sum(self.parts(needs, worst=True).values())


def _bytes_of(spec: DecoderSpec, worst: bool) -> int:
    surface = spec.frame_bytes // spec.width * -(-spec.width // 256) * 256
    # The driver gives a large surface whole blocks.
    surface += -surface % DRIVER_BLOCK_BYTES if 2 * surface > DRIVER_BLOCK_BYTES else 0
    surfaces = spec.references + SURFACES_BESIDE_REFERENCES + worst * MARGIN_SURFACES
    fixed = CODEC_BYTES.get(spec.family.codec, DECODER_BYTES) + worst * MARGIN_BYTES
    return fixed + surfaces * surface


def choose_config(
    name: str,
    needs: BatchNeeds,
    routes: Routes,
    options: OutputOptions,
    cores: int,
    budget: int | None,
) -> DecoderConfig:
    """The fastest that fits."""
    usual = max(2, DECODERS_AN_ENGINE * routes.card.engines)
    count = options.decoders or usual + sum(share * usual < 0.5 for share in routes.shares())
    decoders = tuple(routes.assign(count))
    threads = options.cpu_threads or options.decoders or min(cores, MOST_THREADS)
    helping = threads if options.cpu_threads != 0 or not decoders else 0
    workers = len(decoders) + helping
    clips = workers * (CLIPS_A_WORKER if decoders else CLIPS_A_WORKER_WITHOUT_DECODERS)
    if needs.in_order:
        clips = max(clips, workers * FRAMES_A_WORKER // needs.clip_frames)
    wanted = min(math.ceil(clips / needs.batch_size), MOST_AHEAD)
    most = 0 if needs.on_request else max(1, min(max(2, wanted), AHEAD_BYTES // needs.batch_bytes))

    def config(specs: tuple[tuple[DecoderSpec, ...], ...], ahead: int) -> DecoderConfig:
        together = max(1, ahead // 4) if needs.in_order else 1
        return DecoderConfig(
            specs, threads, options.cpu_threads, needs.clip_frames, ahead, together
        )

    def pace(config: DecoderConfig) -> float:
        engines, count = routes.card.engines, len(config.decoders)
        able = min(count, engines) + max(0, count - engines) / 4 + helping * CPU_THREAD_PACE
        # With fewer clips under way, workers more often have none.
        under_way = (config.ahead + 0.5) * needs.batch_size / clips * workers
        return able * math.pow(min(1, under_way / max(1, count + helping)), 0.7)

    best = config(decoders, most)
    if budget is None or best.ceiling(needs) <= budget:
        return best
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
