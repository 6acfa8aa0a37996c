"""Using PyAV safely: opening nothing but videos, and noticing the damage that FFmpeg finds."""

import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import av
import av.logging

from ...errors import LifecycleError
from ..storage import BufferedFile, StoredFile, Unreadable, refuse_if_exhausted
from ..storage.archives import starts_like_archive
from ..workers import lock_for_forks

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
PAST_THE_LIMIT = f"past the limit of {MAX_SIDE} a side and {MAX_PIXELS:,} pixels"
EXACT_PICTURES = {"flags": "+bitexact+unaligned"}
"""With these, a decoder gives the same pictures on every processor, cropped as the stream says."""
NO_PROBING = {"codec_whitelist": "none", "fflags": "+noparse+nofillin"}
"""FFmpeg then knows only what the container says."""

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
_SAMPLE_BYTES = 8192
_MOST_STILLS = 8
"""A stream is stills if it has no more frames than this, and another has twice as many."""

Messages = list[tuple[int, str, str]]
"""The level, the sender and the text of each entry in FFmpeg's log."""

_HARMLESS = re.compile("APP fields|ext header|ignoring|is no keyframe|dimensions 0x0")
"""Decoders call these errors, and healthy files from some cameras and encoders cause them."""
_LOST_DATA = re.compile(r"CRC mismatch|checksum|ff asf|packet_\w+ .*invalid|invalid pad")
_SKIPPING_DEMUXERS = ("ogg", "nut", "asf")

_lock = lock_for_forks()
_holders = 0
_unheard: Messages | None = None
"""What other threads log while one listens. None unless PyAV's settings have been changed."""
_undo = ExitStack()


@contextmanager
def blaming_the_file(failure: str) -> Iterator[None]:
    """Turn errors into `Unreadable`, unless they come from a limit of the system."""
    try:
        yield
    except LifecycleError:
        raise
    except (OSError, av.FFmpegError) as error:
        # FFmpeg also says "out of memory" when a damaged header states an absurd size.
        if not isinstance(error, av.error.MemoryError):
            refuse_if_exhausted(error)
        failure = "cannot be read" if isinstance(error, OSError) else failure
        raise Unreadable(f"{failure} ({error.strerror})") from None


def fingerprint(file: StoredFile, size: int) -> int:
    """A checksum of a file's start, middle and end, where containers keep their indexes."""
    starts = (0, size // 2, max(0, size - _SAMPLE_BYTES))
    return zlib.crc32(b"".join(file.read(start, start + _SAMPLE_BYTES)[0] for start in starts))


@contextmanager
def open_container(
    file: StoredFile, probing: Mapping[str, str] | None = None
) -> Iterator[av.container.InputContainer]:
    """FFmpeg learns about streams by decoding their starts, as far as `probing` allows."""
    file = file if isinstance(file, BufferedFile) else BufferedFile(file)
    head, version = file.read(0, 512)
    if version.size == 0:
        raise Unreadable("is empty")
    if starts_like_archive(head):
        raise Unreadable(
            'is an archive, not a video. Pass it as `videos`, or name a member: "shard.tar/a.mp4"'
        )
    if _promised_size(head) > version.size:
        raise Unreadable("is cut off: its header promises more data than the file holds")
    source = _Source(file)
    try:
        with holding_the_log(), _open(source, head, probing or {}) as container:
            yield container
    finally:
        if source.failure is not None:
            raise source.failure from None


class _Source:
    """What FFmpeg reads from. It would take a failure of the storage for damage or for the end of
    the file, so that is kept and raised afterwards."""

    def __init__(self, file: BufferedFile) -> None:
        self.name = f"video{os.path.splitext(file.name)[1].encode('ascii', 'ignore').decode()}"
        self.failure: BaseException | None = None
        self._raw = file.open()
        self.tell = self._raw.tell

    def read(self, size: int) -> bytes:
        try:
            return self._raw.read(size) if self.failure is None else b""
        except BaseException as error:
            self.failure = error
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._raw.seek(offset, whence)
        except OSError:
            return -1


def _open(source: Any, head: bytes, probing: Mapping[str, str]) -> av.container.InputContainer:
    options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS, **probing}
    kind = "mov" if starts_like_mp4(head) else None  # Trying all formats takes a while.
    try:
        return av.open(  # type: ignore[no-any-return]
            source, "r", kind, buffer_size=2**17, container_options=options, **_LENIENT_TAGS
        )
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            refuse_if_exhausted(error)
        if _PLAYLIST.search(head):
            raise Unreadable("is a playlist, not a video; what it names is not fetched") from None
        cause = "is cut off or damaged: its index is missing" if kind else "is not a video"
        raise Unreadable(cause) from None


def starts_like_mp4(head: bytes) -> bool:
    return head[4:8] == b"ftyp"


def _promised_size(head: bytes) -> int:
    """The length that an AVI or Matroska header states, or 0. Streamed files state none."""
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size
    start = head.find(_MATROSKA_SEGMENT) + 4
    if head.startswith(b"\x1a\x45\xdf\xa3") and 4 <= start < len(head) - 8 and head[start]:
        size, _, is_unknown = matroska_number(head[start:])
        return 0 if is_unknown else size
    return 0


def matroska_number(data: bytes) -> tuple[int, int, bool]:
    """The size at the start of `data`, how many bytes it takes, and whether it means "unknown"."""
    width = 9 - data[0].bit_length()
    ones = 2 ** (7 * width) - 1
    number = int.from_bytes(data[:width], "big") & ones
    return number, width, number == ones


def kind_of(stream: av.VideoStream) -> str:
    """FFmpeg's first name for the container: "mov" for MP4 too, and "matroska" for WebM."""
    return stream.container.format.name.partition(",")[0]


def choose_stream(file: StoredFile, container: av.container.InputContainer) -> av.VideoStream:
    """The stream that players choose, but not cover art or the stills beside a film."""
    flags = av.stream.Disposition
    streams = [s for s in container.streams.video if not s.disposition & flags.attached_pic]
    if not streams:
        raise Unreadable("has no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise Unreadable("has a codec that FFmpeg cannot decode")
    streams.sort(key=lambda s: (not s.disposition & flags.default, -math.prod(_size(s))))
    if len(streams) > 1:
        counts = {stream.index: _count_frames(file, stream.index) for stream in streams}
        streams = [s for s in streams if 2 * counts[s.index] > max(counts.values())] or streams
    refuse_if_too_large("has frames of", *_size(streams[0]))
    return streams[0]


def refuse_if_too_large(verb: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise Unreadable(f"{verb} {width}x{height}, {PAST_THE_LIMIT}")


def _count_frames(file: StoredFile, index: int) -> int:
    with open_container(file) as container:
        packets = (packet for packet in container.demux(container.streams[index]) if packet.size)
        return sum(1 for _ in itertools.islice(packets, 2 * _MOST_STILLS))


def _size(stream: av.VideoStream) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def make_strict(context: av.VideoCodecContext) -> None:
    """Have the decoder report damage, in the same place on every run."""
    context.thread_count = 1
    context.options = dict(EXACT_PICTURES)
    if context.name == "hevc":
        # The other decoders mark a frame that they patched up; this one would keep quiet.
        context.options["err_detect"] = "explode"


def padded_packet(data: "bytes | av.Packet[Any]") -> "av.Packet[Any]":
    """A copy with no flags. Decoders read past a packet's end, so PyAV must allocate it."""
    packet: av.Packet[Any] = av.Packet(memoryview(data).nbytes)
    packet.update(data)  # type: ignore[arg-type]
    return packet


@contextmanager
def holding_the_log() -> Iterator[None]:
    """Around calls that may log an error. PyAV prints an exception if its log goes off during one.

    PyAV's settings are as before once no thread holds the log.
    """
    global _holders, _unheard
    with _lock:
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()
                _unheard = None
            elif _unheard:
                _unheard.clear()


@contextmanager
def listening() -> Iterator[Messages]:
    """What FFmpeg logs on this thread. It tells nowhere else of a wrong checksum in FFV1 or Ogg."""
    global _unheard
    with holding_the_log(), av.logging.Capture() as messages:
        with _lock:
            if _unheard is None:
                level, _unheard = av.logging.get_level(), []
                _undo.callback(av.logging.set_level, level)
                _undo.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
                if level is None or level < av.logging.ERROR:
                    others: Any = av.logging.Capture(local=False)
                    _unheard = _undo.enter_context(others)
                    av.logging.set_level(av.logging.ERROR)
                av.logging.set_skip_repeated(False)
        yield messages


def decoder_complains(messages: Messages) -> bool:
    return any(
        level <= av.logging.ERROR and text.strip() and not _HARMLESS.search(text)
        for level, _, text in messages
    )


def demuxer_lost_data(messages: Messages) -> bool:
    """Of the containers whose structure holes.py does not check."""
    return any(name in _SKIPPING_DEMUXERS and _LOST_DATA.search(text) for _, name, text in messages)
