"""The first pass over a video: through its packets, decoding only as far as the first frame."""

import itertools
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import av
import av.container
import av.video

from ..storage import BufferedFile, StoredFile, Unreadable
from .bitstream import INSPECTORS, UNSURE, VOP, Inspector
from .container import EXACT_PICTURES, MAX_PIXELS, padded_packet
from .nal import Malformed, read_configuration, split_units
from .packets import DROPPABLE, KEY, UNEVEN_START
from .tags import frame_orientation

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
    time: int | None
    hidden: bool
    """An edit list hides its picture."""
    distance: int | None
    """See `Inspector.distance`."""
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
    second_pictures: dict[int, int] = field(default_factory=dict)
    """For MPEG-4 packets that hold two pictures, where in the packet the second starts."""


def survey_packets(
    container: av.container.InputContainer,
    stream: av.video.VideoStream,
    file: BufferedFile,
    check_stop: Callable[[], None],
    first_frame: av.VideoFrame | None,
) -> Survey:
    """A `first_frame` is known of H.264 in MP4, whose packets lie just where the demuxer says."""
    context = stream.codec_context
    if first_frame is None:
        set_up_decoder(stream)
    codec = context.codec.canonical_name
    survey = Survey(INSPECTORS.get(codec, Inspector)(context.extradata or b""), first_frame)
    cut_off, start, lies_as_reported = False, None, first_frame is not None
    for packet in container.demux(stream):
        check_stop()
        if packet.size:
            cut_off = packet.is_corrupt
            survey.malformed |= cut_off
            row = _describe(survey, packet, None if lies_as_reported else file)
            if codec == "apng":  # Each frame is drawn over the ones before, however it is marked.
                row.flags = 0 if survey.packets else KEY
            if codec == "mpeg4":
                _note_second_picture(survey, bytes(packet))
            # H.264 can also recover gradually, from a picture that only its parser marks.
            # AV1's first key frame may be a hidden one, so decoding must tell if it is damaged.
            by_mark = codec == "h264" or (codec == "av1" and not survey.packets)
            if start is None and (row.flags & KEY or (by_mark and packet.is_keyframe)):
                start = len(survey.packets)
            survey.packets.append(row)
        if survey.first_frame is None and start is not None:
            survey.first_frame = next_frame(stream, packet)
    if container.format.name.startswith("mov") and len(stream.index_entries) > len(survey.packets):
        cut_off |= sum(entry.size > 0 for entry in stream.index_entries) > len(survey.packets)
    if cut_off:
        raise Unreadable(f"is cut off after {len(survey.packets)} frames")
    if not survey.packets:
        raise Unreadable("has no frame that can be decoded")
    if start and codec != "h264" and container.format.name.startswith(("mov", "matroska")):
        survey.damaged_start |= _is_indexed_as_key(stream, survey.packets[0])
    survey.passed_over = start or 0
    del survey.packets[: survey.passed_over]
    survey.second_pictures = {
        number - survey.passed_over: at
        for number, at in survey.second_pictures.items()
        if number >= survey.passed_over
    }
    if not survey.packets[0].flags & KEY:
        survey.packets[0].flags = KEY | UNEVEN_START | UNSURE
    return survey


def _is_indexed_as_key(stream: av.video.VideoStream, first: Packet) -> bool:
    """An MP4 without a table of key frames calls every packet one, and so tells nothing."""
    entries = list(itertools.islice(stream.index_entries, 2))
    if not entries or not entries[0].is_keyframe:
        return False
    if stream.container.format.name.startswith("mov"):
        return not entries[-1].is_keyframe
    return entries[0].timestamp == first.time


def _describe(
    survey: Survey, packet: "av.Packet[av.video.VideoStream]", file: BufferedFile | None
) -> Packet:
    """With a `file`, it looks where in that the packet's data lies."""
    data, inspector = bytes(packet), survey.inspector
    has_more = next(packet.iter_sidedata(), None) is not None  # Asking by name is slow.
    if has_more and packet.has_sidedata("new_extradata"):
        inspector.configure(bytes(packet.get_sidedata("new_extradata")))
        survey.reconfigured = True
    try:
        flags = inspector.flags(data, packet.is_keyframe)
        survey.zeroed |= inspector.is_zeroed(data)
    except (Malformed, IndexError):
        flags = 0
        # A recording may well start in the middle of a packet.
        survey.malformed |= bool(survey.packets)
        survey.damaged_start |= not any(row.flags & KEY for row in survey.packets)
    if has_more and packet.has_sidedata("palette"):
        survey.has_palette = True
    elif survey.has_palette:  # A start here would lack the colours.
        flags &= ~KEY

    position = -1 if (position := packet.pos) is None else position
    found = -1
    if survey.contiguous and position >= 0:
        found = 0 if file is None else file.find(data, position, _LONGEST_PACKET_HEADER)
    survey.contiguous = found >= 0
    preamble = survey.preambles.setdefault(inspector.preamble, len(survey.preambles))
    return Packet(
        position, position + found, len(data), zlib.crc32(data), flags, preamble,
        packet.pts, packet.is_discard, inspector.distance,
    )  # fmt: skip


def _note_second_picture(survey: Survey, data: bytes) -> None:
    if data.count(VOP) > 1:
        survey.second_pictures[len(survey.packets)] = data.find(VOP, data.find(VOP) + 4)


def unpack_pictures(survey: Survey) -> bool:
    """Give each picture of a packed MPEG-4 stream a row. False if the stream does not allow it.

    DivX and Xvid put a B-frame into the packet before it, and fill the gap with a placeholder.
    FFmpeg decodes each waiting picture when the next packet comes, so it takes that one's row.
    """
    rows = [(row.offset, row.size, row.flags) for row in survey.packets]
    waiting = None
    for number, (offset, size, flags) in enumerate(rows):
        if (second := survey.second_pictures.get(number)) is not None:
            if waiting:
                return False
            rows[number], waiting = (
                (offset, second, flags),
                (offset + second, size - second, DROPPABLE),
            )
        elif waiting:
            if flags != DROPPABLE and size > _LONGEST_PLACEHOLDER:
                return False
            rows[number], waiting = waiting, rows[number] if flags == DROPPABLE else None
    for row, moved in zip(survey.packets, rows, strict=True):
        row.offset, row.size, row.flags = moved
    return True


_ANY_PICTURES = {**EXACT_PICTURES, "skip_loop_filter": "all"}
_H264_KEY_SLICE = 5
_SLICE_HEADER_BYTES = 64
_LARGEST_PACKET = 2**26


def set_up_decoder(stream: av.video.VideoStream, **options: str) -> None:
    stream.codec_context.thread_count, stream.codec_context.options = 1, _ANY_PICTURES | options


def next_frame(
    stream: av.video.VideoStream, packet: "av.Packet[av.video.VideoStream]"
) -> av.VideoFrame | None:
    try:
        return next(iter(stream.decode(packet)), None)
    except av.InvalidDataError:  # Perhaps a picture that depends on one before the start.
        return None


def frame_from_headers(stream: av.video.VideoStream, file: StoredFile) -> av.VideoFrame | None:
    """A frame without pixels, if this is H.264 in MP4 that starts with a closed key frame.

    Whole pictures would take most of a scan's time, so the decoder is given the first packet only
    as far as the header of its first slice.
    """
    context = stream.codec_context
    if context.name != "h264" or not stream.index_entries:
        return None
    length_bytes, _ = read_configuration("h264", context.extradata or b"")
    entry, size = stream.index_entries[0], (context.width, context.height)
    if not length_bytes or entry.size > _LARGEST_PACKET:
        return None
    set_up_decoder(stream, ec="0", max_pixels=str(2 * MAX_PIXELS))
    with suppress(Malformed, av.FFmpegError):
        headers = _headers_of(file.read(entry.pos, entry.pos + entry.size)[0], length_bytes)
        for frame in context.decode(padded_packet(headers)) or context.decode(None):
            # A rotation on a frame that an edit list hides may not hold for those that are shown.
            in_doubt = entry.is_discard and frame_orientation(frame)
            return frame if (frame.width, frame.height) == size and not in_doubt else None
    return None


def _headers_of(packet: bytes, length_bytes: int) -> bytes:
    """Raises `Malformed` unless it holds a closed key frame."""
    units = split_units(packet, length_bytes)
    first_slice = next((n for n, unit in enumerate(units) if 1 <= unit[0] & 0x1F <= 5), None)
    if first_slice is None or units[first_slice][0] & 0x1F != _H264_KEY_SLICE:
        raise Malformed
    kept = [*units[:first_slice], units[first_slice][:_SLICE_HEADER_BYTES]]
    return b"".join(len(unit).to_bytes(length_bytes, "big") + unit for unit in kept)
