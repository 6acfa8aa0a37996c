"""The first pass over a video: through its packets, decoding only as far as the first frame.

A scan wants that frame's size, format and tags, and never its pixels.
"""

import itertools
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace

import av

from ..storage import BufferedFile, StoredFile, Unreadable
from ..workers import check_cancelled
from .bitstream import INSPECTORS, VOP
from .container import EXACT_PICTURES, MAX_PIXELS, kind_of, padded_packet
from .inspector import UNSURE, Inspector, Malformed
from .nal import H264, idr_headers
from .packets import DROPPABLE, ERASED, KEY, UNEVEN_START
from .tags import frame_orientation

_ANY_PICTURES = {**EXACT_PICTURES, "skip_loop_filter": "all"}
_LARGEST_FIRST_PACKET = 2**26
_LONGEST_PACKET_HEADER = 32
_LONGEST_PLACEHOLDER = 19


@dataclass(slots=True)
class Packet:
    position: int
    """As the demuxer reports it, or -1."""
    offset: int
    """Where the data itself starts, if the stream is contiguous."""
    size: int
    checksum: int
    flags: int
    preamble: int
    pts: int | None
    hidden: bool
    """An edit list hides its picture."""
    poc_step: int | None
    """See `Inspector.poc_step`."""
    second_picture: int = 0
    """If it holds two MPEG-4 pictures, where in the packet the second starts."""
    rank: int = -1


@dataclass
class Survey:
    """The packets from the first one at which decoding can start."""

    inspector: Inspector
    first_frame: av.VideoFrame | None
    packets: list[Packet] = field(default_factory=list)
    passed_over: int = 0
    """The packets before those."""
    preambles: dict[bytes, int] = field(default_factory=dict)
    contiguous: bool = True
    malformed: bool = False
    damaged_start: bool = False
    """A packet before the first key frame is malformed, or was a key frame itself."""
    zeroed: bool = False
    reconfigured: bool = False
    has_palette: bool = False

    def describe(self, packet: "av.Packet[av.VideoStream]", file: BufferedFile | None) -> Packet:
        """With a `file`, it looks where in that the packet's data lies."""
        data, inspector = bytes(packet), self.inspector
        has_side_data = next(packet.iter_sidedata(), None) is not None  # Asking by name is slow.
        if has_side_data and packet.has_sidedata("new_extradata"):
            inspector.configure(bytes(packet.get_sidedata("new_extradata")))
            self.reconfigured = True
        try:
            flags = inspector.flags(data, packet.is_keyframe)
            if inspector.is_zeroed(data):
                self.zeroed = True
                flags |= ERASED if inspector.is_erased(data) else 0
        except (Malformed, IndexError):
            flags = 0
            # A recording may well start in the middle of a packet.
            self.malformed |= bool(self.packets)
            self.damaged_start |= not any(row.flags & KEY for row in self.packets)
        if has_side_data and packet.has_sidedata("palette"):
            self.has_palette = True
        elif self.has_palette:  # A start here would lack the colours.
            flags &= ~KEY

        position = -1 if (position := packet.pos) is None else position
        found = -1
        if self.contiguous and position >= 0:
            found = 0 if file is None else file.find(data, position, _LONGEST_PACKET_HEADER)
        self.contiguous = found >= 0
        preamble = self.preambles.setdefault(inspector.preamble, len(self.preambles))
        place = position, position + found, len(data), zlib.crc32(data)
        return Packet(*place, flags, preamble, packet.pts, packet.is_discard, inspector.poc_step)


def survey_packets(
    stream: av.VideoStream, file: BufferedFile, first_frame: av.VideoFrame | None
) -> Survey:
    """A `first_frame` is known of H.264 in MP4, whose packets lie just where the demuxer says."""
    container, context = stream.container, stream.codec_context
    assert isinstance(container, av.container.InputContainer)
    if first_frame is None:
        context.thread_count, context.options = 1, dict(_ANY_PICTURES)
    codec, kind = context.codec.canonical_name, kind_of(stream)
    survey = Survey(INSPECTORS.get(codec, Inspector)(context.extradata or b""), first_frame)
    packets, cut_off, start = survey.packets, False, None
    searched = file if first_frame is None else None
    for packet in container.demux(stream):
        check_cancelled()
        if packet.size:
            cut_off = packet.is_corrupt
            survey.malformed |= cut_off
            row = survey.describe(packet, searched)
            if codec == "apng":  # Each frame is drawn over the ones before, however it is marked.
                row.flags = 0 if packets else KEY
            if codec == "mpeg4" and (data := bytes(packet)).count(VOP) > 1:
                row.second_picture = data.find(VOP, data.find(VOP) + len(VOP))
            # H.264 can also recover gradually, from a picture that only its parser marks.
            # AV1's first key frame may be a hidden one, so decoding must tell if it is damaged.
            by_mark = codec == "h264" or (codec == "av1" and not packets)
            if start is None and (row.flags & KEY or (by_mark and packet.is_keyframe)):
                start = len(packets)
            packets.append(row)
        if survey.first_frame is None and start is not None:
            with suppress(av.InvalidDataError):  # It may depend on a picture before the start.
                survey.first_frame = next(iter(stream.decode(packet)), None)
    if kind == "mov" and len(stream.index_entries) > len(packets):
        cut_off |= sum(entry.size > 0 for entry in stream.index_entries) > len(packets)
    if cut_off:
        raise Unreadable(f"is cut off after {len(packets)} frames")
    if not packets:
        raise Unreadable("has no frame that can be decoded")
    if start and codec != "h264" and kind in ("mov", "matroska"):
        survey.damaged_start |= _is_indexed_as_key(stream, packets[0])
    survey.passed_over = start or 0
    del packets[: survey.passed_over]
    if not packets[0].flags & KEY:
        packets[0].flags = KEY | UNEVEN_START | UNSURE
    return survey


def _is_indexed_as_key(stream: av.VideoStream, first: Packet) -> bool:
    """An MP4 without a table of key frames calls every packet one, and so tells nothing."""
    entries = list(itertools.islice(stream.index_entries, 2))
    if not entries or not entries[0].is_keyframe:
        return False
    if kind_of(stream) == "mov":
        return not entries[-1].is_keyframe
    return entries[0].timestamp == first.pts


def frame_from_headers(stream: av.VideoStream, file: StoredFile) -> av.VideoFrame | None:
    """A first frame without pixels, if this is H.264 in MP4 that starts with an IDR picture.

    Whole pictures would take most of a scan's time, so the decoder is given only the headers.
    """
    context = stream.codec_context
    if context.name != "h264" or not stream.index_entries:
        return None
    length_bytes = H264(context.extradata or b"").length_bytes
    entry, size = stream.index_entries[0], (context.width, context.height)
    if not length_bytes or entry.size > _LARGEST_FIRST_PACKET:
        return None
    context.thread_count = 1
    context.options = _ANY_PICTURES | {"ec": "0", "max_pixels": str(2 * MAX_PIXELS)}
    with suppress(Malformed, av.FFmpegError):
        headers = idr_headers(file.read(entry.pos, entry.pos + entry.size)[0], length_bytes)
        for frame in context.decode(padded_packet(headers)) or context.decode(None):
            # A rotation on a frame that an edit list hides may not hold for those that are shown.
            in_doubt = entry.is_discard and frame_orientation(frame)
            return frame if (frame.width, frame.height) == size and not in_doubt else None
    return None


def unpack_b_frames(packets: list[Packet]) -> list[Packet] | None:
    """A packet for each picture of a packed MPEG-4 stream, if the stream allows it.

    DivX and Xvid put a B-frame into the packet before it, and fill the gap with a placeholder.
    FFmpeg decodes each waiting picture when the next packet comes, so it takes that one's place.
    """
    unpacked, waiting = [], None
    for packet in packets:
        own = offset, size, flags = packet.offset, packet.size, packet.flags
        if second := packet.second_picture:
            if waiting:
                return None
            size, waiting = second, (offset + second, size - second, DROPPABLE)
        elif waiting:
            if flags != DROPPABLE and size > _LONGEST_PLACEHOLDER:
                return None
            (offset, size, flags), waiting = waiting, own if flags == DROPPABLE else None
        unpacked.append(replace(packet, offset=offset, size=size, flags=flags))
    return unpacked
