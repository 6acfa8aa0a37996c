"""Every kind of file gives FFmpeg's frames at those numbers, upright and in the right colours."""

import logging
from fractions import Fraction

import av
import numpy as np
import pytest

from dali_lifecycle import VideoSource
from dali_lifecycle.video.decoding.capabilities import ASSUMED_CARD
from dali_lifecycle.video.scanning.scan import scan

from .. import clips
from ..clips import colour_error, samples, stamps

FRAMES = 25
LARGE = {"size": (160, 192)}
SLOWS_DOWN = [*range(10), *range(10, 55, 3)]
FAST = {
    "h264.mp4": {},
    "wide.mp4": {"size": (90, 160)},
    "ntsc.mp4": {"rate": Fraction(30000, 1001)},
    "h264.mkv": {},
    "h264.mov": {},
    "bt709.mp4": {"bt709": True},
    "full_range.mp4": {"pixels": "yuvj420p"},
    "late_start.mp4": {"ticks": range(45, 45 + FRAMES)},
    "late_start.mkv": {"ticks": range(45, 45 + FRAMES)},
    "open_gop.mp4": {"options": {"x264-params": "open-gop=1"}},
    "portrait.mp4": {"turns": 1, "size": (128, 96)},
    "upside_down.mp4": {"turns": 2},
    "other_portrait.mp4": {"turns": 3, "size": (128, 96)},
    "hevc.mp4": {"codec": "libx265", **LARGE},
    "hevc_10bit.mp4": {"codec": "libx265", "pixels": "yuv420p10le", **LARGE},
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9", **LARGE},
    "vp9.mp4": {"codec": "libvpx-vp9", **LARGE},
    "Café #1: 100% 'a\"b\n.MP4": {"container": "mp4"},
    "variable_rate.mp4": {"ticks": SLOWS_DOWN},
    "variable_rate.webm": {"codec": "libvpx-vp9", "ticks": SLOWS_DOWN, **LARGE},
    "odd_width.webm": {"codec": "libvpx-vp9", "size": (160, 131)},
    "h264.ts": {},
    "h264.flv": {},
    "h264.avi": {},
    "raw.h264": {},
}
SLOW = {
    "odd_height.webm": {"codec": "libvpx-vp9", "size": (161, 131)},
    "mpeg4.avi": {"codec": "mpeg4"},
    "b_frames.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "sliced_b_frames.avi": {"codec": "mpeg4", "options": {"bf": "2", "ps": "10"}},
    "h264_10bit.mp4": {"pixels": "yuv420p10le"},
    "h264_444.mp4": {"pixels": "yuv444p"},
    "odd_444.webm": {"codec": "libvpx-vp9", "pixels": "yuv444p", "size": (97, 131)},
    "prores.mov": {"codec": "prores", "pixels": "yuv422p10le"},
    "png.mov": {"codec": "png", "pixels": "rgb24"},
    "small_hevc.mp4": {"codec": "libx265"},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "av1.mkv": {"codec": "libsvtav1"},
}
FORMATS = FAST | SLOW


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    return [
        clips.write(folder / name, number, FRAMES, **settings)
        for number, (name, settings) in enumerate(FORMATS.items())
    ]


@pytest.mark.parametrize("shuffle", [False, True])
def test_all_formats_in_one_collection(files, shuffle, route, caplog, capfd):
    found = samples(
        files, frames=4, stride=2, clip_step=6, shuffle=shuffle, resize=(64, 96), device=route
    )
    wrong, seen = set(), []
    for sample in found:
        video, start = int(sample["index"]), int(sample["start"])
        seen.append((video, start))
        expected = [(video, number) for number in range(start, start + 8, 2)]
        if stamps(sample["video"]) != expected or colour_error(sample["video"]) > 4:
            wrong.add(list(FORMATS)[video])
    assert not wrong
    assert sorted(seen) == [(n, start) for n in range(len(files)) for start in (0, 6, 12, 18)]
    assert capfd.readouterr() == ("", "")
    assert len(caplog.messages) == (route == "cuda"), caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_whole_frames_read_backwards(files, name):
    video = list(FORMATS).index(name)
    rows = [(files[video], 0, first, first + 1) for first in (24, 19, 10, 9, 0)]
    found = samples(rows, segments="frames", frames=1, decoders=1)
    assert [stamps(sample["video"]) for sample in found] == [[(video, row[2])] for row in rows]
    assert found[0]["video"].shape[2:] == FORMATS[name].get("size", (96, 128))
    assert max(colour_error(sample["video"]) for sample in found) <= 4


@pytest.mark.parametrize(
    ("name", "codec", "b_frames"),
    [
        *((f"mpeg2.{kind}", "mpeg2video", "2") for kind in ("mpg", "vob", "ts", "m2v", "avi")),
        *((f"mpeg4.{kind}", "mpeg4", "2") for kind in ("mpg", "avi", "asf")),
        *((f"h264.{kind}", "libx264", "2") for kind in ("mpg", "ts", "flv", "mkv")),
        ("mpeg1.mpg", "mpeg1video", "0"),
        ("real.rm", "rv20", "0"),
    ],
)
@pytest.mark.parametrize("frames", [25, 70])
def test_a_seek_to_any_frame_finds_that_frame(tmp_path, name, codec, b_frames, frames):
    path = clips.write(tmp_path / name, 31, frames, codec=codec, options={"bf": b_frames})
    order = list(reversed(range(frames)))
    found = samples(
        [(path, 0, n, n + 1) for n in order], segments="frames", frames=1, decoders=1, device="cpu"
    )
    assert [clips.numbers(sample["video"])[0] for sample in found] == order


def test_routes_on_a_card_like_the_h100(files):
    slow = [ASSUMED_CARD.cpu_reason(scan(path).info) != "" for path in files]
    assert [name for name, is_slow in zip(FORMATS, slow, strict=True) if is_slow] == list(SLOW)


def test_one_log_line_tells_of_the_slow_route(manager, files, caplog):
    caplog.set_level(logging.INFO, "dali_lifecycle")
    loader = manager.add("data", VideoSource(files[-3:], frames=1, batch_size=3))
    list(loader), loader.teardown(), list(loader)
    (line,) = caplog.messages
    assert "3 of 3 videos on the CPU" in line


def test_frames_that_an_edit_list_hides_are_not_counted(long_video, tmp_path):
    with av.open(long_video) as whole, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in whole.demux(video=0):
            if packet.size:
                shift = round(5 / 30 / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift, packet.dts - shift, stream,
                )  # fmt: skip
                cut.mux(packet)
    found = samples([tmp_path / "cut.mp4"], frames=5, clip_step=5, shuffle=True)
    assert sorted((s["start"], clips.numbers(s["video"])[0]) for s in found) == [
        (start, start + 5) for start in range(0, 95, 5)
    ]


def test_of_two_streams_the_one_that_players_show(tmp_path):
    with av.open(str(tmp_path / "two.mkv"), "w") as file:
        streams = [file.add_stream("libx264", 30) for _ in range(2)]
        sizes = [(48, 64), (96, 128)]
        for stream, size in zip(streams, sizes, strict=True):
            stream.codec_context.height, stream.codec_context.width = size
        for number in range(6):
            for video, stream in enumerate(streams):
                picture = clips.picture(video, number, sizes[video])
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        for stream in streams:
            file.mux(stream.encode())
    (found,) = samples([tmp_path / "two.mkv"], frames=6)
    assert stamps(found["video"]) == [(1, number) for number in range(6)]


def test_a_mirroring_display_matrix(tmp_path):
    pictures = [np.fliplr(clips.picture(3, number, (96, 128))) for number in range(4)]
    clips.encode(tmp_path / "selfie.mp4", pictures)
    clips.set_display_matrix(tmp_path / "selfie.mp4", -1, 0, 0, 1)
    (found,) = samples([tmp_path / "selfie.mp4"], frames=4)
    assert stamps(found["video"]) == [(3, number) for number in range(4)]


def test_tags_that_are_not_utf8(tmp_path):
    path = tmp_path / "old.avi"
    clips.write(path, 5, codec="mpeg4")
    head, _, tail = path.read_bytes().partition(b"ISFT")
    path.write_bytes(head + b"ISFT" + tail.replace(b"Lavf", b"\xe9\xff\xfe\xe9", 1))
    (found,) = samples([path], frames=12)
    assert stamps(found["video"]) == [(5, number) for number in range(12)]
