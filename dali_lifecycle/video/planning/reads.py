"""From planned clips to reads: stretches of one video that a decoder delivers at once."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..index.catalog import Video
from ..index.info import VideoInfo
from ..sampling.framing import Region
from .epoch import Clip

WORTH_A_SEEK = 16
"""Across a key frame, decoding on through fewer frames than this is cheaper than seeking."""


@dataclass(eq=False)
class DecodeRequest:
    video: Video
    region: Region
    frames: Sequence[int]
    """What the decoder delivers. For the hardware it is a range, with frames between the wanted."""
    hardware: bool
    last_batch: int = -1
    lane: int = -1


class Use(NamedTuple):
    """Frames `first` to `end` of a batch's clip come from one read."""

    clip: int
    first: int
    end: int


@dataclass
class BatchPlan:
    number: int
    clips: list[Clip]
    epoch: int = 0
    uses: dict[DecodeRequest, list[Use]] = field(default_factory=dict)
    """In the order in which the reads are decoded."""


@dataclass(frozen=True)
class Cutting:
    """How reads are shaped."""

    length: int
    """The most frames in a read."""
    step: int
    """The distance between the frames of a hardware read."""
    across_batches: bool
    """Clips of different batches may share a read."""


def cut(wanted: list[int], info: VideoInfo, length: int, step: int | None) -> list[Sequence[int]]:
    """Cover sorted frame numbers with reads, cut at key frames where they must be cut.

    With `step`, each read is a range of that step. Without, it holds only wanted frames.
    """
    whole = range(wanted[0], wanted[-1] + 1, step or 1)
    if len(wanted) <= length and list(whole[: length + 1]) == wanted:
        return [whole]

    def fits(start: list[int], more: Sequence[int]) -> bool:
        if step is None:
            return len(start) + len(more) <= length
        on_step = step == 1 or all((frame - start[0]) % step == 0 for frame in more)
        return on_step and (more[-1] - start[0]) // step < length

    reads: list[list[int]] = []
    end = len(wanted)
    intervals = []
    while end:
        start = bisect.bisect_left(wanted, info.key_before(wanted[end - 1]))
        intervals.append(wanted[start:end])
        end = start
    for interval in reversed(intervals):
        near = reads and interval[0] - reads[-1][-1] <= max(WORTH_A_SEEK, step or 0)
        if near and fits(reads[-1], interval):
            reads[-1] += interval
        elif len(interval) == 1 or fits([interval[0]], interval[1:]):
            reads.append(list(interval))
        else:
            reads.append([interval[0]])
            for frame in interval[1:]:
                if fits(reads[-1], [frame]):
                    reads[-1].append(frame)
                else:
                    reads.append([frame])
    return [read if step is None else range(read[0], read[-1] + 1, step) for read in reads]


def plan_reads(
    batches: Iterable[BatchPlan], cutting: Cutting, on_hardware: Callable[[Video], bool]
) -> list[DecodeRequest]:
    """Fill in each batch's `uses`, and return the reads in the order in which they are needed."""
    batches = list(batches)
    slots = [(batch, slot, clip) for batch in batches for slot, clip in enumerate(batch.clips)]

    def sharing(entry: tuple[BatchPlan, int, Clip]) -> object:
        batch, _, clip = entry
        within = batch.epoch if cutting.across_batches else batch.number
        return clip.video.row, clip.view.region, within

    for _, group in itertools.groupby(slots, sharing):
        run = list(group)
        video, region = run[0][2].video, run[0][2].view.region
        hardware = on_hardware(video)
        wanted = sorted(set().union(*(clip.frames for _, _, clip in run)))
        stretches = cut(wanted, video.info, cutting.length, cutting.step if hardware else None)
        reads = [DecodeRequest(video, region, frames, hardware) for frames in stretches]
        starts = [frames[0] for frames in stretches]
        for batch, slot, clip in run:
            first = 0
            while first < len(clip.frames):
                read = reads[bisect.bisect_right(starts, clip.frames[first]) - 1]
                end = bisect.bisect_right(clip.frames, read.frames[-1])
                batch.uses.setdefault(read, []).append(Use(slot, first, end))
                read.last_batch = batch.number
                first = end
    return list(dict.fromkeys(read for batch in batches for read in batch.uses))
