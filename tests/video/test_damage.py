"""Damage that FFmpeg reports spoils the same frames in every codec and on every route."""

import logging
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from typer.testing import CliRunner

import dali_lifecycle as dl
from dali_lifecycle.cli.main import app
from dali_lifecycle.video.scanning.container import listening

from .. import clips
from ..clips import samples
from . import unusual

FFV1 = {"codec": "ffv1", "options": {"level": "3", "g": "5"}}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def overwrite(path, number, start=0.0, length=None, fill=bytes):
    """Harm a packet, from this share of its length on."""
    packet, data = unusual.packets_of(path)[number], bytearray(Path(path).read_bytes())
    at = data.index(bytes(packet)[-packet.size // 2 :], packet.pos) - packet.size // 2
    length = length or packet.size - int(start * packet.size)
    at += int(start * packet.size)
    data[at : at + length] = fill(length)
    Path(path).write_bytes(data)
    return path


def noise(length):
    return random.Random(1).randbytes(length)


def spoilt(path, **settings):
    found = samples([path], frames=1, clip_step=1, skip_bad=True, **settings)
    return [number for number, sample in enumerate(found) if not sample["valid"]]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("fill", [bytes, noise])
def test_av1_with_a_destroyed_key_frame(tmp_path, name, fill):
    path = overwrite(clips.write(tmp_path / name, frames=30, codec="libsvtav1"), 10, fill=fill)
    assert spoilt(path) == list(range(10, 20))
    assert "is damaged" in command("check", path, "--decode", status=1)


@pytest.mark.parametrize(
    ("name", "codec", "length"), [("a.ivf", "libsvtav1", None), ("a.mkv", "mpeg2video", 4)]
)
def test_a_file_whose_frames_would_move_up_is_refused(tmp_path, name, codec, length):
    path = overwrite(clips.write(tmp_path / name, frames=30, codec=codec), 11, length=length)
    with pytest.raises(dl.VideoError, match="is damaged"):
        dl.VideoSet([path])


@pytest.mark.parametrize(
    "name",
    [
        *(f"{codec}.mkv" for codec in ("libsvtav1", "libvpx", "mpeg2video", "mjpeg", "ffv1")),
        *(f"{codec}.mp4" for codec in ("libsvtav1", "libvpx-vp9", "libx265", "mpeg4")),
    ],
)
@pytest.mark.parametrize("fill", [bytes, noise])
def test_a_destroyed_first_key_frame_is_not_passed_over(tmp_path, name, fill):
    codec = Path(name).stem
    pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    path = clips.write(tmp_path / name, frames=30, codec=codec, pixels=pixels)
    with pytest.raises(dl.VideoError, match="is damaged"):
        dl.VideoSet([overwrite(path, 0, fill=fill)])


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_ffv1_with_a_wrong_checksum(tmp_path, name, caplog):
    path = clips.write(tmp_path / name, frames=15, **FFV1)
    assert spoilt(path) == []
    assert spoilt(overwrite(path, 7, 0.4, 2, noise)) == [7, 8, 9]
    assert "before frame 7" in command("check", path, "--decode", status=1)
    assert av.logging.get_level() is None and av.logging.get_skip_repeated()
    assert not [record for record in caplog.records if record.name.startswith("libav")]


def test_a_scripts_own_log_of_ffmpeg_stays_as_it_is(tmp_path, caplog):
    path = overwrite(clips.write(tmp_path / "a.mkv", frames=15, **FFV1), 7, 0.4, 2, noise)
    av.logging.set_level(av.logging.DEBUG)
    with caplog.at_level(logging.ERROR):
        assert spoilt(path) == [7, 8, 9] and av.logging.get_level() == av.logging.DEBUG


def test_ffmpegs_log_goes_off_in_silence_while_another_thread_opens_files(videos, capfd):
    files = [Path(path).read_bytes() for path in videos] * 8
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(lambda: [dl.open_video(data) for data in files])
        while not opening.done():
            with listening():
                sum(range(20_000))  # A message of the other thread has to wait for the GIL.
            time.sleep(0.0001)
    assert len(opening.result()) == len(files) and av.logging.get_level() is None
    assert capfd.readouterr() == ("", "")


def test_mjpeg_with_a_frame_that_ends_early(tmp_path):
    path = clips.write(tmp_path / "a.mov", codec="mjpeg", pixels="yuvj420p")
    assert spoilt(overwrite(path, 4, 0.7, 2, lambda _: b"\xff\xd9")) == [4]


def test_a_webcams_odd_header_is_no_damage(tmp_path):
    path = Path(clips.write(tmp_path / "a.mov", codec="mjpeg", pixels="yuvj420p"))
    # Each frame's comment becomes an empty APP0 segment and a shorter comment.
    data = path.read_bytes()
    comment = data[(at := data.index(b"\xff\xfe\0")) : at + 8]
    odd = b"\xff\xe0\0\2\xff\xfe\0" + bytes([comment[3] - 4])
    path.write_bytes(data.replace(comment, odd))
    assert spoilt(path) == []


def cut_in_sound(path, **muxing):
    """It ends in the first stretch of sound after frame 10. The frames before that are whole."""
    muxing = muxing or {"movflags": "frag_keyframe+empty_moov"}
    with av.open(str(path), "w", options=muxing) as file:
        video = file.add_stream("libx264", 10, {"g": "10", "bf": "0"}, width=64, height=48)
        audio = file.add_stream("aac", 44100, layout="mono")
        for number in range(30):
            frame = av.VideoFrame.from_ndarray(clips.picture(1, number, (48, 64)), "rgb24")
            values = np.random.default_rng(number).random((1, 4410), np.float32)
            sound = av.AudioFrame.from_ndarray(values, "fltp", "mono")
            frame.pts, sound.pts, sound.sample_rate = number, 4410 * number, 44100
            file.mux(video.encode(frame) + audio.encode(sound))
        file.mux(video.encode() + audio.encode())
    with av.open(str(path)) as file:
        after = unusual.packets_of(str(path))[10].pos
        os.truncate(path, min(p.pos for p in file.demux(audio=0) if (p.pos or 0) > after) + 30)
    return path


@pytest.mark.parametrize(("name", "muxing"), [("a.mp4", {}), ("a.flv", {"flvflags": "0"})])
def test_a_file_that_is_cut_off_within_its_sound_is_refused(tmp_path, name, muxing):
    with pytest.raises(dl.VideoError, match=r"is cut off|data is missing"):
        dl.VideoSet([cut_in_sound(tmp_path / name, **muxing)])


def test_a_fragmented_mp4_may_end_only_between_fragments(tmp_path):
    muxing = {"movflags": "frag_keyframe+empty_moov"}
    data = Path(clips.write(tmp_path / "a.mp4", frames=30, muxing=muxing)).read_bytes()
    last, mdat = data.rindex(b"moof") - 4, data.rindex(b"mdat") - 4
    for end in (last, last + 8, last + 24, last + 60, mdat, mdat + 8):
        (tmp_path / f"{end}.mp4").write_bytes(data[:end])
    videos = dl.VideoSet(tmp_path, skip_bad=True)
    assert {Path(v.path).stem: v.frames for v in videos} == {"a": 30, str(last): 20}


@pytest.mark.parametrize(("name", "codec"), [("a.ogv", "libvpx"), ("a.wmv", "wmv2")])
def test_data_that_a_demuxer_passes_over(tmp_path, name, codec):
    path = clips.write(tmp_path / name, frames=90, codec=codec)
    assert spoilt(path) == []
    with pytest.raises(dl.VideoError, match="is damaged"):
        dl.VideoSet([unusual.with_hole(path, 0.5, noise)])


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_few_zeros_in_a_slice_keep_a_file_from_the_gpu(tmp_path, codec):
    path = clips.write(tmp_path / "a.mp4", frames=30, codec=codec)
    assert dl.VideoSet([path])[0].info.cpu_reason == ""
    assert dl.VideoSet([overwrite(path, 10, 0.7, 4)])[0].info.cpu_reason == "signs of damage"


def textured(path, codec):
    texture = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    pictures = [np.roll(texture.repeat(8, 0).repeat(8, 1), 3 * n, 1) for n in range(30)]
    options = {"x265-params": "log-level=none:bframes=0"} if "265" in codec else {"bf": "0"}
    return clips.encode(path, pictures, codec, options=options)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.raw"])
@pytest.mark.parametrize(("codec", "raw"), [("libx264", "h264"), ("libx265", "hevc")])
def test_a_stretch_of_zeros_spoils_a_picture(tmp_path, route, codec, raw, name):
    whole = Path(textured(tmp_path / name.replace("raw", raw), codec))
    for start in (0.3, 0.5, 0.7, 0.9):
        path = overwrite(shutil.copy(whole, f"{tmp_path}/{start}{whole.suffix}"), 10, start, 64)
        assert spoilt(path, device=route) == list(range(10, 20))


@pytest.mark.parametrize("tail", [bytes(200), bytes(20) + b"camera"])
@pytest.mark.parametrize(("codec", "raw"), [("libx264", "h264"), ("libx265", "hevc")])
def test_zeros_after_a_picture_spoil_nothing(tmp_path, codec, raw, tail):
    whole = textured(tmp_path / f"a.{raw}", codec)
    padded = tmp_path / f"b.{raw}"
    padded.write_bytes(b"".join(bytes(packet) + tail for packet in unusual.packets_of(whole)))
    found, expected = (dl.Clip(dl.open_video(path)).read() for path in (padded, whole))
    assert found.equal(expected)


@pytest.fixture
def concealed(tmp_path):
    """Only decoding finds its damage."""
    path = clips.write(tmp_path / "videos/a.mp4", frames=30, size=(192, 256))
    assert dl.VideoSet([overwrite(path, 10, 0.3, 40, noise)])[0].info.cpu_reason == ""
    return path


def test_what_check_finds_holds_on_every_route(concealed, route):
    assert "before frame 10" in command("check", concealed, "--decode", status=1)
    assert spoilt(concealed, device=route) == list(range(10, 20))
    assert "signs of damage (1)" in command("check", concealed)


def test_what_check_finds_outlives_a_change_of_permissions(concealed, route):
    command("check", concealed, "--decode", status=1)
    os.chmod(concealed, 0o400)
    assert spoilt(concealed, device=route) == list(range(10, 20))
    assert dl.VideoSet([concealed])[0].info.cpu_reason == "signs of damage"


@pytest.mark.parametrize("indexed_first", [False, True])
def test_what_check_finds_moves_with_the_index_file(concealed, tmp_path, route, indexed_first):
    folder, index = tmp_path / "videos", tmp_path / "videos.index"
    if indexed_first:
        command("index", folder, "--output", index)
        assert "index` again" in command("check", folder, "--decode", "--index", index, status=1)
    else:
        command("check", folder, "--decode", status=1)
    command("index", folder, "--output", index)
    shutil.rmtree(tmp_path / "cache")
    copy = shutil.copytree(folder, tmp_path / "copy") / "a.mp4"
    assert dl.VideoSet([copy])[0].info.cpu_reason == ""
    assert spoilt(copy, device=route, index=index) == list(range(10, 20))
    assert dl.VideoSet([copy])[0].info.cpu_reason == "signs of damage"


def test_a_trimmed_file_whose_key_frame_is_stamped_late(tmp_path, route):
    def trim(stream, packets):
        tick = round(1 / (30 * packets[0].time_base))
        packets[0].pts += 5 * tick + tick // 5
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 12 * tick, packet.dts - 12 * tick
        return packets

    whole = clips.write(tmp_path / "a.mp4", 1, 60, codec="libx265", options={"g": "20"})
    path = unusual.copied(tmp_path / "b.mp4", whole, change=trim)
    found = samples([path], frames=1, clip_step=1, device=route)
    assert [clips.numbers(sample["video"])[0] for sample in found] == list(range(12, 60))
