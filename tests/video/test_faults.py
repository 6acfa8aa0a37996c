"""Unreadable and damaged videos: never a hang, a silent drop or a wrong frame."""

import os
import shutil
import socket
import threading
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import dali_lifecycle as dl

from .. import clips
from ..clips import ids, samples, stamps


def halved(path, **settings):
    clips.write(path, frames=60, **settings)
    os.truncate(path, path.stat().st_size * 2 // 3)


def sound(path):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        file.mux(stream.encode(frame) + stream.encode())


UNREADABLE = {
    "missing.mp4": (lambda path: None, "does not exist"),
    "empty.mp4": (Path.touch, "is empty"),
    "page.mp4": (lambda path: path.write_text("<html>404</html>"), "is not a video"),
    "folder.mp4": (Path.mkdir, "is a folder with no images"),
    "pipe.mp4": (os.mkfifo, "not a regular file"),
    "sound.mp4": (sound, "has no video stream"),
    "no_index.mp4": (halved, "cut off"),
    "half.mp4": (lambda path: halved(path, muxing={"movflags": "faststart"}), "cut off"),
    "half.mkv": (halved, "cut off"),
    "half.avi": (lambda path: halved(path, codec="mpeg4"), "cut off"),
    "huge.y4m": (
        lambda path: path.write_bytes(b"YUV4MPEG2 W20000 H16 F30:1 C420\nFRAME\n" + bytes(480000)),
        "past the limit",
    ),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_video_is_refused_or_skipped_with_its_cause(videos, tmp_path, name):
    make, cause = UNREADABLE[name]
    make(tmp_path / name)
    rows = [videos[0], str(tmp_path / name), videos[2]]
    with pytest.raises(dl.VideoError, match=rf"(?s)1 of 3 videos.*{name}.*{cause}.*skip_bad"):
        dl.VideoSource(rows, frames=2, batch_size=2)
    source = dl.VideoSource(rows, frames=2, batch_size=2, skip_bad=True)
    (entry,) = source.skipped
    assert (entry.path, entry.row, source.files) == (rows[1], 1, rows) and cause in entry.cause
    assert [sample["index"] for sample in samples(rows, frames=2, skip_bad=True)] == [0, 2]


def test_one_error_counts_all_and_names_a_few(tmp_path):
    with pytest.raises(dl.VideoError, match=r"(?s)40 of 40.*0\.mp4.*and 35 more.*root=") as caught:
        dl.VideoSource([f"{n}.mp4" for n in range(40)], frames=2, batch_size=2, skip_bad=True)
    assert "39.mp4" not in str(caught.value)


def test_urls_and_playlists_fetch_nothing(videos, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp4"
        shutil.copy(videos[0], tmp_path / "a.mp4")
        playlists = {
            "hls.mp4": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            "concat.mp4": "ffconcat version 1.0\nfile a.mp4\n",
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
        rows = [url, *playlists, "concat:a.mp4|a.mp4", "a.mp4"]
        source = dl.VideoSource(rows, root=tmp_path, frames=2, batch_size=2, skip_bad=True)
        with pytest.raises(dl.VideoError, match=r"URL.*storage_options"):
            dl.VideoSource([url], frames=2, batch_size=2)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    causes = [entry.cause.split(",")[0] for entry in source.skipped]
    assert causes == ["is a URL", "is a playlist", "is a playlist", "does not exist"]


def test_damage_in_mid_epoch_names_the_file(manager, damaged):
    loader = manager.add("data", dl.VideoSource([damaged], frames=5, clip_step=5, batch_size=2))
    with pytest.raises(dl.VideoError, match=r"damaged\.mp4.*damaged.*skip_bad"):
        list(loader)
    assert loader.position == 2 and manager.live == []


def test_with_skip_bad_a_damaged_clip_is_marked(damaged, caplog):
    found = samples([damaged], frames=5, clip_step=5, skip_bad=True)
    assert [bool(sample["valid"]) for sample in found] == [*[True] * 4, False, False, True, True]
    for start, sample in zip(range(0, 40, 5), found, strict=True):
        right = stamps(sample["video"]) == [(1, start + n) for n in range(5)]
        assert right if sample["valid"] else not sample["video"].any()
    assert caplog.text.count("damaged.mp4") == 1


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 900)])
def test_a_file_that_goes_after_indexing_loses_nothing_once_it_is_back(
    manager, videos, tmp_path, harm
):
    copies = [shutil.copy(path, tmp_path) for path in videos[:8]]
    loader = manager.add("data", dl.VideoSource(copies, frames=2, batch_size=2))
    harm(copies[5])
    batches, found = iter(loader), []
    with pytest.raises(dl.VideoError, match=r"05\.mp4"):
        for batch in batches:
            found += ids(batch)
    shutil.copy(videos[5], tmp_path)
    assert found + [number for batch in batches for number in ids(batch)] == list(range(8))


def zero_a_packet(path):
    with av.open(path) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][1]
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@pytest.mark.parametrize("keeps_time", [False, True])
@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_damaged_file_works_once_it_is_mended(
    manager, route, videos, tmp_path, keeps_time, skip_bad
):
    copy = shutil.copy(videos[3], tmp_path)
    zero_a_packet(copy)
    before = os.stat(copy)
    loader = manager.add("data", dl.VideoSource([copy], frames=8, batch_size=1, skip_bad=skip_bad))
    if skip_bad:
        assert not loader.peek_sample()["valid"]
    else:
        with pytest.raises(dl.VideoError):
            loader.run()
    shutil.copy(videos[3], copy)
    if keeps_time:
        os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    batch = loader.run()
    assert batch["valid"].all() and stamps(batch["video"][0]) == [(3, n) for n in range(2, 10)]


@pytest.mark.parametrize("renamed", [False, True])
def test_a_file_of_the_same_size_and_time_is_not_read_by_the_old_index(route, tmp_path, renamed):
    old = clips.write(tmp_path / "a.mp4", 1, 20)
    new = clips.write(tmp_path / "b.mp4", 2, 20, options={"g": "7", "bf": "0"})
    for path in (old, new):
        os.truncate(path, 50_000)
        os.utime(path, ns=(5, 5))
    with dl.PipelineManager(route) as manager:
        loader = manager.add("data", dl.VideoSource([old], frames=4, batch_size=1))
        assert ids(next(iter(loader))) == [1]
        (os.replace if renamed else shutil.copy2)(new, old)
        assert stamps(next(iter(loader))["video"][0]) == [(2, n) for n in range(8, 12)]


@pytest.mark.parametrize("suffix", ["mp4", "jpg"])
def test_each_file_of_a_large_batch_is_read_as_it_is_now(manager, tmp_path, suffix):
    old, new = originals = [tmp_path / f"{name}.{suffix}" for name in ("old", "new")]
    for video, path in enumerate(originals, 1):
        if suffix == "jpg":
            Image.fromarray(clips.picture(video, 0, (96, 128))).save(path)
        else:
            clips.write(path, video, 1)
        os.truncate(path, 20_000)
        os.utime(path, ns=(5, 5))
    paths = [shutil.copy2(old, tmp_path / f"{row}.{suffix}") for row in range(240)]
    source = dl.VideoSource(paths, frames=1, batch_size=48, shuffle=True, skip_bad=True)
    os.remove(paths[0])
    os.truncate(paths[1], 10)
    os.chmod(paths[2], 0o600)
    for path in paths[3::8]:
        shutil.copy2(new, path)
    found = {}
    for batch in manager.add("data", source):  # Two readers share each of the later batches.
        rows = zip(batch["index"].tolist(), ids(batch), batch["valid"].tolist(), strict=True)
        found |= {row: video for row, video, valid in rows if valid}
    assert found == {row: 2 if row % 8 == 3 else 1 for row in range(2, 240)}


def test_a_file_replaced_by_another_video_is_not_read_as_the_first(manager, videos, tmp_path):
    copy = shutil.copy(videos[0], tmp_path)
    loader = manager.add("data", dl.VideoSource([copy], frames=2, batch_size=2))
    clips.write(Path(copy), frames=5)
    with pytest.raises(dl.VideoError, match="has changed since it was indexed"):
        loader.run()


def test_a_file_whose_times_have_changed_is_refused_until_it_is_back(manager, tmp_path):
    first = clips.write(tmp_path / "first.mp4", 1, 6, ticks=[0, 1, 2, 9, 10, 11])
    other = clips.write(tmp_path / "other.mp4", 1, 6, ticks=[0, 1, 8, 9, 10, 11])
    path = shutil.copy(first, tmp_path / "a.mp4")
    loader = manager.add("data", dl.VideoSource([path], frames=12, fps=30, batch_size=1))
    shutil.copy(other, path)
    dl.VideoSet([path])
    with pytest.raises(dl.VideoError, match="has changed"):
        loader.run()
    shutil.copy(first, path)
    assert clips.numbers(loader.run()["video"][0]) == [0, 1, *[2] * 7, 3, 4, 5]


def test_a_thread_that_the_system_refuses(manager, videos, monkeypatch):
    start = threading.Thread.start

    def refuse(thread):
        if thread.name == "dali-lifecycle read":
            raise RuntimeError("can't start new thread")
        start(thread)

    loader = manager.add("data", dl.VideoSource(videos[:2], frames=2, batch_size=2))
    with monkeypatch.context() as patch, pytest.raises(dl.PipelineError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        loader.run()
    assert ids(loader.run()) == [0, 1]
