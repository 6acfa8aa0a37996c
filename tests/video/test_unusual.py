"""Videos out of the ordinary: the index has their right facts, and says when data is lost."""

import os
import random
import shutil
from fractions import Fraction
from pathlib import Path

import av
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.scanning.bitstream import INSPECTORS
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan

from .. import clips
from ..clips import samples
from . import unusual

NTSC = Fraction(30000, 1001)
OPEN_H264 = {"x264-params": "open-gop=1:bframes=3:keyint=10:b-adapt=0:scenecut=0"}


def table(path):
    return PacketTable.unpack(scan(str(path)).packed_table)


def each_frame_alone(path):
    rows = [(path, 0, n, n + 1) for n in range(table(path).info.frames)][::-1]
    found = samples(rows, segments="frames", frames=1, batch_size=1, device="cpu")
    return [sample["video"] for sample in reversed(found)]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.flv"])
@pytest.mark.parametrize("wobble", [2, 14])
def test_times_that_wobble_are_kept(tmp_path, name, wobble):
    times = [0, *(40 * n + wobble * (-1) ** n for n in range(1, 29)), 1160]
    (video,) = dl.VideoSet([unusual.timed(tmp_path / name, times)])
    assert video.info.frames_at([time / 1000 + 0.0005 for time in times]) == list(range(30))
    assert video.info.frames_at([time / 1000 - 0.001 for time in times[1:]]) == list(range(29))


@pytest.mark.parametrize("rate", [24, NTSC, Fraction(273, 10), 60, 120])
def test_times_that_were_only_rounded_are_even(tmp_path, rate):
    mkv = clips.write(tmp_path / "a.mkv", frames=50, size=(32, 32), rate=rate)
    mp4 = clips.write(tmp_path / "a.mp4", frames=50, size=(32, 32), rate=rate)
    copies = [
        unusual.copied(tmp_path / "from_mkv.mp4", mkv, video_track_timescale="90000"),
        unusual.copied(tmp_path / "coarse.mp4", mp4, video_track_timescale="600"),
    ]
    for video in dl.VideoSet([mkv, *copies]):
        assert not video.info.variable_rate and video.fps == pytest.approx(rate, rel=5e-3)


@pytest.mark.parametrize("rate", [12, NTSC, 60, 240])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.h264", "libx264"), ("a.hevc", "libx265"), ("a.m2v", "mpeg2video")]
)
def test_a_raw_stream_has_its_own_rate(tmp_path, name, codec, rate):
    info = table(clips.write(tmp_path / name, codec=codec, rate=rate)).info
    assert (info.rate, info.variable_rate) == (float(rate), False)


def test_raw_dv_has_its_own_rate(tmp_path):
    info = table(clips.write(tmp_path / "a.dv", 0, 3, (576, 720), codec="dvvideo", rate=25)).info
    assert (info.frames, info.rate, info.variable_rate) == (3, 25, False)


@pytest.mark.parametrize(("name", "stills"), [("a.mp4", 1), ("a.mov", 3), ("a.mkv", 1)])
def test_the_film_beside_a_still_is_the_video(tmp_path, name, stills):
    (found,) = samples([unusual.motion_photo(tmp_path / name, stills)], frames=12, device="cpu")
    assert clips.stamps(found["video"]) == [(2, number) for number in range(12)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_colour_tags_in_the_container_alone(tmp_path, name, codec):
    found = table(unusual.tagged_outside(tmp_path / name, codec, "yuv444p"))
    assert (found.info.colorspace, found.info.full_range) == ("bt709", False)
    assert found.facts.pixel_format == "yuv444p"


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p"])
def test_a_full_range_in_the_container_alone(
    tmp_path, name, pixels, route, left_to_python, without_core
):
    path = unusual.tagged_outside(tmp_path / name, "libx264", pixels, "JPEG")
    (by_the_core,) = samples([path], frames=12, device=route)
    assert clips.colour_error(by_the_core["video"]) <= 6 and not left_to_python
    without_core()
    (in_python,) = samples([path], frames=12, device=route)
    assert in_python["video"].equal(by_the_core["video"])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_colour_tags_in_the_container_of_a_video_that_changes_its_size(tmp_path, name):
    small = unusual.tagged_outside(tmp_path / f"small_{name}", "libvpx-vp9")
    large = unusual.tagged_outside(tmp_path / f"large_{name}", "libvpx-vp9", size=(192, 256))
    joined = unusual.spliced(tmp_path / f"joined_{name}", small, 6, large, 0)
    path = unusual.with_tags(tmp_path / name, joined)  # PyAV 17 loses them in a copy.
    (found,) = samples([path], frames=18, device="cpu")
    assert table(path).facts.pixel_format == "" and clips.colour_error(found["video"]) <= 6


def test_av1_that_changes_its_size_between_key_frames(tmp_path):
    options = {"preset": "10", "svtav1-params": "resize-mode=2"}
    path = unusual.timed(
        tmp_path / "a.mkv", range(0, 480, 40), 25, (240, 320), "libsvtav1", **options
    )
    with av.open(path) as file:
        sizes = [(frame.width, frame.height) for frame in file.decode()]
    found = table(path)
    assert len(set(sizes)) > 1 and (found.info.width, found.info.height) == sizes[0]
    assert found.facts.pixel_format == ""
    assert table(clips.write(tmp_path / "b.mkv", codec="libsvtav1")).facts.pixel_format == "yuv420p"


@pytest.mark.parametrize(("height", "stays"), [(96, True), (88, False)])
def test_vp9_that_states_a_size_between_key_frames(tmp_path, height, stays):
    def state_a_size(stream, packets):
        bits = "".join(f"{byte:08b}" for byte in bytes(packets[-1]))
        assert bits[30] == "1"  # "The size is that of the first reference."
        bits = f"{bits[:30]}000{127:016b}{height - 1:016b}{bits[31:]}000000"
        changed = av.Packet(int(bits, 2).to_bytes(len(bits) // 8, "big"))
        changed.pts = changed.dts = packets[-1].pts
        changed.time_base = packets[-1].time_base
        return [*packets[:-1], changed]

    source = clips.write(tmp_path / "source.webm", codec="libvpx-vp9")
    found = table(unusual.copied(tmp_path / "a.webm", source, change=state_a_size))
    assert found.info.upright_size == (96, 128)
    assert (found.info.cpu_reason == "", found.facts.pixel_format == "yuv420p") == (stays, stays)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"options": {"profile": "baseline"}}, ""),
        ({"options": {"profile": "main"}}, ""),
        ({"codec": "libx265", "pixels": "yuv420p10le"}, ""),
        ({"codec": "libvpx-vp9"}, ""),
        ({"options": {"crf": "0"}}, "H.264 profile High 4:4:4"),
        ({"pixels": "yuv420p10le"}, "H.264 profile High 10"),
        ({"codec": "libx265", "options": {"g": "1"}}, "HEVC profile other than Main and Main 10"),
        ({"codec": "mpeg4"}, "mpeg4"),
        ({"codec": "libsvtav1"}, "av1"),
    ],
)
def test_the_gpu_gets_only_what_it_decodes_exactly(tmp_path, settings, reason):
    found = table(clips.write(tmp_path / "a.mp4", **settings))
    assert (found.info.cpu_reason, found.facts.standalone) == (reason, True)


def test_h264_with_slice_groups_is_for_the_cpu():
    sequence = b"\0\0\1\x67\x42\x00\x1e\xda\x79"
    assert INSPECTORS["h264"](sequence + b"\0\0\1\x68\xce").cpu_reason() == ""
    assert "slice groups" in INSPECTORS["h264"](sequence + b"\0\0\1\x68\xc5").cpu_reason()


def test_a_start_in_mid_stream_knows_the_version_of_x264(tmp_path):
    """FFmpeg needs it to decode the 4:4:4 of builds before 151, and one packet has it."""
    path = Path(clips.write(tmp_path / "a.mp4", frames=14, pixels="yuv444p"))
    before, mark, after = path.read_bytes().partition(b"x264 - core ")
    path.write_bytes(before + mark + b"142" + after[3:])
    found = table(path)
    preamble = bytes.fromhex(found.facts.preambles[found.preambles[found.keys[1]]])
    assert b"x264 - core 142" in preamble and len(preamble) < 100


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize(("count", "key"), [(11, 1), (13, 1), (16, 1), (24, 1), (6, 2), (13, 2)])
def test_open_gop_hevc_that_was_spliced(tmp_path, name, count, key):
    first, second = (
        clips.write(tmp_path / f"{video}.mp4", video, 30, codec="libx265") for video in (1, 2)
    )
    path = unusual.spliced(tmp_path / name, first, count, second, key)
    alone = each_frame_alone(path)
    (whole,) = samples([path], frames=len(alone), device="cpu")
    assert torch.equal(whole["video"], torch.cat(alone))
    shown = clips.stamps(whole["video"])
    assert sum(video == 1 for video, _ in shown) >= count - 3
    assert [stamp for stamp in shown if stamp >= (2, 10 * key)] == [
        (2, number) for number in range(10 * key, 30)
    ]


@pytest.mark.parametrize(("name", "count"), [("a.mp4", 11), ("a.mp4", 19), ("a.ts", 11)])
def test_open_gop_h264_that_was_spliced(tmp_path, name, count):
    first, second = (
        clips.write(tmp_path / f"{video}.mp4", video, 30, options=OPEN_H264) for video in (1, 2)
    )
    path = unusual.spliced(tmp_path / name, first, count, second, 1)
    with av.open(path) as file:
        shown = sum(1 for _ in file.decode())
    (whole,) = samples([path], frames=shown, device="cpu")
    assert torch.equal(whole["video"], torch.cat(each_frame_alone(path)))
    assert table(path).info.cpu_reason == "spliced"


@pytest.mark.parametrize("settings", [{"codec": "libx265"}, {"options": OPEN_H264}])
def test_open_gop_video_that_is_whole_stays_on_the_gpu(tmp_path, settings):
    path = clips.write(tmp_path / "a.mp4", 0, 300, (64, 64), **settings)
    assert table(path).info.cpu_reason == ""


HOLED = {
    "h264.ts": {},
    "hevc.ts": {"codec": "libx265"},
    "h264.mkv": {},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "live.webm": {"codec": "libvpx-vp9", "muxing": {"live": "1"}},
    "h264.flv": {},
    "mpeg4.avi": {"codec": "mpeg4", "size": (240, 320)},
    "mpeg1.mpg": {"codec": "mpeg1video", "size": (240, 320)},
    "mpeg2.vob": {"codec": "mpeg2video", "size": (480, 720)},
}


@pytest.mark.parametrize("name", HOLED)
def test_a_file_with_a_hole_is_refused(tmp_path, name):
    whole = clips.write(tmp_path / name, frames=90, **HOLED[name])
    assert dl.VideoSet([whole])[0].frames == 90
    for place in (0.3, 0.55, 0.8):
        for fill in (bytes, random.Random(0).randbytes, lambda length: b""):
            path = shutil.copy(whole, tmp_path / f"{place} {id(fill)} {name}")
            with pytest.raises(dl.VideoError, match=r"is damaged|is cut off"):
                dl.VideoSet([unusual.with_hole(path, place, fill)])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_file_that_lost_its_first_key_frame_is_refused(tmp_path, name):
    path = Path(clips.write(tmp_path / name, frames=30))
    first = bytes(unusual.packets_of(str(path))[0])
    path.write_bytes(path.read_bytes().replace(first, bytes(len(first))))
    with pytest.raises(dl.VideoError, match="data is missing"):
        dl.VideoSet([path])


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_a_transport_stream_that_ends_within_a_packet_is_refused(tmp_path, name):
    path = clips.write(tmp_path / name, frames=30)
    os.truncate(path, unusual.packets_of(path)[20].pos + 100)
    with pytest.raises(dl.VideoError, match="data is missing"):
        dl.VideoSet([path])


def test_frames_that_an_avi_left_out_are_no_hole(tmp_path):
    path = clips.write(
        tmp_path / "a.avi", codec="mpeg4", options={"bf": "0"}, frames=4, ticks=[0, 1, 9, 12]
    )
    assert dl.VideoSet([path])[0].frames == 4


def test_padding_or_a_damaged_picture_in_a_program_stream_is_no_hole(tmp_path):
    whole = Path(clips.write(tmp_path / "a.vob", frames=30, **HOLED["mpeg2.vob"])).read_bytes()
    (padded := tmp_path / "padded.vob").write_bytes(whole[:4096] + bytes(2324) + whole[4096:])
    (harmed := tmp_path / "harmed.vob").write_bytes(whole[:4200] + b"\x55" * 200 + whole[4400:])
    videos = dl.VideoSet([padded, harmed])
    assert [(video.frames, video.info.cpu_reason) for video in videos] == [
        (30, "mpeg2video"),
        (30, "signs of damage"),
    ]


def test_recordings_that_were_joined_or_stopped_have_no_hole(tmp_path):
    parts = [Path(clips.write(tmp_path / f"{n}.ts", n, 15)).read_bytes() for n in range(3)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts) + b"GPS data of a dash camera" * 40)
    live = clips.write(tmp_path / "live.webm", frames=30, **HOLED["live.webm"])
    os.truncate(live, unusual.packets_of(live)[20].pos + 9)
    assert [video.frames for video in dl.VideoSet([tmp_path / "joined.ts", live])] == [45, 20]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_file_replaced_by_a_longer_video_is_not_read_as_the_first(manager, tmp_path, damaged):
    path = Path(clips.write(tmp_path / "a.mp4", 1, 20))
    if damaged:
        packet = bytes(unusual.packets_of(str(path))[15])
        path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    loader = manager.add("data", dl.VideoSource([path], frames=2, batch_size=1))
    clips.write(path, 2, 30)
    with pytest.raises(dl.VideoError, match="has changed since it was indexed"):
        loader.run()
