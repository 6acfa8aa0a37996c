"""From wanted frames to the fewest packets that decode them. These are pure functions."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..scanning.info import VideoInfo
from ..scanning.packets import DROPPABLE, UNEVEN_START, PacketTable

PIXELS_A_PICTURE = 300_000
"""Starting a picture takes an engine as long as decoding so many pixels."""
_PIXELS_A_GPU_RESTART = 4_000_000
_PIXELS_A_CPU_RESTART = 500_000
_MOST_PACKETS_A_CPU_RESTART = 8
PACKETS_TO_PAUSE = 32
"""A decoder gives a picture within so many packets of its own."""
_IS_NEEDED = bytes(not flags & DROPPABLE for flags in range(256))


class Run(NamedTuple):
    """Packets that a decoder takes in one go, starting with a key frame."""

    packets: list[int]
    wanted: dict[int, int]
    """The number of each wanted frame, by the packet that holds it."""
    outputs: list[int] | None
    """The packets whose pictures come out, in that order. None if decoders differ in this."""


class Pause(NamedTuple):
    """Where a decoder has stopped, between two key frames."""

    key: int
    frame: int
    """The last that it gave."""
    packets: list[int]
    """Those that its run had for later frames. The decoder knows which of them it has taken."""
    end: int
    """The packet after its run."""


def key_packets(table: PacketTable, frames: Sequence[int]) -> list[int]:
    """For each of some rising frames, the last key frame that is shown no later than it."""
    if table.facts.needs_counting:
        return [0] * len(frames)

    def key_of(frame: int) -> int:
        rank = table.ranks[table.of_frame[frame]]
        return table.keys[bisect.bisect_right(table.key_ranks, rank, 1) - 1]

    if frames and (key := key_of(frames[0])) == key_of(frames[-1]):
        return [key] * len(frames)
    return list(map(key_of, frames))


def plan_runs(table: PacketTable, frames: Sequence[int], bridge: int = 0) -> list[Run]:
    """The runs for rising frame numbers. Decoded in turn, they give those frames in order.

    A run goes on to a key frame that is up to `bridge` packets ahead, where a new start costs more.
    """
    frames = list(frames)
    if table.facts.needs_counting:
        return [Run(list(range(len(table.sizes))), dict(zip(frames, frames, strict=True)), None)]
    if table.facts.images:
        return [Run(frames, dict(zip(frames, frames, strict=True)), frames)]
    stretches: list[tuple[int, dict[int, int]]] = []
    keys, preambles = key_packets(table, frames), table.preambles
    first, reach = 0, -1
    while first < len(frames):
        key, end = keys[first], bisect.bisect_right(keys, keys[first])
        # A key frame that is decoded anyway, or is next, needs no new start, unless it brings
        # other parameters: FFmpeg would tag the frames before it with those.
        follows = key <= reach or (key == reach + 1 and not _has_leading(table, key))
        if not follows and key <= reach + bridge:
            follows = len(set(preambles[max(0, reach) : key + 1])) == 1
        if not (stretches and follows and preambles[key] == preambles[stretches[-1][0]]):
            stretches.append((key, {}))
        wanted = {table.of_frame[frame]: frame for frame in frames[first:end]}
        stretches[-1][1].update(wanted)
        first, reach = end, max(reach, *wanted)
    return [_run(table, key, wanted) for key, wanted in stretches]


def _has_leading(table: PacketTable, key: int) -> bool:
    """Whether pictures that are shown before a key frame follow it, which a start leaves out."""
    return key + 1 < len(table.ranks) and table.ranks[key + 1] < table.ranks[key]


def _run(table: PacketTable, key: int, wanted: dict[int, int]) -> Run:
    # This runs for every clip beside the model, so the rare cases are looked for only once.
    end, ranks = max(wanted) + 1, table.ranks
    packets = sorted({*_needed(table, key, end), *wanted})
    if table.flags[key] & UNEVEN_START:
        return Run(packets, wanted, None)
    outputs = sorted(packets, key=ranks.__getitem__)
    if outputs[0] == key and ranks[key] >= 0:
        return Run(packets, wanted, outputs)
    if ranks[next(iter(wanted))] >= ranks[key]:
        # Leading pictures depend on what precedes the key frame, and no later one depends on them.
        packets = [p for p in packets if p in wanted or not 0 <= ranks[p] < ranks[key]]
    return _run_of(table, packets, wanted)


def with_pause(table: PacketTable, run: Run, before: Pause | None) -> tuple[Run, Pause | None]:
    """Lengthen a run, so that its frames come out without an end, and later ones can follow them.

    There is no pause if the next frame has another key frame. `before` is the pause from which the
    run goes on. After an uneven start, the `outputs` are the pictures that every decoder gives.
    """
    ranks, top, frame = table.ranks, max(run.wanted), max(run.wanted.values())
    key, rank = key_packets(table, [frame])[0], ranks[table.of_frame[frame]]
    stop = _end_of_group(table, key)
    has_more = frame + 1 < len(table.of_frame) and key_packets(table, [frame + 1]) == [key]
    if table.facts.needs_counting or table.facts.images or not has_more:
        return run, None
    first, fresh = run.packets[0], max(top + 1, before.end if before else 0)
    end = max(fresh, min(stop, top + 1 + PACKETS_TO_PAUSE))
    later = (p for p in range(max(first, top - PACKETS_TO_PAUSE), end) if ranks[p] > rank)
    # No later picture depends on the key frame's leading ones, which may be undecodable. Where they
    # are references, however, the decoder must see them to keep count.
    leading = range(0 if table.flags[key] & UNEVEN_START else ranks[key])
    needed = (p for p in _needed(table, fresh, end) if ranks[p] not in leading)
    least = max(0, ranks[first]) if run.outputs is None else 0
    run = _run_of(table, {*run.packets, *later, *needed}, run.wanted, least)
    rest = [p for p in run.packets if ranks[p] > rank or (ranks[p] < 0 and p > top)]
    return run, Pause(key, frame, rest, end)


def _end_of_group(table: PacketTable, key: int) -> int:
    """The packet after a key frame's last picture, which may be a leading one of the next."""
    after, ranks = bisect.bisect_right(table.keys, key), table.ranks
    if after == len(table.keys):
        return len(ranks)
    stop = table.keys[after]
    near = range(stop, min(stop + PACKETS_TO_PAUSE, len(ranks)))
    return max((p + 1 for p in near if 0 <= ranks[p] < ranks[stop]), default=stop)


def run_after(table: PacketTable, pause: Pause, frames: Sequence[int]) -> Run:
    """For rising frames that come after a pause, and have its key frame."""
    wanted = {table.of_frame[frame]: frame for frame in frames}
    needed = _needed(table, pause.end, max(wanted) + 1)
    return _run_of(table, {*pause.packets, *needed, *wanted}, wanted)


def _needed(table: PacketTable, start: int, end: int) -> Iterable[int]:
    flags = bytes(table.flags[start:end])
    return itertools.compress(range(start, end), flags.translate(_IS_NEEDED))


def _run_of(
    table: PacketTable, packets: Collection[int], wanted: dict[int, int], least_rank: int = 0
) -> Run:
    shown = (packet for packet in packets if table.ranks[packet] >= least_rank)
    return Run(sorted(packets), wanted, sorted(shown, key=table.ranks.__getitem__))


def packets_a_restart(info: VideoInfo, on_gpu: bool) -> int:
    """The packets that take as long to decode as ending one run and starting another."""
    pixels = info.height * info.width
    if on_gpu:
        return _PIXELS_A_GPU_RESTART // (PIXELS_A_PICTURE + pixels)
    return min(_PIXELS_A_CPU_RESTART // pixels, _MOST_PACKETS_A_CPU_RESTART)


def split_at_keys(table: PacketTable, frames: Sequence[int], least: int) -> Sequence[Sequence[int]]:
    """Share rising frames out among decoders, in parts of at least `least` but for the last.

    A part ends where a key frame starts, so nothing is decoded twice.
    """
    if len(frames) <= least:
        return [frames]
    parts: list[list[int]] = [[]]
    last_key = None
    for frame, key in zip(frames, key_packets(table, frames), strict=True):
        if key != last_key and len(parts[-1]) >= least:
            parts.append([])
        parts[-1].append(frame)
        last_key = key
    return parts
