"""Finding where an MPEG stream, or a Matroska, AVI or FLV file has lost data.

FFmpeg steps over such a hole and only logs it. The frames after it would have wrong numbers, and
often wrong pixels, so these functions check the container's own structure.
"""

import bisect
import re
from collections.abc import Iterator
from typing import BinaryIO

import av.container
import numpy as np

from ..storage import StoredFile
from .packets import KEY
from .survey import Packet, Survey

WHOLE_PACKETS = ("mov", "matroska", "avi", "flv", "ivf", "nut")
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


def find_hole(raw: BinaryIO, size: int, kind: str, stream_id: int, survey: Survey) -> int | None:
    """The byte near which video data is missing, if any is. `kind` is the container's."""
    if kind == "mpegts":
        return _in_transport_stream(raw, stream_id, survey.packets)
    if survey.damaged_start and kind in WHOLE_PACKETS:
        return 0
    if kind == "matroska":
        return _in_matroska(raw, size, survey)
    if kind == "avi":
        return _in_avi(raw, survey.passed_over + len(survey.packets))
    return _in_flv(raw, size) if kind == "flv" else None


def mp4_is_cut_off(file: StoredFile, container: av.container.InputContainer) -> bool:
    """Whether it ends within a track or a fragment. The frames before that may all be whole."""
    if not container.format.name.startswith("mov"):
        return False
    tracks = (stream.index_entries for stream in container.streams.video + container.streams.audio)
    size = file.version().size
    at = max((track[-1].pos + track[-1].size for track in tracks if len(track)), default=0)
    while at + 8 <= size and (header := file.read(at, at + 8)[0])[4:] in _FRAGMENT_BOXES:
        at += max(8, int.from_bytes(header[:4], "big"))
    return at > size


def _in_transport_stream(raw: BinaryIO, video_id: int, packets: list[Packet]) -> int | None:
    packets = [packet for packet in packets if packet.position >= 0 and packet.time is not None]
    positions = [packet.position for packet in packets]
    for position, stream_id in _breaks(raw, max(positions, default=0)):
        # In streams of 192-byte packets, FFmpeg's positions include a prefix of 4 bytes.
        after = bisect.bisect_left(positions, position - 4)
        # Counters also start again where whole recordings were joined, at a key frame.
        joined = any(p.flags & KEY and p.position <= position for p in packets[after : after + 1])
        if stream_id is None or (stream_id == video_id and not joined):
            return position
        if any(_time_leaps(packets, at) for at in range(after - _NEIGHBOURS // 2, after + 1)):
            return position
    return None


def _breaks(raw: BinaryIO, last_frame: int) -> Iterator[tuple[int, int | None]]:
    """Where a stream's counter of packets jumps, with its id, or with None where packets stop.

    Other bytes may precede and follow the packets, but zeros there are an unfinished download.
    """
    raw.seek(0)
    head = raw.read(2**20)
    if head.startswith(_ZEROS):
        yield 0, None
    matches = ((re.search(b"(?s)G(.{%d}G){4}" % (n - 1), head), n) for n in _TS_STRIDES)
    at, stride = min(((match.start(), n) for match, n in matches if match), default=(0, 188))
    counters: dict[int, int] = {}
    raw.seek(at)
    while len(block := raw.read(stride * _TS_PACKETS_A_READ)) >= stride:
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
    raw.seek(at)
    rest = raw.read(188)
    if (
        len(rest) < 188
        and rest[:1] == b"G"
        and int.from_bytes(rest[1:3], "big") % 2**13 in counters
    ):
        yield at, None


def _time_leaps(packets: list[Packet], at: int) -> bool:
    """Whether there is room for a missing frame between the packets before `at` and the rest."""
    before = sorted(packet.time or 0 for packet in packets[max(0, at - _NEIGHBOURS) : max(0, at)])
    after = sorted(packet.time or 0 for packet in packets[at : at + _NEIGHBOURS])
    usual = [np.median(np.diff(times)) for times in (before, after) if len(times) > 1]
    return bool(before and after and usual and after[0] - before[-1] > 1.5 * max(usual))


def break_in_program_stream(raw: BinaryIO) -> int | None:
    """The byte at which an .mpg or .vob file stops being a chain of packets, if it does.

    Video CDs and some cameras put padding there, so only damaged pictures prove a hole.
    """
    raw.seek(0)
    at = max(0, raw.read(2**20).find(_PACK))
    while raw.seek(at) == at and len(header := raw.read(14)) == 14:
        if header[:3] != _PACK[:3] or header[3] < _PROGRAM_END:
            return at
        if header[:4] == _PACK:  # That of MPEG-2 is longer than that of MPEG-1.
            at += 14 + (header[13] & 7) if header[4] >> 6 else 12
        else:
            at += 4 if header[3] == _PROGRAM_END else 6 + int.from_bytes(header[4:6], "big")
    return None


def _in_matroska(raw: BinaryIO, size: int, survey: Survey) -> int | None:
    """The byte at which the file stops being a chain of elements, if it does."""
    packets = survey.packets
    steps = np.diff(sorted(packet.time or 0 for packet in packets))
    # Where no frame is missing between the first and the last, only the file's ends are in doubt.
    gapless = survey.contiguous and len(steps) > 0 and steps.max() < 1.5 * steps.min()
    last = max(packet.position for packet in packets)
    at, end, is_live = 0, size, False
    while at < end:
        raw.seek(at)
        header = raw.read(13).ljust(13, b"\xff")
        id_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:
            return at
        element, start = int.from_bytes(header[:id_bytes], "big"), id_bytes + size_bytes
        unknown = 2 ** (7 * size_bytes) - 1
        length = int.from_bytes(header[id_bytes:start], "big") & unknown
        if element == _SEGMENT:
            is_live = length in (0, unknown)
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


def _in_avi(raw: BinaryIO, frames: int) -> int | None:
    """The byte at which a list of frames stops being a chain of chunks, if it does.

    The header's count alone cannot tell, since it includes the frames that a recorder left out.
    """
    raw.seek(0)
    stated = _AVI_FRAME_COUNT.search(raw.read(2**16))
    if stated and 0 < int.from_bytes(stated[1], "little") <= frames:
        return None
    at, frames_end = 12, 0
    while raw.seek(at) and len(header := raw.read(12)) == 12:
        if not _AVI_CHUNK.match(header):
            return at if at < frames_end else None
        length = int.from_bytes(header[4:8], "little")
        if header.endswith(b"movi"):
            frames_end = at + 8 + length
        at += 12 if header.startswith((b"RIFF", b"LIST")) else 8 + length + length % 2
    return None


def _in_flv(raw: BinaryIO, size: int) -> int | None:
    """The byte at which the file stops being a chain of tags, if it does."""
    raw.seek(5)
    last = at = int.from_bytes(raw.read(4), "big") + 4
    while raw.seek(at) and len(header := raw.read(11)) == 11:
        if header[0] not in _FLV_TAGS:
            return at
        last, at = at, at + 11 + int.from_bytes(header[1:4], "big") + 4
    # Four bytes follow each tag, and nothing is lost with the last of them.
    return last if at - 4 > size else None
