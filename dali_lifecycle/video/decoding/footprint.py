"""How much GPU memory a layout of decoders takes, and the fastest layout that fits a budget."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..._core.sizes import MIB, format_size
from ...errors import BudgetError
from ..sampling.framing import Size
from ..sampling.recipe import Recipe
from .colour import reader_converts
from .kinds import Kind

LONGEST_READ_BYTES = 768 * MIB
"""Holds x264's default key-frame interval, 250 frames, at 720p."""
SMALL_READ_BYTES = 8 * MIB
"""Reads up to this size are quick, and cheap to prefetch deeper."""
DEEP = 4
LANES_FOR_LARGE_READS = 1.7
"""For each engine. Large frames keep it busy longer, and each lane costs more memory."""
RESIZE_BYTES = 12 * MIB
"""A resize takes as many frames at a time as this much scratch allows."""

# Measured on an H200; benchmarks/memory.py compares the result with real peaks.
DECODER_BYTES = 3 * MIB
DECODER_MARGIN_BYTES = 3 * MIB
SURFACES_BESIDE_REFERENCES = 7
BUSY_AT_ONCE = 1.5
SMALL_THINGS_BYTES = 8 * MIB
DALI_BLOCK_BYTES = 64 * MIB
TORCH_BLOCK_BYTES = 20 * MIB


@dataclass(frozen=True)
class DecoderConfig:
    lanes: int
    """Hardware decoders."""
    length: int
    """The most frames in a read."""
    step: int
    depth: int
    """Reads that a decoder may be ahead, besides the one that it has handed over."""
    ahead: bool
    """The next batch is assembled before it is asked for."""


@dataclass(frozen=True)
class Demand:
    """A source's batch, and the most that any of its videos asks of a hardware decoder."""

    batch_bytes: int
    decoder_bytes: int = 0
    decoded_bytes: int = 0
    """Of one frame, as are the next two."""
    resampled_bytes: int = 0
    scratch_bytes: int = 0
    converts: bool = False
    """Some colours are converted after the reader, into a buffer of their own."""
    interval: int = 1
    """Frames between key frames."""
    length: int = 1
    """The read that decodes nothing twice."""
    step: int = 1
    shared_frames: int | None = None
    """How far clips that share reads overlap; None if batches share none."""
    uploads: bool = False
    """Some videos are decoded on the CPU."""

    def parts(self, layout: DecoderConfig, *, worst: bool = False) -> dict[str, int]:
        """The usual peak or, at `worst`, the one if all lanes resize and convert at once."""
        lanes, length = layout.lanes, layout.length
        frames = lanes * length * (layout.depth * self.decoded_bytes + self.resampled_bytes)
        resizing = min(length * self.scratch_bytes, max(RESIZE_BYTES, self.scratch_bytes))
        converting = self.converts * length * self.resampled_bytes
        scratch = int((lanes if worst else min(lanes, BUSY_AT_ONCE)) * (resizing + converting))
        kept = 0
        if self.shared_frames is not None:
            kept = (1 + math.ceil(self.shared_frames / length)) * length * self.resampled_bytes
        spare = -(frames + scratch) % DALI_BLOCK_BYTES + -kept % TORCH_BLOCK_BYTES
        spare += SMALL_THINGS_BYTES + self.uploads * TORCH_BLOCK_BYTES
        batch = layout.ahead * self.batch_bytes
        if 0 < batch < TORCH_BLOCK_BYTES // 2:
            spare += TORCH_BLOCK_BYTES - batch
        return {
            "decoder surfaces": lanes * (self.decoder_bytes + worst * DECODER_MARGIN_BYTES),
            "prefetched frames": frames + kept + batch,
            "working space": scratch + spare,
        }

    def ceiling(self, layout: DecoderConfig) -> int:
        return sum(self.parts(layout, worst=True).values())


def demand_of(source: Recipe, kinds: Sequence[Kind], batch_bytes: int) -> Demand:
    """`kinds` are those that go to the hardware."""
    sampling = source.sampling
    dense = reads_densely(source)
    uploads = sum(kind.videos for kind in kinds) < len(source.videos)
    step = sampling.stride
    if sampling.fps is not None or (dense and sampling.clip_step is None):
        step = 1
    elif dense:
        step = math.gcd(step, sampling.clip_step or step)

    if not kinds:
        return Demand(batch_bytes, length=sampling.frames, step=step, uploads=uploads)

    decoder = decoded = resampled = scratch = 0
    for info in (kind.info for kind in kinds):
        height, width = info.upright_size
        small_height, small_width = source.framing.largest_region((height, width))
        surface = -(-info.height // 32) * 32 * -(-info.width // 256) * 256 * 3 // 2
        surfaces = (info.references + SURFACES_BESIDE_REFERENCES) * (1 + (info.bit_depth > 8))
        decoder = max(decoder, DECODER_BYTES + surfaces * surface)
        decoded = max(decoded, height * width * 3)
        resampled = max(resampled, small_height * small_width * 3)
        if not source.framing.is_identity(info):
            scratch = max(scratch, scratch_bytes((height, width), (small_height, small_width)))

    interval = max(kind.interval for kind in kinds)
    span = sampling.span
    if sampling.fps is not None:
        rate = max(kind.rate for kind in kinds)
        span = math.ceil((span - 1) * rate / sampling.fps) + 2
    clip_length = (span - 1) // step + 1
    length = max(clip_length, -(-interval // step)) if dense else clip_length
    shared = None
    if shares_across_batches(source):
        overlaps = dense and (sampling.clip_step or 0) < sampling.span
        shared = clip_length if overlaps or source.framing.views > 1 else 0
    return Demand(
        batch_bytes, decoder, decoded, resampled, scratch,
        converts=not all(reader_converts(kind.info) for kind in kinds),
        interval=interval,
        length=max(1, min(length, LONGEST_READ_BYTES // decoded)),
        step=step,
        shared_frames=shared,
        uploads=uploads,
    )  # fmt: skip


def scratch_bytes(size: Size, resized: Size) -> int:
    """The resize keeps floats of a frame, resized along one axis."""
    return max(size[0] * resized[1], resized[0] * size[1]) * 3 * 4


def resized_at_once(scratch: int) -> int:
    """How many frames a resize takes at a time, if each needs so much scratch."""
    return max(1, RESIZE_BYTES // max(scratch, 1))


def reads_densely(source: Recipe) -> bool:
    """Whether several clips of one video follow one another."""
    sampling = source.sampling
    return not source.shuffle and (sampling.clip_step is not None or sampling.clips_per_video > 1)


def shares_across_batches(source: Recipe) -> bool:
    """Spread clips all reach to the video's end, so their reads would pile up."""
    several = reads_densely(source) or (source.framing.views > 1 and not source.shuffle)
    return several and not source.sampling.spread


def choose_layout(
    name: str, demand: Demand, engines: int, decoders: int | None, budget: int | None
) -> DecoderConfig:
    """Up to two lanes keep an engine busy, one decoding while the other converts."""
    if not demand.decoded_bytes:
        plain = DecoderConfig(0, demand.length, demand.step, 1, False)
        if budget is not None and demand.ceiling(plain) > budget:
            raise _refusal(name, demand, plain, budget)
        ahead = replace(plain, ahead=True)
        return ahead if budget is None or demand.ceiling(ahead) <= budget else plain
    long_reads = (
        demand.length >= demand.interval // demand.step and demand.shared_frames is not None
    )
    small = demand.length * demand.decoded_bytes <= SMALL_READ_BYTES
    if small:
        lanes = decoders or 2 * engines
    elif long_reads and engines > 1:
        lanes = decoders or engines
    else:
        lanes = decoders or round(LANES_FOR_LARGE_READS * engines)
    best = DecoderConfig(lanes, demand.length, demand.step, DEEP if small else 1, True)
    if budget is None or demand.ceiling(best) <= budget:
        return best

    lengths = {-(-demand.length // pieces) for pieces in range(1, demand.length + 1)}
    layouts = [
        DecoderConfig(count, length, demand.step, depth, ahead)
        for count, length, depth, ahead in itertools.product(
            range(1, lanes + 1), lengths, range(1, best.depth + 1), (False, True)
        )
    ]
    fitting = [layout for layout in layouts if demand.ceiling(layout) <= budget]
    if not fitting:
        raise _refusal(name, demand, DecoderConfig(1, 1, demand.step, 1, False), budget)

    def speed(layout: DecoderConfig) -> float:
        """Every read decodes from a key frame, on average half an interval before it."""
        busy = min(layout.lanes, engines) + 0.25 * max(0, layout.lanes - engines)
        busy *= (1.1 if layout.ahead else 1) * 1.02**layout.depth
        reads = -(-demand.length // layout.length)
        return busy / (demand.length * demand.step + reads * demand.interval / 2)

    return max(fitting, key=speed)


def _refusal(name: str, demand: Demand, least: DecoderConfig, budget: int) -> BudgetError:
    parts = demand.parts(least, worst=True)
    arithmetic = " + ".join(f"{format_size(size)} of {key}" for key, size in parts.items() if size)
    needed = math.ceil(sum(parts.values()) / MIB)
    work, other_fix = "Uploading frames from the CPU", ""
    if least.lanes:
        work = "One decoder that reads one frame at a time"
        other_fix = ", or use videos with smaller frames"
    return BudgetError(
        f'Loader "{name}" cannot run in a memory_budget of {format_size(budget)}. {work} needs '
        f'{arithmetic} = {needed} MiB. Raise the budget to "{needed}MiB" or more{other_fix}.'
    )
