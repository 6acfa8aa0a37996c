"""The order in which a video's pictures are shown, and what follows for its packets' flags.

The order comes from the timestamps where those are beyond doubt, and else from decoding it all.
"""

import itertools
from dataclasses import dataclass, field

import av
from av.video.frame import PictureType

from ..storage import StoredFile
from ..workers import check_cancelled
from .bitstream import INSPECTORS
from .container import kind_of, make_strict, open_container, padded_packet
from .inspector import LAYER_SHIFT, LEADING, OPEN, RASL, SPLICED, UNSURE
from .packets import DROPPABLE, ERASED, KEY, SHOWN, UNEVEN_START
from .survey import Packet, Survey, unpack_b_frames

_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")


@dataclass
class Order:
    sources: list[int | None] = field(default_factory=list)
    """For each picture that comes out of a decoder, the packet that it comes from."""
    first_frame: av.VideoFrame | None = None
    damaged: bool = False
    packets: list[int] = field(default_factory=list)
    """The `sources` that are known."""
    needs_counting: bool = False
    standalone: bool = False
    """For these two, see `StreamFacts`."""
    spliced: bool = False
    """Parts with open GOPs were joined without encoding them again."""

    # Only decoding shows the rest.
    intra: set[int | None] = field(default_factory=set)
    b_frames: set[int | None] = field(default_factory=set)
    formats: set[tuple[int, int, str, int, int]] = field(default_factory=set)
    interlaced: bool = False
    failed_start: bool = False
    """A packet could not be decoded, and the reason is not that the recording starts late."""
    reorder_depth: int = 0
    restarts: set[int] = field(default_factory=set)
    """Key frames that only a decoder without earlier pictures can take."""

    def note(self, frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            self.first_frame = self.first_frame or frame
            self.sources.append(frame.pts)
            if frame.key_frame or frame.pict_type == PictureType.I:
                self.intra.add(frame.pts)
            elif frame.pict_type == PictureType.B:
                self.b_frames.add(frame.pts)
            colours = frame.format.name, frame.colorspace, frame.color_range
            self.formats.add((frame.width, frame.height, *colours))
            self.interlaced |= frame.interlaced_frame
            self.damaged |= frame.is_corrupt


def display_order(file: StoredFile, stream: av.VideoStream, survey: Survey) -> Order:
    """It also gives the survey's packets their ranks and their final flags."""
    packets, codec = survey.packets, stream.codec_context.codec.canonical_name
    if codec == "hevc":
        _keep_lower_layers(packets)
    spliced = codec == "h264" and _start_before_splices(packets)
    if _pts_give_order(survey, codec, kind_of(stream), stream.codec_context.has_b_frames):
        times = [packet.pts or 0 for packet in packets]
        numbers = sorted(range(len(packets)), key=times.__getitem__)
        order = Order(list(numbers), survey.first_frame, survey.zeroed and codec != "av1", numbers)
    else:
        order = _decode(file, stream.index, survey, None)
        if order.restarts:
            order = _decode(file, stream.index, survey, order.restarts)
        order.packets = [n for n in order.sources if n is not None and 0 <= n < len(packets)]
        order.needs_counting = len(set(order.packets)) < len(order.sources)
    regular = codec in INSPECTORS and not order.needs_counting
    if regular and codec == "mpeg4" and any(packet.second_picture for packet in packets):
        regular = _unpack_as_decoded(survey, order)
    for rank, number in enumerate(dict.fromkeys(order.packets)):
        packets[number].rank = rank
    spliced |= codec == "hevc" and any(map(_goes_back, packets, packets[1:]))
    order.spliced = spliced or bool(order.restarts)
    order.damaged |= survey.malformed
    order.damaged |= survey.zeroed and any(packet.flags & ERASED for packet in packets)
    order.standalone = regular and not order.damaged and not order.spliced
    _settle_flags(codec, packets, order)
    if order.spliced:
        _keep_splices_whole(packets, order.restarts)
    return order


def _pts_give_order(survey: Survey, codec: str, kind: str, may_reorder: bool) -> bool:
    """Whether each packet is one picture, and sorting by PTS gives the display order."""
    packets, first = survey.packets, survey.first_frame
    times = {packet.pts for packet in packets if packet.pts is not None}
    if (
        kind not in ("mov", "matroska")
        or codec not in _ONE_FRAME_A_PACKET
        or (codec in ("h264", "hevc") and not survey.inspector.length_bytes)
        or first is None
        or first.interlaced_frame
        or len(times) < len(packets)
        or any(packet.flags & UNSURE for packet in packets)
        or not _is_shown_first(first, packets)
    ):
        return False
    # At a splice, a key frame's own number disagrees with its timestamp.
    if any(packet.poc_step is not None for packet in packets):
        places = {time: place for place, time in enumerate(sorted(times))}
        for before, packet in itertools.pairwise(packets):
            if packet.poc_step not in (None, places[packet.pts or 0] - places[before.pts or 0]):
                return False
    # B-frames that were copied from a format without display times are stamped in decoding order.
    starts = [number for number, packet in enumerate(packets) if packet.flags & KEY]
    rising, highest = [], None
    for start, end in itertools.pairwise([*starts, len(packets)]):
        gop = packets[start:end]
        stamps = [packet.pts or 0 for packet in gop]
        if highest is not None and min(stamps) < highest:  # Cuts were joined, and overlap.
            return False
        # A picture that is stamped before its key frame must be one that can be shown before it.
        early = (packet for packet in gop if (packet.pts or 0) < stamps[0])
        may_lead = min(stamps) == stamps[0] or gop[0].flags & OPEN
        if not (may_lead or all(packet.flags & LEADING for packet in early)):
            return False
        highest = max(stamps)
        rising.append(stamps == sorted(stamps))
        if rising[-1] and any(packet.flags & DROPPABLE for packet in gop):
            return False
    return not (may_reorder and all(rising) and len(packets) > len(starts) + 1)


def _is_shown_first(frame: av.VideoFrame, packets: list[Packet]) -> bool:
    """A frame that was made from the first packet's headers has no time, and may be hidden."""
    if frame.pts is None:
        return packets[0].pts == min([packet.pts or 0 for packet in packets])
    return frame.pts == min((p.pts or 0 for p in packets if not p.hidden), default=None)


def _decode(file: StoredFile, index: int, survey: Survey, restarts: set[int] | None) -> Order:
    """Each packet gets its number as its PTS, so that its picture can be recognised.

    Without `restarts`, it collects the open key frames after which decoding fails. For any other
    packet that cannot be decoded, it raises FFmpeg's error.
    """
    found, key = Order(restarts=set(restarts or ())), 0
    with open_container(file) as container:
        stream = container.streams[index]
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        make_strict(context)
        demuxed = (packet for packet in container.demux(stream) if packet.size)
        usable = itertools.islice(demuxed, survey.passed_over, None)
        for number, (row, packet) in enumerate(zip(survey.packets, usable, strict=False)):
            check_cancelled()
            key = number if row.flags & KEY else key
            if number in found.restarts:
                found.note(context.decode(None))
                context.flush_buffers()
            # A copy lacks the flag that would have the decoder withhold the picture.
            packet = padded_packet(packet) if packet.is_discard else packet
            packet.pts, packet.dts = number, None
            try:
                found.note(context.decode(packet))
            except av.InvalidDataError:
                in_first_gop = context.name == "hevc" and not (key or row.flags & LEADING)
                must_decode = not survey.passed_over and (number == 0 or in_first_gop)
                found.failed_start |= not found.sources and (must_decode or survey.malformed)
                # Pictures straight after a start or a splice may depend on ones before it.
                if not found.sources or row.flags & RASL:
                    continue
                if restarts is not None or survey.packets[key].poc_step is None:
                    raise
                found.restarts.add(key)
        found.note(context.decode(None))
        found.reorder_depth = context.reorder_depth
    return found


def _unpack_as_decoded(survey: Survey, order: Order) -> bool:
    """Take packed MPEG-4 pictures apart, if their headers then tell what the decoder did."""
    unpacked = survey.contiguous and unpack_b_frames(survey.packets)
    if not unpacked:
        return False
    droppable = {number for number, packet in enumerate(unpacked) if packet.flags == DROPPABLE}
    if matches := droppable.intersection(order.sources) == order.b_frames:
        survey.packets[:] = unpacked
    return matches


def _keep_lower_layers(packets: list[Packet]) -> None:
    """HEVC's "not a reference" holds within a temporal layer. Higher ones may still use it."""
    top = max(packet.flags >> LAYER_SHIFT for packet in packets)
    for packet in packets:
        if packet.flags >> LAYER_SHIFT < top:
            packet.flags &= ~DROPPABLE


def _start_before_splices(packets: list[Packet]) -> bool:
    """Whether open-GOP H.264 was spliced. If so, no clip starts at a splice or just before one.

    What FFmpeg shows after a splice depends on the earlier pictures, and a start at an open key
    frame leaves some of those out.
    """
    keys = [packet for packet in packets[1:] if packet.flags & KEY]
    splices = [number for number, key in enumerate(keys) if key.flags & SPLICED]
    for number in splices:
        for key in keys[max(0, number - 1) : number + 1]:
            if key.flags & OPEN:
                key.flags = UNSURE
    return bool(splices)


def _settle_flags(codec: str, packets: list[Packet], order: Order) -> None:
    """Correct the flags from the headers, now that the order of the pictures is known."""
    key, highest = packets[0], -1
    for number, packet in enumerate(packets):
        if packet.rank >= 0 and not packet.hidden:
            packet.flags |= SHOWN
        elif packet.rank < 0 and packet.flags & RASL:
            packet.flags |= DROPPABLE
        if order.interlaced or (codec == "mpeg4" and not order.standalone):
            # A second field, or a packed picture, may be in a packet that seems unwanted.
            packet.flags &= ~DROPPABLE
        # An intra picture is no place to start if one before it is shown after it.
        doubted = order.formats and number not in order.intra
        if number and (doubted or packet.rank <= highest):
            packet.flags &= ~KEY
        if packet.rank > highest:
            highest = packet.rank
        if packet.flags & KEY:
            key = packet
        elif key.flags & OPEN and packet.rank < key.rank and not packet.flags & DROPPABLE:
            key.flags |= UNEVEN_START
    if codec == "mpeg4" and order.standalone:
        _drop_empty_pictures(packets)


def _drop_empty_pictures(packets: list[Packet]) -> None:
    """MPEG-4 can mark a frame as not coded. That matters only to the timing of B-frames."""
    following = [False, False]
    for packet in reversed(packets[1:]):
        if packet.rank >= 0:
            following = [bool(packet.flags & DROPPABLE), following[0]]
        elif not any(following):
            packet.flags |= DROPPABLE


def _goes_back(before: Packet, packet: Packet) -> bool:
    """Whether an open HEVC key frame starts a part whose pictures mingle with the earlier ones."""
    return packet.poc_step is not None and (packet.poc_step <= 0 or 0 <= packet.rank < before.rank)


def _keep_splices_whole(packets: list[Packet], restarts: set[int]) -> None:
    """Have each clip decoded as the scan decoded it.

    Across a splice, two pictures can have one number, and leaving out any picture changes whether
    they meet in the decoder. A start at the open key frame just before it would leave some out.
    """
    step, added = max(packet.preamble for packet in packets) + 1, 0
    open_key = None
    for number, (before, packet) in enumerate(itertools.pairwise(packets), 1):
        if number in restarts:
            added += step  # A decoder starts anew at a key frame with another preamble.
        elif open_key is not None and _goes_back(before, packet):
            open_key.flags &= ~KEY
        if packet.flags & KEY:
            open_key = None if packet.poc_step is None or number in restarts else packet
        packet.flags &= ~DROPPABLE
        packet.preamble += added
