"""How many decoders and buffers a stream gets, what memory that takes, and what fits a budget."""

import itertools
import math
from dataclasses import dataclass, replace

from ..._core.sizes import MIB, format_size
from ...errors import BudgetError
from .assignment import DecoderSpec, Routes
from .hardware import packets_a_call

DECODERS_AN_ENGINE = 2
DECODERS_AN_ENGINE_BEHIND_THE_GIL = 1.6
"""Where the GIL sets the pace, the same memory is better spent on fewer and longer calls."""
LARGE_FRAME_BYTES = MIB // 2
MOST_THREADS = 16
THREADS_FOR_SMALL_FRAMES = 12
"""More would only wait for the GIL."""
LARGEST_SLOT_BYTES = 24 * MIB
READY_BYTES = 48 * MIB
"""DALI is given so much at a time, or `MOST_READY` slots, or half as many from the CPU."""
MOST_READY = 16
RUN_BYTES = 224 * MIB
CALL_BYTES = 5 * MIB
LONG_CALL_BYTES = 10 * MIB
SLOTS_A_CALL = 3
"""A clip seldom needs more pictures than so many times its frames."""
AHEAD_BYTES = 320 * MIB
CLIPS_A_WORKER = 2.25
SHARED_BATCHES = 3
"""In order, so many batches are planned together, so that few frames are decoded twice."""

_EXACT = ("h264", "hevc", "vp8", "vp9")

# Measured on an H100; benchmarks/memory.py compares the result with real peaks.
DECODER_BYTES = 3 * MIB
CODEC_BYTES = {"vp9": 48 * MIB}
DECODER_MARGIN_BYTES = 2 * MIB
MARGIN_SURFACES = 8
"""Peaks exceed the usual figure by up to 10 MiB a decoder at 720p, and 15 MiB at 1080p."""
SURFACES_BESIDE_REFERENCES = 7
HELD_BACK_FRAMES = 4
SMALL_THINGS_BYTES = 6 * MIB
DALI_BLOCK_BYTES = 64 * MIB
DALI_BLOCK_USE = 0.9
DALI_SAFE_USE = 0.6
"""Runs of changing size leave holes, so a tight budget fills less of a block."""
DALI_USUAL_SHARE = 0.55
DRIVER_BLOCK_BYTES = 2 * MIB
TORCH_BLOCK_BYTES = 20 * MIB


@dataclass(frozen=True)
class Demand:
    """The most that a source asks for."""

    batch_size: int
    batch_bytes: int
    clip_frames: int
    """The different frames that a sample takes from one video."""
    frame_bytes: int
    """Of a decoded frame."""
    work_bytes: int
    """What DALI holds for each frame that it converts, and next for the resize's scratch."""
    scratch_bytes: int
    augment_bytes: int
    in_order: bool
    """Neighbouring samples come from the same video."""
    cpu_share: float

    @property
    def waits_for_engines(self) -> bool:
        """Otherwise a clip is so little work for them that the GIL sets the pace."""
        return self.frame_bytes > LARGE_FRAME_BYTES and not self.in_order


@dataclass(frozen=True)
class DecoderConfig:
    """It decides speed and memory, and never what a batch holds."""

    decoders: tuple[tuple[DecoderSpec, ...], ...]
    threads: int
    """Decoders on the CPU."""
    call_bytes: int
    """The frames that one call to a hardware decoder may put out."""
    clip_frames: int
    slots: int
    slot_bytes: int
    ready: int
    """DALI runs once so many slots are filled."""
    run_bytes: int
    """What one run of DALI may hold if it frees nothing on the way."""
    ahead: int
    """Batches that are begun before they are asked for."""
    together: int
    """Batches whose clips share what is decoded."""

    def parts(self, demand: Demand, *, worst: bool = False) -> dict[str, int]:
        decoders = sum(
            max(self._decoder_bytes(spec, worst) for spec in specs) for specs in self.decoders
        )
        frames = [self.slots * self.slot_bytes, *[demand.batch_bytes] * self.ahead]
        # torch cuts allocations of under 10 MiB from larger blocks.
        small = sum(size for size in frames if size < TORCH_BLOCK_BYTES // 2)
        unused = -small % TORCH_BLOCK_BYTES + sum(-size % (2 * MIB) for size in frames) * worst
        blocks = _blocks(self.run_bytes * (1 if worst else DALI_USUAL_SHARE))
        dali = blocks * DALI_BLOCK_BYTES + demand.augment_bytes
        return {
            "decoder surfaces": decoders,
            "prefetched frames": sum(frames),
            "working space": dali + unused + SMALL_THINGS_BYTES,
        }

    def ceiling(self, demand: Demand) -> int:
        return sum(self.parts(demand, worst=True).values())

    def _decoder_bytes(self, spec: DecoderSpec, worst: bool) -> int:
        codec, frame = spec.family.codec, spec.frame_bytes
        surface = frame // spec.width * -(-spec.width // 256) * 256
        buffers = packets_a_call(codec, frame, self.call_bytes) + HELD_BACK_FRAMES
        surfaces = spec.references + SURFACES_BESIDE_REFERENCES
        # The driver gives a large buffer whole blocks.
        buffer = frame + -frame % DRIVER_BLOCK_BYTES * (2 * frame > DRIVER_BLOCK_BYTES)
        margin = worst * (DECODER_MARGIN_BYTES + MARGIN_SURFACES * surface)
        return (
            CODEC_BYTES.get(codec, DECODER_BYTES) + surfaces * surface + buffers * buffer + margin
        )


def choose_config(
    name: str, demand: Demand, routes: Routes, cores: int, decoders: int | None, budget: int | None
) -> DecoderConfig:
    """The fastest that fits. More decoders than engines keep those busy between clips."""
    large = demand.frame_bytes > LARGE_FRAME_BYTES
    each = DECODERS_AN_ENGINE if demand.waits_for_engines else DECODERS_AN_ENGINE_BEHIND_THE_GIL
    usual = max(2, round(each * routes.card.engines))
    count = decoders or usual + sum(share * usual < 0.5 for share in routes.shares())
    threads = decoders or min(cores, MOST_THREADS if large else THREADS_FOR_SMALL_FRAMES)
    best = _unhindered(demand, tuple(routes.assign(count)), threads)
    if budget is None or best.ceiling(demand) <= budget:
        return best

    blocks = _blocks(one_frame := demand.work_bytes + demand.scratch_bytes)
    least_run = max(one_frame, int(blocks * DALI_BLOCK_BYTES * DALI_SAFE_USE))
    runs = {least_run, max(least_run, int(2 * DALI_BLOCK_BYTES * DALI_SAFE_USE))}
    sizes = {max(demand.frame_bytes, best.slot_bytes >> halved) for halved in (0, 1, 2, 3, 30)}
    configs = []
    for number in range(len(best.decoders) + 1):
        specs = tuple(routes.assign(number))
        for size, spare, ahead, calls, run in itertools.product(
            sizes, {0, 1, best.ready // 2, best.ready}, {0, 1, best.ahead // 2, best.ahead},
            (0, CALL_BYTES), runs,
        ):  # fmt: skip
            configs.append(
                replace(
                    best, decoders=specs, call_bytes=calls,
                    slots=max(1, number + spare),
                    slot_bytes=size, ready=max(1, spare // 2), run_bytes=run,
                    ahead=ahead, together=min(best.together, max(1, (ahead + 1) // 2)),
                )
            )  # fmt: skip

    def speed(config: DecoderConfig) -> float:
        engines, count = max(1, routes.card.engines), len(config.decoders) or 0.01
        busy = min(count, engines) + 0.25 * max(0, count - engines)
        busy = min(busy, 0.7 * (config.ahead + 1) * demand.batch_size)
        frames = config.slot_bytes / demand.frame_bytes
        fed = (1 + 0.1 * min(config.ahead, 3)) * (1 + 0.1 * min(config.slots - count, 2))
        fed /= 1 + demand.work_bytes / config.run_bytes
        return busy * fed * (1.1 if config.call_bytes else 1) / (1 + 1 / frames)

    # Where no decoder fits, the CPU may stand in, if it gives the very same bits.
    proper = [config for config in configs if config.decoders or not best.decoders]
    exact = all(family.codec in _EXACT for family in routes.families)
    if fitting := [c for c in (configs if exact else proper) if c.ceiling(demand) <= budget]:
        return max(fitting, key=speed)
    raise _refusal(name, demand, min(proper, key=lambda config: config.ceiling(demand)), budget)


def _unhindered(
    demand: Demand, decoders: tuple[tuple[DecoderSpec, ...], ...], threads: int
) -> DecoderConfig:
    frames = max(1, min(demand.clip_frames, LARGEST_SLOT_BYTES // demand.frame_bytes))
    slot_bytes = frames * demand.frame_bytes
    # In order, no time goes on frames before the wanted ones, and DALI has twice as much to do.
    pace = 2 if demand.in_order else 1
    ready = max(1, min(MOST_READY // (1 if decoders else 2), pace * READY_BYTES // slot_bytes))
    longest = 0 if demand.waits_for_engines else pace * LONG_CALL_BYTES
    call_bytes = max(CALL_BYTES, min(longest, SLOTS_A_CALL * slot_bytes))
    workers = len(decoders) + math.ceil(threads * min(1, 4 * demand.cpu_share))
    together = SHARED_BATCHES if demand.in_order else 1
    wanted = 1 + math.ceil(CLIPS_A_WORKER * workers / demand.batch_size)
    ahead = max(1, min(wanted * together, AHEAD_BYTES // demand.batch_bytes))
    one_frame = demand.work_bytes + demand.scratch_bytes
    # Out of order, a decoder holds no slot while it works its way to a clip.
    filling = math.ceil(len(decoders) * (1 if demand.in_order else 0.75))
    # A quarter is for the resize's scratch.
    run_bytes = max(one_frame, min(pace * RUN_BYTES, 2 * ready * frames * demand.work_bytes))
    return DecoderConfig(
        decoders, threads, call_bytes, demand.clip_frames, filling + 2 * ready,
        slot_bytes, ready, run_bytes, ahead, min(together, max(1, (ahead + 1) // 2)),
    )  # fmt: skip


def _blocks(nbytes: float) -> int:
    return math.ceil(nbytes / (DALI_BLOCK_BYTES * DALI_BLOCK_USE))


def _refusal(name: str, demand: Demand, least: DecoderConfig, budget: int) -> BudgetError:
    parts = least.parts(demand, worst=True)
    arithmetic = " + ".join(f"{format_size(size)} of {key}" for key, size in parts.items() if size)
    needed = math.ceil(sum(parts.values()) / MIB)
    work, other_fix = "Converting frames that the CPU decodes", ""
    if least.decoders:
        work = "One decoder that hands over one frame at a time"
        other_fix = ", or use videos with smaller frames"
    return BudgetError(
        f'Loader "{name}" cannot run in a memory_budget of {format_size(budget)}. {work} needs '
        f'{arithmetic} = {needed} MiB. Raise the budget to "{needed}MiB" or more{other_fix}.'
    )
