"""Finding where an MPEG stream, or a Matroska, AVI or FLV file has lost data.

FFmpeg steps over such a hole and only logs it. The frames after it would have wrong numbers, and
often wrong pixels. So each container is followed as a chain of packets, elements, chunks or tags,
and its function returns the byte at which that chain breaks, or None.
"""

import bisect
import re
from collections.abc import Iterator

import av
import numpy as np

from ..storage import BufferedFile, StoredFile, Unreadable
from .container import kind_of, matroska_number
from .order import Order
from .packets import KEY
from .survey import Packet, Survey

_WHOLE_PACKETS = ("mov", "matroska", "avi", "flv", "ivf", "nut")
"""These containers hold whole packets, even where a recording starts between key frames."""

_TS_STRIDES = (188, 192, 204)
_TS_PACKETS_A_READ = 8192
_TS_PADDING = 0x1FFF
_ZEROS = bytes(188)
_NEIGHBOURS = 8

_PACK, _PROGRAM_END = b"\0\0\1\xba", 0xB9

_SEGMENT, _CLUSTER, _BLOCK_GROUP = 0x18538067, 0x1F43B675, 0xA0
_BLOCKS = (0xA1, 0xA3)
_FRAGMENT_BOXES = (b"styp", b"sidx", b"moof", b"mdat")
_FLV_TAGS = (8, 9, 18)
"""Sound, video and metadata."""
_AVI_CHUNK = re.compile(rb"[\w ]{4}")
_AVI_FRAME_COUNT = re.compile(rb"strh.{4}vids.{28}(.{4})", re.DOTALL)


def refuse_holes(file: BufferedFile, stream: av.VideoStream, survey: Survey) -> None:
    """Raises `Unreadable` if the container shows that video data is missing."""
    kind = kind_of(stream)
    if mp4_is_cut_off(file, stream.container):
        raise Unreadable(f"is cut off after {len(survey.packets)} frames")
    if survey.damaged_start and kind in _WHOLE_PACKETS:
        _refuse(file, 0)
    elif kind == "mpegts":
        _refuse(file, _in_transport_stream(file, stream.id, survey.packets))
    elif kind == "matroska":
        _refuse(file, _in_matroska(file, survey))
    elif kind == "avi":
        _refuse(file, _in_avi(file, survey.passed_over + len(survey.packets)))
    elif kind == "flv":
        _refuse(file, _in_flv(file))


def refuse_lost_frames(
    file: BufferedFile, stream: av.VideoStream, survey: Survey, order: Order
) -> None:
    """Raises `Unreadable` for the holes that show only in the pictures."""
    kind, codec = kind_of(stream), stream.codec_context.codec.canonical_name
    if order.failed_start and kind in _WHOLE_PACKETS:
        raise Unreadable("is damaged: its first frames cannot be decoded")
    # These decoders pass over a packet that they cannot parse, and later frames would move up.
    skips = codec in ("av1", "mpeg2video") and survey.malformed
    if skips and len(order.packets) < len(survey.packets):
        raise Unreadable("is damaged: some of its frames cannot be decoded")
    # Video CDs and some cameras pad between packets, so only damaged pictures prove a hole.
    if order.damaged and kind == "mpeg":
        _refuse(file, _in_program_stream(file))


def _refuse(file: BufferedFile, hole: int | None) -> None:
    if hole is not None:
        raise Unreadable(f"is damaged: data is missing near byte {hole:,} of {file.size:,}")


def mp4_is_cut_off(file: StoredFile, container: av.container.Container) -> bool:
    """Whether it ends within a track or a fragment. The frames before that may all be whole."""
    if not container.format.name.startswith("mov"):
        return False
    tracks = (stream.index_entries for stream in container.streams.video + container.streams.audio)
    size = file.version().size
    at = max((track[-1].pos + track[-1].size for track in tracks if len(track)), default=0)
    while at + 8 <= size and (header := file.read(at, at + 8)[0])[4:] in _FRAGMENT_BOXES:
        at += max(8, int.from_bytes(header[:4], "big"))
    return at > size


def _in_transport_stream(file: BufferedFile, video_id: int, packets: list[Packet]) -> int | None:
    packets = [packet for packet in packets if packet.position >= 0 and packet.pts is not None]
    positions = [packet.position for packet in packets]
    for position, stream_id in _breaks(file, max(positions, default=0)):
        # In streams of 192-byte packets, FFmpeg's positions include a prefix of 4 bytes.
        after = bisect.bisect_left(positions, position - 4)
        # Counters also start again where whole recordings were joined, at a key frame.
        joined = any(p.flags & KEY and p.position <= position for p in packets[after : after + 1])
        if stream_id is None or (stream_id == video_id and not joined):
            return position
        if any(_time_leaps(packets, at) for at in range(after - _NEIGHBOURS // 2, after + 1)):
            return position
    return None


def _breaks(file: BufferedFile, last_frame: int) -> Iterator[tuple[int, int | None]]:
    """Where a stream's counter of packets jumps, with its id, or with None where packets stop.

    Other bytes may precede and follow the packets, but zeros there are an unfinished download.
    """
    head = file.peek(0, 2**20)
    if head.startswith(_ZEROS):
        yield 0, None
    matches = ((re.search(b"(?s)G(.{%d}G){4}" % (n - 1), head), n) for n in _TS_STRIDES)
    at, stride = min(((match.start(), n) for match, n in matches if match), default=(0, 188))
    counters: dict[int, int] = {}
    while len(block := file.peek(at, stride * _TS_PACKETS_A_READ)) >= stride:
        whole = np.frombuffer(block, np.uint8, len(block) // stride * stride).reshape(-1, stride)
        in_step = int(np.append(whole[:, 0] == ord("G"), False).argmin())
        headers = whole[:in_step, :6].astype(int)
        ids = (headers[:, 1] & 0x1F) << 8 | headers[:, 2]
        has_data = (headers[:, 3] & 0x10 > 0) & (ids != _TS_PADDING)
        announced = (headers[:, 3] & 0x20 > 0) & (headers[:, 4] > 0) & (headers[:, 5] >= 0x80)
        for stream_id in np.unique(ids[has_data]).tolist():
            (rows,) = (has_data & (ids == stream_id)).nonzero()
            counts = headers[rows, 3] & 15
            steps = np.diff(counts, prepend=counters.get(stream_id, counts[0])) % 16
            counters[stream_id] = counts[-1]
            for row in rows[(steps > 1) & ~announced[rows]].tolist():
                yield at + row * stride, stream_id
        at += in_step * stride
        if in_step < len(whole):
            if at <= last_frame or block.startswith(_ZEROS, in_step * stride):
                yield at, None
            return
    # What is left may be the start of a packet, whose frame then lacks its end.
    rest = file.peek(at, 188)
    stream_id = int.from_bytes(rest[1:3], "big") % 2**13
    if len(rest) < 188 and rest[:1] == b"G" and stream_id in counters:
        yield at, None


def _time_leaps(packets: list[Packet], at: int) -> bool:
    """Whether there is room for a missing frame between the packets before `at` and the rest."""
    before = sorted(packet.pts or 0 for packet in packets[max(0, at - _NEIGHBOURS) : max(0, at)])
    after = sorted(packet.pts or 0 for packet in packets[at : at + _NEIGHBOURS])
    usual = [np.median(np.diff(times)) for times in (before, after) if len(times) > 1]
    return bool(before and after and usual and after[0] - before[-1] > 1.5 * max(usual))


def _in_program_stream(file: BufferedFile) -> int | None:
    at = max(0, file.peek(0, 2**20).find(_PACK))
    while len(header := file.peek(at, 14)) == 14:
        if header[:3] != _PACK[:3] or header[3] < _PROGRAM_END:
            return at
        if header[:4] == _PACK:  # That of MPEG-2 is longer than that of MPEG-1.
            at += 14 + (header[13] & 7) if header[4] >> 6 else 12
        else:
            at += 4 if header[3] == _PROGRAM_END else 6 + int.from_bytes(header[4:6], "big")
    return None


def _in_matroska(file: BufferedFile, survey: Survey) -> int | None:
    packets, size = survey.packets, file.size
    steps = np.diff(sorted(packet.pts or 0 for packet in packets))
    # Where no frame is missing between the first and the last, only the file's ends are in doubt.
    gapless = survey.contiguous and len(steps) > 0 and steps.max() < 1.5 * steps.min()
    last = max(packet.position for packet in packets)
    at, end, is_live = 0, size, False
    while at < end:
        header = file.peek(at, 13).ljust(13, b"\xff")
        id_bytes = 9 - header[0].bit_length()
        length, size_bytes, is_unknown = matroska_number(header[id_bytes:])
        if id_bytes > 4 or size_bytes > 8:
            return at
        element, start = int.from_bytes(header[:id_bytes], "big"), id_bytes + size_bytes
        if element == _SEGMENT:
            is_live = is_unknown or not length
            end = size if is_live else min(size, at + start + length)
        if element in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):  # The chain goes on inside these.
            at += start
        elif element in _BLOCKS and not header[start]:  # A block starts with its track, never 0.
            return at
        elif at + start + length > end:
            # A live recording may stop in the middle of its last block.
            stopped = element in _BLOCKS or at + start > size
            return None if is_live and stopped and at >= last else at
        elif gapless and at + start == packets[0].position:
            at = packets[-1].offset + packets[-1].size
        else:
            at += start + length
    return None


def _in_avi(file: BufferedFile, frames: int) -> int | None:
    """The header's count alone cannot tell, since it includes frames that a recorder left out."""
    stated = _AVI_FRAME_COUNT.search(file.peek(0, 2**16))
    if stated and 0 < int.from_bytes(stated[1], "little") <= frames:
        return None
    at, frames_end = 12, 0
    while len(header := file.peek(at, 12)) == 12:
        if not _AVI_CHUNK.match(header):
            return at if at < frames_end else None
        length = int.from_bytes(header[4:8], "little")
        if header.endswith(b"movi"):
            frames_end = at + 8 + length
        at += 12 if header.startswith((b"RIFF", b"LIST")) else 8 + length + length % 2
    return None


def _in_flv(file: BufferedFile) -> int | None:
    last = at = int.from_bytes(file.peek(5, 4), "big") + 4
    while len(header := file.peek(at, 11)) == 11:
        if header[0] not in _FLV_TAGS:
            return at
        last, at = at, at + 11 + int.from_bytes(header[1:4], "big") + 4
    # Four bytes follow each tag, and nothing is lost with the last of them.
    return last if at - 4 > file.size else None
