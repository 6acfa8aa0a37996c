"""A video's first frame. A scan wants its size, its format and its tags, and never its pixels."""

from contextlib import suppress

import av
import av.video

from ..storage import StoredFile
from .container import EXACT_PICTURES, MAX_PIXELS, padded_packet
from .tags import frame_orientation
from .units import Malformed, read_configuration, split_units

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
