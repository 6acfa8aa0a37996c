"""The order in which a video's pictures are shown: from its timestamps, or else by decoding."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import av
import av.video
from av.video.frame import PictureType

from ..storage import StoredFile
from .bitstream import LAYER_SHIFT, LEADING, OPEN, SKIPPED_AT_START, SPLICED, UNSURE
from .container import make_strict, open_container, padded_packet
from .packets import DROPPABLE, KEY, SHOWN, UNEVEN_START
from .survey import Packet, Survey

_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")


def timestamps_give_order(survey: Survey, codec: str, kind: str, may_reorder: bool) -> bool:
    """Whether each packet is one picture, and sorting by timestamp gives the display order."""
    packets, first = survey.packets, survey.first_frame
    times = {packet.time for packet in packets if packet.time is not None}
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
    if any(packet.distance is not None for packet in packets):
        places = {time: place for place, time in enumerate(sorted(times))}
        for before, packet in itertools.pairwise(packets):
            if packet.distance not in (None, places[packet.time or 0] - places[before.time or 0]):
                return False
    # B-frames that were copied from a format without display times are stamped in decoding order.
    starts = [number for number, packet in enumerate(packets) if packet.flags & KEY]
    rising, highest = [], None
    for start, end in itertools.pairwise([*starts, len(packets)]):
        group = packets[start:end]
        stamps = [packet.time or 0 for packet in group]
        if highest is not None and min(stamps) < highest:  # Cuts were joined, and overlap.
            return False
        # A picture that is stamped before its key frame must be one that can be shown before it.
        early = (packet for packet in group if (packet.time or 0) < stamps[0])
        may_lead = min(stamps) == stamps[0] or group[0].flags & OPEN
        if not (may_lead or all(packet.flags & LEADING for packet in early)):
            return False
        highest = max(stamps)
        rising.append(stamps == sorted(stamps))
        if rising[-1] and any(packet.flags & DROPPABLE for packet in group):
            return False
    return not (may_reorder and all(rising) and len(packets) > len(starts) + 1)


def _is_shown_first(frame: av.VideoFrame, packets: list[Packet]) -> bool:
    """A frame that was made from the first packet's headers has no time, and may be hidden."""
    if frame.pts is None:
        return packets[0].time == min([packet.time or 0 for packet in packets])
    return frame.pts == min((p.time or 0 for p in packets if not p.hidden), default=None)


@dataclass
class Decoded:
    """What decoding the whole of a video showed."""

    sources: list[int | None] = field(default_factory=list)
    """For each picture that came out, the packet that it came from."""
    intra: set[int | None] = field(default_factory=set)
    bidirectional: set[int | None] = field(default_factory=set)
    first_frame: av.VideoFrame | None = None
    formats: set[tuple[int, int, str, int, int]] = field(default_factory=set)
    interlaced: bool = False
    corrupt: bool = False
    failed_start: bool = False
    """A packet could not be decoded, and the reason is not that the recording starts late."""
    reorder_depth: int = 0
    restarts: set[int] = field(default_factory=set)
    """Key frames that only a decoder without earlier pictures can take."""


def decode_all(
    file: StoredFile, index: int, survey: Survey, check_stop: Callable[[], None]
) -> Decoded:
    """Raises FFmpeg's error for a packet that cannot be decoded, unless a splice explains it."""
    first_try = _decode(file, index, survey, check_stop, None)
    if not first_try.restarts:
        return first_try
    return _decode(file, index, survey, check_stop, first_try.restarts)


def _decode(
    file: StoredFile,
    index: int,
    survey: Survey,
    check_stop: Callable[[], None],
    restarts: set[int] | None,
) -> Decoded:
    """Each packet gets its number as its timestamp, so that its picture can be recognised.

    Without `restarts`, it collects the open key frames after which decoding fails.
    """
    found, key = Decoded(restarts=set(restarts or ())), 0
    with open_container(file) as container:
        stream = container.streams[index]
        assert isinstance(stream, av.video.VideoStream)
        context = stream.codec_context
        make_strict(context)
        demuxed = (packet for packet in container.demux(stream) if packet.size)
        usable = itertools.islice(demuxed, survey.passed_over, None)
        for number, (row, packet) in enumerate(zip(survey.packets, usable, strict=False)):
            check_stop()
            key = number if row.flags & KEY else key
            if number in found.restarts:
                _note(found, context.decode(None))
                context.flush_buffers()
            # A copy lacks the flag that would have the decoder withhold the picture.
            packet = padded_packet(packet) if packet.is_discard else packet
            packet.pts, packet.dts = number, None
            try:
                _note(found, context.decode(packet))
            except av.InvalidDataError:
                in_first_group = context.name == "hevc" and not (key or row.flags & LEADING)
                must_decode = not survey.passed_over and (number == 0 or in_first_group)
                found.failed_start |= not found.sources and (must_decode or survey.malformed)
                # Pictures straight after a start or a splice may depend on ones before it.
                if not found.sources or row.flags & SKIPPED_AT_START:
                    continue
                if restarts is not None or survey.packets[key].distance is None:
                    raise
                found.restarts.add(key)
        _note(found, context.decode(None))
        found.reorder_depth = context.reorder_depth
    return found


def _note(found: Decoded, frames: list[av.VideoFrame]) -> None:
    for frame in frames:
        found.first_frame = found.first_frame or frame
        found.sources.append(frame.pts)
        if frame.key_frame or frame.pict_type == PictureType.I:
            found.intra.add(frame.pts)
        elif frame.pict_type == PictureType.B:
            found.bidirectional.add(frame.pts)
        found.formats.add(
            (frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range)
        )
        found.interlaced |= frame.interlaced_frame
        found.corrupt |= frame.is_corrupt


def keep_lower_layers(packets: list[Packet]) -> None:
    """HEVC's "not a reference" holds within a temporal layer. Higher ones may still use it."""
    top = max(packet.flags >> LAYER_SHIFT for packet in packets)
    for packet in packets:
        if packet.flags >> LAYER_SHIFT < top:
            packet.flags &= ~DROPPABLE


def start_before_joints(packets: list[Packet]) -> bool:
    """Whether open-GOP H.264 was spliced. If so, no clip starts at a joint or just before one.

    What FFmpeg shows after a joint depends on the earlier pictures, and a start at an open key
    frame leaves some of those out.
    """
    keys = [packet for packet in packets[1:] if packet.flags & KEY]
    joints = [number for number, key in enumerate(keys) if key.flags & SPLICED]
    for number in joints:
        for key in keys[max(0, number - 1) : number + 1]:
            if key.flags & OPEN:
                key.flags = UNSURE
    return bool(joints)


def settle_flags(codec: str, packets: list[Packet], decoded: Decoded, standalone: bool) -> None:
    """Correct the flags from the headers, now that the order of the pictures is known."""
    key, highest = packets[0], -1
    for number, packet in enumerate(packets):
        if packet.rank >= 0 and not packet.hidden:
            packet.flags |= SHOWN
        elif packet.rank < 0 and packet.flags & SKIPPED_AT_START:
            packet.flags |= DROPPABLE
        if decoded.interlaced or (codec == "mpeg4" and not standalone):
            # A second field, or a packed picture, may be in a packet that seems unwanted.
            packet.flags &= ~DROPPABLE
        # An intra picture is no place to start if one before it is shown after it.
        doubted = decoded.formats and number not in decoded.intra
        if number and (doubted or packet.rank <= highest):
            packet.flags &= ~KEY
        if packet.rank > highest:
            highest = packet.rank
        if packet.flags & KEY:
            key = packet
        elif key.flags & OPEN and packet.rank < key.rank and not packet.flags & DROPPABLE:
            key.flags |= UNEVEN_START
    if codec == "mpeg4" and standalone:
        _drop_empty_pictures(packets)


def _drop_empty_pictures(packets: list[Packet]) -> None:
    """MPEG-4 can mark a frame as not coded. That matters only to the timing of B-frames."""
    following = [False, False]
    for packet in reversed(packets[1:]):
        if packet.rank >= 0:
            following = [bool(packet.flags & DROPPABLE), following[0]]
        elif not any(following):
            packet.flags |= DROPPABLE


def goes_back(before: Packet, packet: Packet) -> bool:
    """Whether an open HEVC key frame starts a part whose pictures mingle with the earlier ones."""
    return packet.distance is not None and (packet.distance <= 0 or 0 <= packet.rank < before.rank)


def keep_splices_whole(packets: list[Packet], restarts: set[int]) -> None:
    """Have each clip decoded as the scan decoded it.

    Across a splice, two pictures can have one number, and leaving out any picture changes whether
    they meet in the decoder. A start at the open key frame just before it would leave some out.
    """
    step, added = max(packet.preamble for packet in packets) + 1, 0
    open_key = None
    for number, (before, packet) in enumerate(itertools.pairwise(packets), 1):
        if number in restarts:
            added += step  # A decoder starts anew at a key frame with another preamble.
        elif open_key is not None and goes_back(before, packet):
            open_key.flags &= ~KEY
        if packet.flags & KEY:
            open_key = None if packet.distance is None or number in restarts else packet
        packet.flags &= ~DROPPABLE
        packet.preamble += added
