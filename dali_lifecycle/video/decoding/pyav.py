"""Decoding runs with PyAV, which also tells exactly which frames are damaged."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import av

from ..planning.runs import Run, key_packets, plan_runs
from ..reading.packets import PacketReader, read_picture
from ..scanning.bitstream import INSPECTORS
from ..scanning.container import (
    Messages,
    decoder_complains,
    holding_the_log,
    listening,
    make_strict,
    padded_packet,
)
from ..scanning.images import frame_fault
from ..scanning.info import DAMAGE
from ..scanning.packets import DROPPABLE, ERASED, PacketTable
from ..storage import Changed, Unreadable, refuse_if_exhausted
from ..workers import check_cancelled

Deliver = Callable[[int, av.VideoFrame], None]
Faults = dict[int, str]
"""What is wrong with a file, by the frames that it spoils."""

_FULL_RANGE = 2
_LONGEST_RECOVERY = 600


def decoder_name(codec: str) -> str:
    return "libdav1d" if codec == "av1" else codec


def decode_frames(reader: PacketReader, frames: Sequence[int], deliver: Deliver) -> Faults:
    """Deliver rising frames in turn. One may turn out to be spoilt after it was delivered.

    A frame is spoilt by damage in its own packet, or in one that others depend on between its
    key frame and it. So the result does not depend on which frames are asked for together.
    """
    table, faults = reader.table, Faults()
    if table.facts.images:
        return _decode_images(reader, frames, deliver)
    runs = plan_runs(table, frames)[::-1]
    while runs:
        run = runs.pop()
        delivered, damaged = _decode_run(reader, run, deliver)
        if run.outputs is None and len(delivered) < len(run.wanted) and not damaged:
            # After a gradual start, FFmpeg shows nothing until the picture is whole.
            end = min(len(table.sizes), run.packets[-1] + _LONGEST_RECOVERY)
            longer = run._replace(packets=list(range(run.packets[0], end)))
            delivered = _decode_run(reader, longer, deliver)[0]
        if len(delivered) == len(run.wanted) and not damaged:
            continue
        wanted = list(run.wanted.values())
        broken = min((p for p in damaged if not table.flags[p] & DROPPABLE), default=None)
        again = []
        for (packet, frame), key in zip(
            run.wanted.items(), key_packets(table, wanted), strict=True
        ):
            if broken is not None and broken < key:
                again.append(frame)
            elif packet in damaged or (broken is not None and broken <= packet):
                faults[frame] = f"is damaged at or before frame {frame}"
            elif frame not in delivered:
                faults[frame] = f"is damaged: frame {frame} is missing"
        runs += plan_runs(table, again)[::-1] if again else []
    return faults


def _decode_run(reader: PacketReader, run: Run, deliver: Deliver) -> tuple[set[int], set[int]]:
    if reader.table.facts.standalone:
        packets = map(padded_packet, reader.standalone_packets(run))
        return _feed(_new_context(reader.table), reader.table, run, packets, deliver)
    with reader.demuxed(run) as (stream, demuxed):
        make_strict(stream.codec_context)
        # A copy lacks the flag that would have the decoder withhold the picture.
        shown = (padded_packet(p) if p.is_discard else p for p in demuxed)
        return _feed(stream.codec_context, reader.table, run, shown, deliver)


@holding_the_log()
def _feed(
    context: av.VideoCodecContext,
    table: PacketTable,
    run: Run,
    packets: Iterable["av.Packet[Any]"],
    deliver: Deliver,
) -> tuple[set[int], set[int]]:
    """Returns the frames that were delivered, and the packets that were found damaged."""
    delivered: set[int] = set()
    damaged: set[int] = set()
    counted, outputs = table.facts.needs_counting, itertools.count()
    # Pictures that are shown before the key frame may fail without harm to the wanted ones.
    first_rank = max(0, table.ranks[run.packets[0]])
    # These codecs' decoders mark all damage that they find, and log much that is harmless.
    marks_damage = table.info.codec in INSPECTORS
    context.open(strict=False)
    came_out: set[int | None] = set()
    numbered = zip(run.packets, packets, strict=True)
    for number, packet in itertools.chain(numbered, [(run.packets[-1], None)]):
        check_cancelled()
        if packet is not None:
            packet.pts, packet.dts = number, None
        try:
            with nullcontext(Messages()) if marks_damage else listening() as messages:
                frames = context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                refuse_if_exhausted(error)
            if table.ranks[number] >= first_rank and not counted:
                damaged.add(number)
            continue
        if decoder_complains(messages) and table.ranks[number] >= first_rank and not counted:
            damaged.add(number)
        for frame in frames:
            source = next(outputs) if counted else frame.pts
            came_out.add(source)
            if source is not None and frame.is_corrupt:
                if not counted and table.ranks[source] >= first_rank:
                    damaged.add(source)
            elif source in run.wanted:
                deliver(run.wanted[source], frame)
                delivered.add(run.wanted[source])
        if counted and len(delivered) == len(run.wanted):
            break
    if table.info.cpu_reason == DAMAGE:  # A destroyed packet may be passed over in silence.
        damaged.update(set(run.outputs or ()) - came_out)
        erased = (packet for packet in run.packets if table.flags[packet] & ERASED)
        damaged.update(packet for packet in erased if table.ranks[packet] >= first_rank)
    return delivered, damaged


def _decode_images(reader: PacketReader, frames: Sequence[int], deliver: Deliver) -> Faults:
    faults = Faults()
    for frame in frames:
        try:
            deliver(frame, read_picture(reader.file, reader.table, frame))
        except Changed:
            raise
        except Unreadable as error:
            faults[frame] = frame_fault(reader.table.facts.images[frame], error)
    return faults


def _new_context(table: PacketTable) -> av.VideoCodecContext:
    """core/ffmpeg.h sets its decoders up in the same way."""
    facts = table.facts
    context = av.CodecContext.create(decoder_name(table.info.codec), "r")
    assert isinstance(context, av.VideoCodecContext)
    make_strict(context)
    context.reorder_depth = facts.reorder_depth
    if facts.pixel_format.startswith("yuvj"):
        context.color_range = _FULL_RANGE
    if facts.codec_tag.strip("\0"):
        context.codec_tag = facts.codec_tag
    return context
