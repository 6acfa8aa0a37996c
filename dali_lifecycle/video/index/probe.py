"""Reading one video's facts with PyAV.

Run as a module, it probes the pickled paths on its input for `index`. It imports neither torch
nor DALI, so that such a worker starts at once.
"""

import array
import pickle
import struct
import sys
import zlib
from dataclasses import dataclass, field

import av
import av.container
import av.video
import numpy as np
from av.sidedata.sidedata import Type as SideDataType

from .bitstream import PacketCheck, reference_frames
from .container import Unreadable, make_strict, moving_streams, open_container
from .info import FLIP_X, FLIP_Y, TRANSPOSE, VideoInfo

JITTER = 0.45
"""How far, in frames, a timestamp may lie from the grid. DALI's reader rounds to it."""

_HARDWARE_CODECS = {
    "mov": ("h264", "hevc", "vp9", "mpeg4"),
    "matroska": ("h264", "hevc", "vp9", "vp8"),
    "avi": ("mpeg4",),
}
_HARDWARE_PIXELS = ("yuv420p", "yuvj420p", "yuv420p10le")
_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")
_COLORSPACES = {1: "bt709", 4: "fcc", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}


@dataclass
class _Scan:
    """Timestamps of the frames that are shown."""

    shown: list[int | None] = field(default_factory=list)
    keys: set[int | None] = field(default_factory=set)
    first: av.VideoFrame | None = None
    packets: int = 0


def probe(path: str) -> VideoInfo | str:
    """A video's facts, or why it cannot be read."""
    try:
        with open_container(path) as container:
            return _describe(path, container)
    except Unreadable as error:
        return str(error)
    except av.FFmpegError as error:
        return f"is damaged ({error.strerror})"


def _describe(path: str, container: av.container.InputContainer) -> VideoInfo:
    stream, *others = moving_streams(container)
    context = stream.codec_context
    codec, kind = context.codec.canonical_name, container.format.name.split(",")[0]
    check = PacketCheck(codec, context.extradata or b"")
    scan = _scan_packets(container, stream, check)
    first = scan.first
    if first is None:
        raise Unreadable("has no frame that can be decoded")

    by_packet = sorted(pts for pts in scan.shown if pts is not None)
    trusted = (
        kind in ("mov", "matroska")
        and codec in _ONE_FRAME_A_PACKET
        and check.is_framed
        and not first.interlaced_frame
        and len(set(by_packet)) == len(scan.shown)
        and by_packet[:1] == [first.pts]
    )
    shown = list(by_packet) if trusted else _decode_all(path, stream.index)
    stamps = np.array([pts for pts in shown if pts is not None], np.int64)
    seekable = len(stamps) == len(shown) and bool(np.all(np.diff(stamps) > 0))

    rate = float(stream.average_rate or stream.guessed_rate or 25)
    seconds = stamps * float(stream.time_base or 1) if seekable else np.arange(len(shown)) / rate
    # DALI counts from the first frame where an index tells it when that is, and else from time 0.
    indexed = kind == "mov" and stream.frames >= scan.packets
    offset = 0 if indexed else round(seconds[0] * rate)
    origin = float(seconds[0]) if indexed else offset / rate
    regular = bool(np.all(np.abs((seconds - origin) * rate - np.arange(len(shown))) < JITTER))
    if not regular:
        origin = float(seconds[0])
    keys = [i for i, pts in enumerate(shown) if i == 0 or (seekable and pts in scan.keys)]

    faults = {
        f"{codec} in {kind}": codec not in _HARDWARE_CODECS.get(kind, ()) or not check.is_framed,
        f"pixel format {first.format.name}": first.format.name not in _HARDWARE_PIXELS,
        "several video streams": bool(others),
        "interlaced": first.interlaced_frame,
        "odd frame size": first.width % 2 or first.height % 2,
        "signs of damage": check.suspect,
        "format changes in mid-stream": check.changes_format,
        "unreliable timestamps": not seekable
        or shown != by_packet
        or not stream.average_rate
        or offset < 0
        or (kind != "matroska" and offset > 0)
        or (codec == "mpeg4" and context.has_b_frames),
        "variable frame rate": not regular,
        "too long for the GPU reader": len(shown) + offset >= 2**24,
    }
    return VideoInfo(
        frames=len(shown),
        width=first.width,
        height=first.height,
        codec=codec,
        rate=rate,
        orientation=_orientation(first),
        colorspace=_COLORSPACES.get(first.colorspace, "bt601"),
        full_range=first.color_range == 2 or first.format.name.startswith("yuvj"),
        bit_depth=first.format.components[0].bits,
        stream=stream.index,
        origin=origin,
        seekable=seekable,
        slow_reason=next((reason for reason, found in faults.items() if found), ""),
        reader_offset=offset,
        signature=check.signature,
        references=reference_frames(codec, check.level, first.width, first.height),
        packed_keys=array.array("I", keys).tobytes(),
        packed_times=b"" if regular else zlib.compress((seconds - origin).tobytes()),
    )


def _scan_packets(
    container: av.container.InputContainer, stream: av.video.VideoStream, check: PacketCheck
) -> _Scan:
    """Go through the packets, decoding only as far as the first frame."""
    stream.codec_context.thread_count = 1
    scan = _Scan()
    cut_off = False
    for packet in container.demux(stream):
        if scan.first is None:
            scan.first = next(iter(stream.decode(packet)), None)
        if packet.size:
            scan.packets += 1
            cut_off = packet.is_corrupt
            check.add(bytes(packet), packet.is_keyframe)
            check.suspect |= packet.is_corrupt or packet.has_sidedata("new_extradata")
            if not packet.is_discard:
                scan.shown.append(packet.pts)
            if packet.is_keyframe:
                scan.keys.add(packet.pts)
    if container.format.name.startswith("mov"):
        cut_off |= sum(entry.size > 0 for entry in stream.index_entries) > scan.packets
    if cut_off:
        raise Unreadable(f"is cut off after {scan.packets} frames")
    return scan


def _decode_all(path: str, index: int) -> list[int | None]:
    """The timestamp of every frame, for files whose packets do not tell."""
    with open_container(path) as container:
        stream = container.streams[index]
        assert isinstance(stream, av.video.VideoStream)
        make_strict(stream)
        return [frame.pts for frame in container.decode(stream)]


def _orientation(frame: av.VideoFrame) -> int:
    """The display matrix, to the nearest quarter turn."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return 0
    a, b, _, c, d = map(int, struct.unpack_from("5i", bytes(matrix)))
    if abs(b) > abs(a):
        return TRANSPOSE | FLIP_X * (c < 0) | FLIP_Y * (b < 0)
    return FLIP_X * (a < 0) | FLIP_Y * (d < 0)


if __name__ == "__main__":
    pickle.dump([probe(path) for path in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
