"""From a file to one stretch of its sound, with PyAV. It imports neither torch nor DALI.

Each stretch gets a new decoder, so it does not depend on what was read before.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import av.container
import av.filter
import av.stream
import numpy as np
from numpy.typing import NDArray

from ..scanning.container import NO_PROBING, blaming_the_file, open_container, starts_like_mp4
from ..storage import BufferedFile, StoredFile, Unreadable

RUN_UP_SECONDS = 0.2
"""A decoder's output is right once it has had this much of what comes before."""
MP3_RUN_UP_SECONDS = 1.0
"""A packet of MP3 keeps some of its data in earlier ones, and in many of them at a low bit rate."""
MARGIN_SECONDS = 0.02
"""The resampler's filter reaches no further."""
JITTER_SECONDS = 0.004
"""Packets follow each other without a gap if their timestamps are off by no more than this."""
_SEEK_SHORT = (0, 2, 30)
"""Seconds by which to seek short, in turn, since some containers seek too far."""
_SEEK_BY_SOUND = ("mov", "mpegts", "mpeg")
"""Other containers may have an index of their pictures alone."""
_PROBED = "aac,aac_latm,ac3,eac3,mp2,mp3float,opus,flac,vorbis,dca,truehd,pcm_bluray,pcm_dvd"
"""The decoders that may be tried while a file is opened. A video's would take most of the time."""

Samples = NDArray[np.float32]
Packets = Iterator["av.Packet[Any]"]


class Stretch(NamedTuple):
    """All that it takes to decode one `Audio`, also in another process."""

    file: StoredFile
    video_stream: int
    origin: float
    """When frame 0 is shown, in the container's seconds."""
    start: float
    length: int
    rate: int
    channels: int


class _Piece(NamedTuple):
    """Frames of one kind that follow each other without a gap."""

    start: float
    kind: tuple[int, str, str]
    frames: av.AudioFifo


def decode_sound(wanted: Stretch) -> Samples:
    """Channels by samples. Raises `Unreadable`."""
    with blaming_the_file("has damaged sound"):
        file = BufferedFile(wanted.file)
        # Probing would take most of the time, and an MP4's index already tells of every packet.
        is_mp4 = starts_like_mp4(file.read(0, 8)[0])
        probing = NO_PROBING if is_mp4 else {"codec_whitelist": _PROBED}
        for short in (*_SEEK_SHORT, math.inf):
            with open_container(file, probing) as container:
                if (samples := _decode(container, wanted, short)) is not None:
                    return samples
    raise AssertionError("Decoding from the start cannot begin too late.")


def _decode(
    container: av.container.InputContainer, wanted: Stretch, short: float
) -> Samples | None:
    """None if the seek went too far."""
    if (stream := _choose_stream(container)) is None:
        return _mixed([], 0, wanted)
    video, tick = container.streams[wanted.video_stream], float(stream.time_base or 1)
    kind = container.format.name.split(",")[0]
    # AVI has no timestamps, and those that FFmpeg makes up for pictures can be a frame late.
    origin = 0 if kind == "avi" else wanted.origin
    start = origin + wanted.start
    end = start + wanted.length / wanted.rate
    is_mp3 = stream.codec_context.codec.canonical_name == "mp3"
    needed = start - MARGIN_SECONDS - (MP3_RUN_UP_SECONDS if is_mp3 else RUN_UP_SECONDS)

    # Only without a seek does FFmpeg drop the samples that an encoder puts before the sound.
    if seeks := needed - short > _start_of(stream):
        guide = stream if kind in _SEEK_BY_SOUND else video
        try:
            container.seek(int((needed - short) / (guide.time_base or 1)), stream=guide)
        except av.FFmpegError:
            return None
    for other in container.streams:  # Spare the reading of their packets.
        if other.index != stream.index:
            other.discard = av.stream.Discard.all
    packets: Packets = (each for each in container.demux(stream) if each.size)
    first = next(packets, None)
    if first is None:  # The sound has ended, unless the seek went too far.
        return None if seeks and short < _SEEK_SHORT[-1] else _mixed([], start, wanted)
    if seeks and (first.pts is None or first.pts * tick > needed):
        return None
    packets = _from_time(itertools.chain([first], packets), needed / tick)
    frames = _frames(stream, packets, start - MARGIN_SECONDS, end + MARGIN_SECONDS, origin)
    return _mixed(_pieces(frames, tick), start, wanted)


def _choose_stream(container: av.container.InputContainer) -> av.AudioStream | None:
    """The one that players choose: the first that is marked as the default, or else the first."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if container.streams.audio and not streams:
        raise Unreadable("has sound in a codec that FFmpeg cannot decode")
    default = av.stream.Disposition.default
    return min(streams, key=lambda stream: not stream.disposition & default, default=None)


def _start_of(stream: av.stream.Stream) -> float:
    return float((stream.start_time or 0) * (stream.time_base or 1))


def _from_time(packets: Packets, ticks: float) -> Packets:
    """From the last packet that starts by then. Not every container tells a packet's length."""
    kept: list[av.Packet[Any]] = []
    for packet in packets:
        if packet.pts is not None:
            if packet.pts > ticks:
                return itertools.chain(kept, [packet], packets)
            kept.clear()
        kept.append(packet)
    return iter(kept)


def _frames(
    stream: av.AudioStream, packets: Packets, start: float, end: float, origin: float
) -> Iterator[av.AudioFrame]:
    """Those of the packets that begin before `end`. Damage counts only from `start` on."""
    context, tick = stream.codec_context, float(stream.time_base or 1)
    if context.name == "flac":
        context.options = {"err_detect": "crccheck+explode"}
    begins = -math.inf
    for packet in packets:
        begins = begins if packet.pts is None else packet.pts * tick
        ends = begins + (packet.duration * tick if packet.duration else RUN_UP_SECONDS)
        if begins >= end:
            break
        try:
            yield from context.decode(packet)
            damaged = packet.is_corrupt
        except av.FFmpegError:
            damaged = True
        if damaged and ends > start:
            raise Unreadable(f"has damaged sound near {max(0, begins - origin):.2f} s")
    with suppress(av.FFmpegError):
        yield from context.decode(None)


def _pieces(frames: Iterable[av.AudioFrame], tick: float) -> list[_Piece]:
    pieces: list[_Piece] = []
    due = 0.0
    for frame in frames:
        kind = frame.sample_rate, frame.format.name, frame.layout.name
        time = due if frame.pts is None else frame.pts * tick
        if not pieces or kind != pieces[-1].kind or abs(time - due) > JITTER_SECONDS:
            pieces.append(_Piece(time, kind, av.AudioFifo()))
            due = time
        due += frame.samples / frame.sample_rate
        frame.pts = None
        pieces[-1].frames.write(frame)
    return pieces


def _mixed(pieces: list[_Piece], start: float, wanted: Stretch) -> Samples:
    """Lay the pieces on silence at the file's own rate, and resample that as a whole.

    So the result starts at `start` to half a sample of the file, wherever its packets start.
    """
    if not pieces:
        return np.zeros((wanted.channels, wanted.length), np.float32)
    rate, layout = pieces[0].kind[0], av.AudioLayout(f"{wanted.channels}c")
    margin = round(MARGIN_SECONDS * wanted.rate)
    start -= margin / wanted.rate
    length = math.ceil((wanted.length + 2 * margin) * rate / wanted.rate)
    track = np.zeros((wanted.channels, length), np.float32)
    for piece in pieces:
        if (frame := piece.frames.read()) is not None:
            own = frame.layout if frame.layout.nb_channels == wanted.channels else layout
            samples, at = _converted(frame, own, rate), round((piece.start - start) * rate)
            samples = samples[:, max(0, -at) : max(0, length - at)]
            track[:, max(0, at) : max(0, at) + samples.shape[1]] = samples
    if rate != wanted.rate:
        frame = av.AudioFrame.from_ndarray(track.T.reshape(1, -1), "flt", layout)
        frame.sample_rate = rate
        track = _converted(frame, layout, wanted.rate)
    return track[:, margin : margin + wanted.length]


def _converted(frame: av.AudioFrame, layout: av.AudioLayout, rate: int) -> Samples:
    """Samples cross PyAV interleaved. Version 17 miscounts planes, and crashes on eight."""
    graph = av.filter.Graph()
    graph.threads = 1  # PyAV's own resampler would start a thread for each core.
    # FFmpeg cannot mix ambisonic sound. Its first channel is the sound from all directions.
    spatial = frame.layout.name.startswith("ambisonic") and frame.layout.name != layout.name
    graph.link_nodes(
        graph.add_abuffer(None, frame.sample_rate, frame.format, frame.layout.name),
        *([graph.add("channelmap", "map=0:channel_layout=mono")] if spatial else []),
        graph.add("aformat", f"sample_fmts=flt:sample_rates={rate}:channel_layouts={layout.name}"),
        graph.add("abuffersink"),
    )
    try:
        graph.configure()
    except av.error.ArgumentError:
        raise Unreadable(
            f"has sound of {frame.layout.name}, which FFmpeg cannot mix to {layout.name}"
        ) from None
    graph.push(frame)
    graph.push(None)
    parts: list[NDArray[Any]] = [np.zeros((1, 0), np.float32)]
    with suppress(av.EOFError):
        while True:
            parts.append(graph.pull().to_ndarray())
    return np.concatenate(parts, axis=1).reshape(-1, layout.nb_channels).T
