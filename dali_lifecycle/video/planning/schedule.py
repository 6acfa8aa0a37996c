"""Which decoder takes which read. This decides speed alone, never what a batch holds."""

import math
from collections.abc import Hashable, Sequence

from .reads import DecodeRequest

# Measured on an H200. The driver makes and destroys one decoder at a time.
CREATE_SECONDS = 0.045
DESTROY_SECONDS = 0.03
SECONDS_A_FRAME = 0.00018
SECONDS_A_PIXEL = 0.57e-9
# A change of format also holds up the other lanes' changes, and is likely to be undone.
_CHANGE_SECONDS = 3 * (CREATE_SECONDS + DESTROY_SECONDS)


def decode_seconds(read: DecodeRequest) -> float:
    info = read.video.info
    frames = read.frames[-1] - info.key_before(read.frames[0]) + 4
    return frames * (SECONDS_A_FRAME + SECONDS_A_PIXEL * info.width * info.height)


def hardware_lanes(reads: Sequence[DecodeRequest], lanes: int) -> list[int]:
    """For each read, the lane that would start it first.

    Lanes join one by one and leave one by one, so that decoders are made and destroyed while the
    others work. Little work therefore gets few decoders.
    """
    costs = [decode_seconds(read) for read in reads]
    work_left = sum(costs)
    free = [CREATE_SECONDS * lane for lane in range(lanes)]
    formats = [0] * lanes
    numbers: dict[Hashable, int] = {}
    # A lane runs only so far ahead of the consumer.
    delivered = [0.0] * (2 * lanes)
    chosen = []
    for read, cost in zip(reads, costs, strict=True):
        wanted = numbers.setdefault(read.video.info.format, len(numbers) + 1)
        staying = max(len(numbers), math.ceil(math.sqrt(2 * max(work_left, 0) / DESTROY_SECONDS)))
        earliest = delivered[-2 * lanes]
        starts = [
            (at if at > earliest else earliest) + (_CHANGE_SECONDS if 0 != held != wanted else 0)
            for at, held in zip(free[:staying], formats, strict=False)
        ]
        lane = starts.index(min(starts))
        free[lane], formats[lane] = starts[lane] + cost, wanted
        delivered.append(max(free[lane], delivered[-1]))
        work_left -= cost
        chosen.append(lane)
    return chosen


def software_lanes(reads: Sequence[DecodeRequest], lanes: int) -> list[int]:
    """For each read, the least busy lane, or the one whose decoder stands just before it."""
    busy = [0.0] * lanes
    chosen: list[int] = []
    for previous, read in zip([None, *reads], reads, strict=False):
        first = read.frames[0]
        follows = (
            previous is not None
            and previous.video is read.video
            and read.video.info.key_before(first) <= previous.frames[-1] < first
        )
        chosen.append(chosen[-1] if follows else busy.index(min(busy)))
        busy[chosen[-1]] += decode_seconds(read)
    return chosen
