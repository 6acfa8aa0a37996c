"""Sound in a sample. Each video has a beep that starts with every twentieth frame."""

import os
import resource
import signal
import tarfile
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import fsspec
import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.storage import LocalFile

from .. import clips
from ..support import plain, resources, settles_to

FRAMES, FPS, BEEPS = 125, 25, [20, 40, 60, 80, 100]


def beeps(times, frames=BEEPS):
    """Each lasts 0.1 s, and has a pitch of its own."""
    since = [times - frame / FPS for frame in frames]
    tones = (
        np.sin(2 * np.pi * (900 + 100 * n) * t) * (t >= 0) * (t < 0.1) for n, t in enumerate(since)
    )
    return 0.5 * sum(tones)


def write(
    path, codec="aac", *, rate=48000, layout="mono", picture_at=0, sound_at=0, wave=beeps,
    lost=(), frames=FRAMES, **sound,
):  # fmt: skip
    """The streams start at the given seconds. `lost` are numbers of packets of sound."""
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", FPS, {"preset": "ultrafast", "bf": "2", "g": "30"})
        video.height, video.width = 48, 64
        audio = file.add_stream(codec, rate, layout=layout, **sound)
        packets = []
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(clips.picture(1, number % 256, (48, 64)), "rgb24")
            frame.pts, frame.time_base = round(picture_at * FPS) + number, Fraction(1, FPS)
            packets += video.encode(frame)
        ticks = np.arange(round(sound_at * rate), round((picture_at + frames / FPS) * rate))
        samples = wave(ticks / rate - picture_at)
        samples = np.broadcast_to(samples, (audio.layout.nb_channels, len(ticks)))
        sounds = []
        for at in range(0, len(ticks), 1024):
            part = np.ascontiguousarray(samples[:, at : at + 1024].T, np.float32)
            frame = av.AudioFrame.from_ndarray(part.reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, int(ticks[at]), Fraction(1, rate)
            sounds += audio.encode(frame)
        packets += video.encode()
        packets += [packet for n, packet in enumerate(sounds + audio.encode()) if n not in lost]
        file.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return dl.VideoSet([path])[0]


def batches(samples, batch_size=1, **settings):
    with dl.PipelineManager() as manager:
        source = dl.ClipSource(
            samples, lambda sample, rng: sample, batch_size=batch_size, **settings
        )
        return list(manager.add("data", source))


def heard(*audios):
    found = batches([{"sound": audio} for audio in audios])
    return [batch["sound"][0].cpu().numpy() for batch in found]


def onset(sound, rate=16000):
    assert np.abs(sound).max() > 0.3
    return np.argmax(np.abs(sound[0]) > 0.2) / rate


@pytest.fixture(scope="module")
def beeping(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound") / "a.mp4", rate=44100, layout="stereo")


@pytest.mark.parametrize(("picture_at", "sound_at"), [(0, 0), (0.4, 0), (0, 0.31), (7.2, 7)])
@pytest.mark.parametrize(
    ("extension", "codec"),
    [
        *(("mp4", codec) for codec in ("aac", "libopus", "flac", "pcm_s16le")),
        *(("mkv", codec) for codec in ("aac", "libopus", "flac", "pcm_s16le")),
        *(("mov", codec) for codec in ("aac", "pcm_s24le")),
        *(("ts", codec) for codec in ("aac", "libopus", "ac3", "mp2")),
    ],
)
def test_a_beep_lands_on_its_frame(tmp_path, extension, codec, picture_at, sound_at):
    video = write(tmp_path / f"a.{extension}", codec, picture_at=picture_at, sound_at=sound_at)
    assert video.has_audio and video.frames == FRAMES
    leads = {20: 1.0, 40: 0.1, 100: 0.5, 60: 0.01}
    found = heard(*(dl.Audio(video, video.time_of(n) - s, s + 0.2) for n, s in leads.items()))
    assert [onset(sound) for sound in found] == pytest.approx(list(leads.values()), abs=0.005)


def test_an_edit_list_that_hides_the_start(tmp_path):
    """As after `ffmpeg -ss 0.4 -i ... -c copy`, which keeps the packets from the key frame on."""
    with (
        av.open(write(tmp_path / "whole.mp4").path) as whole,
        av.open(str(tmp_path / "cut.mp4"), "w") as cut,
    ):
        streams = [cut.add_stream_from_template(stream) for stream in whole.streams]
        for packet in (packet for packet in whole.demux() if packet.size):
            shift = round(0.4 / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
            packet.stream = streams[packet.stream.index]
            cut.mux(packet)
    (video,) = dl.VideoSet(tmp_path / "cut.mp4")
    sample = {"clip": dl.Clip(video, times=[0.4]), "sound": dl.Audio(video, 0, 1)}
    (batch,) = batches([sample])
    assert clips.numbers(batch["clip"][0]) == [20]
    assert onset(batch["sound"][0].cpu().numpy()) == pytest.approx(0.4, abs=0.005)


def test_a_beep_in_a_container_without_timestamps(tmp_path):
    video = write(tmp_path / "a.avi", "pcm_s16le")
    assert onset(*heard(dl.Audio(video, 2, 1))) == pytest.approx(0.4, abs=0.005)


def test_the_sound_of_joined_recordings_is_refused(tmp_path):
    (tmp_path / "joined.ts").write_bytes(2 * Path(write(tmp_path / "a.ts").path).read_bytes())
    with pytest.raises(dl.VideoError, match="has timestamps that start again"):
        heard(dl.Audio(dl.VideoSet(tmp_path / "joined.ts")[0], 6, 1))


def test_a_gap_in_the_sound_is_silence(tmp_path):
    video = write(tmp_path / "a.mkv", "pcm_s16le", lost=range(50, 60))
    assert onset(*heard(dl.Audio(video, 1, 1))) == pytest.approx(0.6, abs=0.005)


def test_time_of_follows_a_variable_rate(tmp_path):
    (video,) = dl.VideoSet(clips.write(tmp_path / "a.mp4", frames=4, ticks=[0, 1, 9, 12]))
    assert [video.time_of(n) for n in range(4)] == pytest.approx([0, 1 / 30, 0.3, 0.4])
    for wrong in (-1, 4, 0.5):
        with pytest.raises(dl.ConfigurationError, match=f"{wrong}"):
            video.time_of(wrong)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_stretches_are_exact_and_join_without_a_seam(tmp_path, rate):
    def tone(times):
        return 0.5 * np.sin(2 * np.pi * 437 * times)

    video = write(tmp_path / "a.mp4", "flac", rate=44100, wave=tone)
    parts = heard(*(dl.Audio(video, start, 0.5, rate=rate) for start in (2.0, 1.5, 1.0)))
    assert parts[0].dtype == np.float32 and parts[0].shape == (1, rate // 2)
    expected = tone(1 + np.arange(3 * rate // 2) / rate)
    assert np.abs(np.concatenate(parts[::-1], 1)[0] - expected).max() < 0.001


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [("a.mkv", "wavpack", {}), ("a.mp4", "libmp3lame", {"layout": "stereo", "bit_rate": 8000})],
)
def test_long_packets_and_packets_that_need_many_before_them(tmp_path, name, codec, settings):
    video = write(
        tmp_path / name, codec, rate=16000, wave=lambda t: np.sin(900 * t) / 2, **settings
    )
    starts = (2.0, 2.45, 3.3)
    whole, *parts = heard(dl.Audio(video, 0, 5), *(dl.Audio(video, s, 0.1) for s in starts))
    for start, part in zip(starts, parts, strict=True):
        assert np.abs(part - whole[:, round(start * 16000) :][:, :1600]).max() < 0.001


@pytest.mark.parametrize("layout", ["mono", "stereo", "5.1"])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_channels_are_mixed_as_ffmpeg_mixes_them(tmp_path, layout, channels):
    pitches = 100 * np.arange(1, av.AudioLayout(layout).nb_channels + 1)[:, None]
    video = write(tmp_path / "a.mp4", "flac", layout=layout, wave=lambda t: np.sin(pitches * t) / 3)
    mixer = av.AudioResampler("fltp", {1: "mono", 2: "stereo", 6: "5.1"}[channels])
    with av.open(video.path) as file:
        whole = [part.to_ndarray() for f in file.decode(audio=0) for part in mixer.resample(f)]
    (found,) = heard(dl.Audio(video, 1, 1, rate=48000, channels=channels))
    assert np.abs(found - np.concatenate(whole, 1)[:, 48000:96000]).max() < 1e-6


@pytest.mark.parametrize("rate", [48000, 16000])
def test_eight_channels_stay_apart(tmp_path, rate):
    pitches = 100 * np.arange(1, 9)[:, None]
    video = write(tmp_path / "a.mp4", "flac", layout="7.1", wave=lambda t: np.sin(pitches * t) / 3)
    (found,) = heard(dl.Audio(video, 1, 1, rate=rate, channels=8))
    assert np.abs(found - np.sin(pitches * (1 + np.arange(rate) / rate)) / 3).max() < 0.001


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts"])
def test_silence_where_a_file_has_no_sound(tmp_path, videos, extension):
    video = write(tmp_path / f"a.{extension}", wave=lambda times: np.sin(2000 * times) / 2)
    (mute,) = dl.VideoSet(videos[:1])
    early, late, *none = heard(
        dl.Audio(video, -1, 2), dl.Audio(video, 4, 2), dl.Audio(video, -9, 2),
        dl.Audio(video, 99, 2), dl.Audio(mute, 0, 2),
    )  # fmt: skip
    assert not mute.has_audio and np.shape(none) == (3, 1, 32000) and not np.any(none)
    assert not early[0, :15000].any() and onset(early) == pytest.approx(1, abs=0.005)
    assert not late[0, 17000:].any() and late[0, 15000:15900].std() > 0.3


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_only_the_wanted_stretch_is_read(tmp_path, monkeypatch, extension):
    video = write(tmp_path / f"a.{extension}", "pcm_s16le", layout="stereo", frames=1500)
    sizes, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda f, a, b: sizes.append(b - a) or read(f, a, b))
    heard(dl.Audio(video, 40, 1))
    assert 0 < sum(sizes) < os.path.getsize(video.path) / 6


@pytest.mark.parametrize(("extension", "codec"), [("mp4", "aac"), ("mkv", "flac")])
def test_damaged_sound_spoils_only_the_samples_that_hold_it(tmp_path, extension, codec):
    path = tmp_path / f"a.{extension}"
    write(path, codec, picture_at=1, wave=lambda times: np.sin(2000 * times) / 2)
    with av.open(str(path)) as file:
        data = next(bytes(p) for p in file.demux(audio=0) if p.pts * p.time_base > 3.4)
    path.write_bytes(path.read_bytes().replace(data, b"\x21" * len(data), 1))
    (video,) = dl.VideoSet(path)
    samples = [{"clip": dl.Clip(video, [9]), "sound": dl.Audio(video, s, 1)} for s in (1, 2, 3)]
    with pytest.raises(dl.VideoError, match=rf'a.{extension}" has damaged sound near 2\.'):
        batches(samples)
    (batch,) = batches(samples, 3, skip_bad=True)
    for key in ("valid", "clip", "sound"):
        assert [bool(row.any()) for row in batch[key]] == [True, False, True]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"start": float("nan")}, "start must be a number of seconds"),
        ({"start": "1"}, "start must be a number of seconds"),
        ({"seconds": 0}, "seconds=0 gives 0 samples"),
        ({"seconds": 1e6}, "the limit of 268,435,456"),
        ({"seconds": 2}, r"cannot share a batch.*\(1, 16000\), and the other of \(1, 32000\)"),
        ({"rate": 16}, "rate=16 must be from 1,000"),
        ({"rate": 44.1}, "rate must be a whole number"),
        ({"channels": 0}, "channels=0 must be from 1 to 8"),
        ({"video": "a.mp4"}, "needs a Video of a VideoSet"),
    ],
)
def test_a_wrong_value_names_its_item(beeping, wrong, message):
    good = {"video": beeping, "start": torch.tensor(0.5), "seconds": np.float32(1)}
    with pytest.raises(dl.ConfigurationError, match=f"item 1 .*{message}"):
        batches([{"sound": dl.Audio(**good)}, {"sound": dl.Audio(**good | wrong)}], 2)


def test_with_collate_sounds_may_differ_in_length(beeping):
    audios = [dl.Audio(beeping, 0.5, seconds, channels=2) for seconds in (1, 2)]
    (batch,) = batches([{"sounds": [audio]} for audio in audios], 2, collate=list)
    for sample, alone in zip(batch, heard(*audios), strict=True):
        assert np.array_equal(sample["sounds"][0].cpu(), alone)


def test_sound_from_an_archive_and_from_a_url(tmp_path, beeping):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(beeping.path, "a.mp4")
    fsspec.filesystem("memory").put_file(beeping.path, url := f"memory://{tmp_path.name}/a.mp4")
    for video in dl.VideoSet([tmp_path / "a.tar/a.mp4", url], storage_options={}):
        assert video.has_audio
        assert np.array_equal(*heard(dl.Audio(video, 1, 2), dl.Audio(beeping, 1, 2)))


def test_an_entry_without_has_audio_asks_the_file(beeping, videos):
    for video, expected in ((beeping, True), (dl.VideoSet(videos[:1])[0], False)):
        unknown = replace(video, info=video.info._replace(has_audio=None))
        assert unknown.has_audio is expected
        assert np.array_equal(*heard(dl.Audio(unknown, 0, 1), dl.Audio(video, 0, 1)))


def test_a_replaced_file_is_noticed(tmp_path):
    video = write(tmp_path / "a.mp4")
    write(tmp_path / "a.mp4", frames=50)
    with pytest.raises(dl.VideoError, match="has changed since it was indexed"):
        heard(dl.Audio(video, 0, 1))


def sound_processes():
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_ours = f"PPid:\t{os.getpid()}\n" in (folder / "status").read_text()
            if is_ours and b"decoding.sound" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def test_processes_give_the_same_sound_and_end_with_the_session(manager, beeping, monkeypatch):
    def sample(item, rng):
        return {"sound": dl.Audio(beeping, rng.uniform(0, 4), 1)}

    def four_batches():
        """Also whether this process has opened the file meanwhile."""
        opened.clear()
        return plain([loader.run() for _ in range(4)]), bool(opened)

    opened, av_open = [], av.open
    monkeypatch.setattr(av, "open", lambda *a, **named: opened.append(1) or av_open(*a, **named))
    source = dl.ClipSource(range(100_000), sample, batch_size=2, cpu_threads=1)
    loader = manager.add("data", source)
    loader.run(), loader.teardown()
    before, here = resources(), True
    for _ in range(1000):
        state, (from_a_process, here) = loader.state_dict(), four_batches()
        if not here:
            break
    assert not here and len(sound_processes()) == 1
    loader.teardown()
    assert not sound_processes() and settles_to(before)
    assert manager.reports[-1].busy_seconds["sound"] > 0

    loader.load_state_dict(state)
    assert four_batches() == (from_a_process, True) and not sound_processes()
    four_batches(), four_batches()
    state, (process,) = loader.state_dict(), sound_processes()
    os.kill(process, signal.SIGKILL)
    after_the_kill = four_batches()
    loader.teardown()
    assert not sound_processes() and settles_to(before)
    loader.load_state_dict(state)
    assert four_batches() == after_the_kill and after_the_kill[1]


def test_sound_that_crashes_its_process_is_named(manager, beeping):
    sample = lambda item, rng: {"sound": dl.Audio(beeping, 0, 1)}  # noqa: E731
    loader = manager.add("data", dl.ClipSource(range(999), sample, batch_size=20, cpu_threads=1))
    loader.run()
    (process,) = sound_processes()
    resource.prlimit(process, resource.RLIMIT_CORE, (0, 0))
    os.kill(process, signal.SIGABRT)
    with pytest.raises(dl.VideoError, match="has sound that crashes the decoder"):
        for _ in range(40):
            loader.run()
