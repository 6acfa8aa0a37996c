"""Decoding runs with FFmpeg, which also tells exactly which frames are damaged."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import av

from ..index.container import make_strict, padded_packet
from ..index.packets import DROPPABLE, PacketTable
from ..planning.runs import Run, key_packets, plan_runs
from ..storage import refuse_if_exhausted
from .reader import PacketReader

Deliver = Callable[[int, av.VideoFrame], None]
Faults = dict[int, str]
"""What is wrong with a file, by the frames that it spoils."""

_DECODER_NAMES = {"av1": "libdav1d"}
_LONGEST_RECOVERY = 600
_MOST_JOINED = 12
_REUSABLE = ("av1", "h264", "hevc", "vp8", "vp9")
"""The MPEG decoders remember the quirks of an encoder from one file to the next."""


class SoftwareDecoder:
    """Belongs to one thread."""

    def __init__(self, check_stop: Callable[[], None] = lambda: None) -> None:
        self._check_stop = check_stop
        self._context: av.VideoCodecContext | None = None
        self._made_for: object = None

    def decode(self, reader: PacketReader, frames: Sequence[int], deliver: Deliver) -> Faults:
        """Deliver rising frames in turn. One may turn out to be spoilt after it was delivered.

        A frame is spoilt by damage in its own packet, or in one that others depend on between its
        key frame and it. So the result does not depend on which frames are asked for together.
        """
        table, faults = reader.table, Faults()
        runs = plan_runs(table, frames)[::-1]
        while runs:
            run = runs.pop()
            delivered, damaged = self._decode_run(reader, run, deliver)
            if run.outputs is None and len(delivered) < len(run.wanted) and not damaged:
                # After a gradual start, FFmpeg shows nothing until the picture is whole.
                end = min(len(table.sizes), run.packets[-1] + _LONGEST_RECOVERY)
                longer = run._replace(packets=list(range(run.packets[0], end)))
                delivered = self._decode_run(reader, longer, deliver)[0]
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

    def _decode_run(
        self, reader: PacketReader, run: Run, deliver: Deliver
    ) -> tuple[set[int], set[int]]:
        if reader.table.info.codec == "av1" and self._decode_joined(reader, run, deliver):
            return set(run.wanted.values()), set()
        if reader.table.facts.standalone:
            packets = map(padded_packet, reader.bare_packets(run))
            return self._feed(self._bare_context(reader.table), reader.table, run, packets, deliver)
        with reader.demuxed(run) as (stream, demuxed):
            make_strict(stream.codec_context)
            # A copy lacks the flag that would have the decoder withhold the picture.
            shown = (padded_packet(p) if p.is_discard else p for p in demuxed)
            return self._feed(stream.codec_context, reader.table, run, shown, deliver)

    def _decode_joined(self, reader: PacketReader, run: Run, deliver: Deliver) -> bool:
        """A short run of AV1 as one packet, which hands over the GIL half as often.

        False if it does not give one sound frame for each packet.
        """
        table = reader.table
        if (
            not table.facts.standalone
            or len(run.packets) > _MOST_JOINED
            or run.outputs != run.packets
        ):
            return False
        packet = padded_packet(b"".join(reader.bare_packets(run)))
        try:
            context = self._bare_context(table)
            frames = context.decode(packet) + context.decode(None)
        except av.FFmpegError:
            return False
        if len(frames) != len(run.packets) or any(frame.is_corrupt for frame in frames):
            return False
        for number, frame in zip(run.packets, frames, strict=True):
            if number in run.wanted:
                deliver(run.wanted[number], frame)
        return True

    def _feed(
        self,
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
        numbered = zip(run.packets, packets, strict=True)
        for number, packet in itertools.chain(numbered, [(run.packets[-1], None)]):
            self._check_stop()
            if packet is not None:
                packet.pts, packet.dts = number, None
            try:
                frames = context.decode(packet)
            except av.FFmpegError as error:
                if isinstance(error, OSError):
                    refuse_if_exhausted(error)
                if table.ranks[number] >= first_rank and not counted:
                    damaged.add(number)
                continue
            for frame in frames:
                source = next(outputs) if counted else frame.pts
                if source is not None and frame.is_corrupt:
                    if not counted and table.ranks[source] >= first_rank:
                        damaged.add(source)
                elif source in run.wanted:
                    deliver(run.wanted[source], frame)
                    delivered.add(run.wanted[source])
            if counted and len(delivered) == len(run.wanted):
                break
        return delivered, damaged

    def _bare_context(self, table: PacketTable) -> av.VideoCodecContext:
        codec, facts = table.info.codec, table.facts
        # Where the format changes, a decoder would carry one part's colour tags into another.
        reusable = codec in _REUSABLE and not table.info.cpu_reason
        made_for = codec, facts.preambles, facts.reorder_depth
        if self._context is not None and made_for == self._made_for and reusable:
            self._context.flush_buffers()
            return self._context
        context = av.CodecContext.create(_DECODER_NAMES.get(codec, codec), "r")
        assert isinstance(context, av.VideoCodecContext)
        make_strict(context)
        context.reorder_depth = facts.reorder_depth
        if facts.codec_tag.strip("\0"):
            context.codec_tag = facts.codec_tag
        self._context, self._made_for = context, made_for if reusable else None
        return context
