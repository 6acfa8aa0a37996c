"""Makers of videos that play well, but are out of the ordinary."""

from fractions import Fraction
from pathlib import Path

import av

from .. import clips

SIZE = (96, 128)


def timed(path, milliseconds, rate=25, size=SIZE, codec="libx264", **options):
    """Each frame is shown from its time, in a container that states `rate`."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate, options, height=size[0], width=size[1])
        stream.codec_context.time_base = Fraction(1, 1000)
        for number, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(clips.picture(9, number, size), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def packets_of(source):
    with av.open(source) as file:
        return [packet for packet in file.demux(video=0) if packet.size]


def copied(path, *sources, change=lambda stream, packets: packets, **muxing):
    """A file with the video of each source as a stream of its own, copied without encoding."""
    with av.open(str(path), "w", options=muxing) as file:
        streams = []
        for source in sources:
            with av.open(source) as given:
                streams.append(file.add_stream_from_template(given.streams.video[0], opaque=True))
        for source, stream in zip(sources, streams, strict=True):
            for packet in change(stream, packets_of(source)):
                packet.stream = stream
                file.mux(packet)
    return str(path)


def motion_photo(path, stills=1, codec="libx264"):
    """Large stills in the first stream, and a film of 12 frames in the second."""
    still = clips.write(path.with_name("still.mp4"), 1, stills, (192, 256), codec=codec)
    return copied(path, still, clips.write(path.with_name("film.mp4"), 2, codec=codec))


def tagged_outside(path, codec, pixels="yuv420p", levels="MPEG", size=SIZE):
    """Only the container says BT.709, and the full range if the `levels` are JPEG's."""
    source = str(path.with_name("untagged.mp4"))
    with av.open(source, "w") as file:
        stream = file.add_stream(codec, 30, clips.OPTIONS[codec], height=size[0], width=size[1])
        stream.pix_fmt = pixels
        for number in range(12):
            frame = av.VideoFrame.from_ndarray(clips.picture(9, number, size), "rgb24")
            frame = frame.reformat(format=pixels, dst_colorspace="ITU709", dst_color_range=levels)
            frame.colorspace, frame.color_range = 2, 0
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return with_tags(path, source, levels)


def with_tags(path, source, levels="MPEG"):
    def tag(stream, packets):
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = 1
        context.color_range = 2 if levels == "JPEG" else context.color_range
        return packets

    return copied(path, source, change=tag)


def with_hole(path, place, fill=bytes):
    """A tenth of the file, from this share of its length, is replaced."""
    data = bytearray(Path(path).read_bytes())
    start, length = int(len(data) * place) // 188 * 188, len(data) // 1880 * 188
    data[start : start + length] = fill(length)
    Path(path).write_bytes(data)
    return path


def spliced(path, first, count, second, key):
    """The first `count` packets of one video, and then another from its key frame number `key`."""

    def join(stream, packets):
        others = packets_of(second)
        start = [n for n, packet in enumerate(others) if packet.is_keyframe][key]
        shift = packets[count].dts - others[start].dts
        for packet in others:
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        return packets[:count] + others[start:]

    return copied(path, first, change=join)
