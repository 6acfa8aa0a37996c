"""Opening a local video with PyAV, and nothing that is not one."""

import math
import os
import re
import stat
from typing import Any

import av
import av.container
import av.stream
import av.video

from ..manifest.row import is_url
from .info import Stamp

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192

# Formats that name other files or hosts (HLS, DASH, concat, image sequences) are not among these.
_FORMATS = (
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,asf,ogg,gif,apng,ivf,obu,h264,hevc,m4v,mjpeg,"
    "yuv4mpegpipe,mxf,rm,dv,nut,vc1,wtv"
)
_PLAYLIST = re.compile(rb"#EXTM3U|ffconcat|<MPD|\[playlist\]|<asx", re.IGNORECASE)
# Before version 19, PyAV refuses a file whose tags are not UTF-8, as many in HMDB51 are not.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


class Unreadable(Exception):
    """Its text completes the sentence that starts with a file's name."""


def stamp_of(path: str) -> Stamp:
    if is_url(path):
        raise Unreadable("is a URL, and only local files are read")
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise Unreadable("does not exist") from None
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot be opened ({getattr(error, 'strerror', error)})") from None
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("is not a regular file")
    return Stamp(status.st_size, status.st_mtime_ns)


def open_container(path: str) -> av.container.InputContainer:
    size = stamp_of(path).size
    if size == 0:
        raise Unreadable("is empty")
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except OSError as error:
        raise Unreadable(f"cannot be opened ({error.strerror})") from None
    if _promised_size(head) > size:
        raise Unreadable("is cut off: its header promises more data than the file holds")
    try:
        return av.open(  # type: ignore[no-any-return]
            f"file:{path}",
            container_options={"protocol_whitelist": "file", "format_whitelist": _FORMATS},
            **_LENIENT_TAGS,
        )
    except av.FFmpegError:
        if _PLAYLIST.search(head):
            raise Unreadable("is a playlist, not a video; what it names is not fetched") from None
        if head[4:8] == b"ftyp":
            raise Unreadable("is cut off or damaged: its index is missing") from None
        raise Unreadable("is not a video") from None


def _promised_size(head: bytes) -> int:
    """The length that an AVI or Matroska header states, or 0. Streamed files state none."""
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size
    start = head.find(_MATROSKA_SEGMENT) + 4
    if head.startswith(b"\x1a\x45\xdf\xa3") and 4 <= start < len(head) - 8 and head[start]:
        width = 9 - head[start].bit_length()
        unknown = 2 ** (7 * width) - 1
        size = int.from_bytes(head[start : start + width], "big") & unknown
        return 0 if size == unknown else size
    return 0


def moving_streams(container: av.container.InputContainer) -> list[av.video.VideoStream]:
    """The video streams other than cover art, the one that players choose first."""
    flags = av.stream.Disposition
    streams = [s for s in container.streams.video if not s.disposition & flags.attached_pic]
    if not streams:
        raise Unreadable("has no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise Unreadable("has a codec that FFmpeg cannot decode")
    streams.sort(key=lambda s: (not s.disposition & flags.default, -math.prod(_size(s))))
    width, height = _size(streams[0])
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise Unreadable(
            f"has frames of {width}x{height}, past the limit of {MAX_SIDE} a side and "
            f"{MAX_PIXELS:,} pixels"
        )
    return streams


def _size(stream: av.video.VideoStream) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def make_strict(stream: av.video.VideoStream) -> None:
    """Have the decoder report damage, in the same place on every run."""
    stream.codec_context.thread_count = 1
    if stream.codec_context.name == "hevc":
        # The other decoders mark a frame that they patched up; this one would keep quiet.
        stream.codec_context.options = {"err_detect": "explode"}
