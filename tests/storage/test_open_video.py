"""`open_video`, and videos that travel between processes."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import dali_lifecycle as dl
from dali_lifecycle.video.index import opening

from .. import clips
from ..support import ROOT
from .conftest import write_tar
from .test_own_index import command


def shown(video, frames=(3, 1)):
    return clips.stamps(dl.Clip(video, frames).read())


def in_workers(function, items, **settings):
    loader = DataLoader(items, None, num_workers=1, collate_fn=function, timeout=60, **settings)
    return list(loader)


@pytest.fixture
def sources(site, web):
    """One video in each form. It has the id 5 and a variable rate."""
    path = site / "a.mp4"
    clips.write(path, 5, 24, ticks=[n + n // 3 for n in range(24)])
    tar = write_tar(site / "b.tar", {"a.mp4": path})
    urls = [f"{web.url}/{rest}" for rest in ("a.mp4", "a.mp4?key=SECRET", "b.tar/a.mp4?key=SECRET")]
    return [path, f"{tar}/a.mp4", *urls, path.read_bytes(), bytearray(path.read_bytes())]


def test_every_kind_of_source_gives_the_video_of_a_set(sources):
    known = dl.VideoSet(sources[:1])[0]
    with open(sources[0], "rb") as file:
        file.read(10)
        videos = list(map(dl.open_video, [*sources, file, io.BytesIO(sources[-1])]))
    for video in [known, *videos]:
        assert (video.frames, video.fps, video.seconds) == (24, known.fps, known.seconds)
        assert (video.time_of(6), video.key_frames) == (pytest.approx(8 / 30), [0, 10, 20])
        assert shown(video) == [(5, 3), (5, 1)]
        assert "SECRET" not in repr(dl.Clip(video))


@pytest.mark.parametrize("kind", ["jpg", "mpo", "png", "bmp", "ppm", "webp", "tiff", "mjpeg"])
def test_the_bytes_of_an_image_need_no_extension(tmp_path, kind):
    path = tmp_path / f"a.{kind}".replace("mpo", "jpg")
    first, *others = (Image.fromarray(clips.picture(5, number, (96, 128))) for number in range(4))
    if kind == "mjpeg":
        with open(path, "wb") as file:
            for picture in [first, *others]:
                picture.save(file, "jpeg")
    elif kind == "mpo":
        first.save(path, kind, save_all=True, append_images=others)
    else:
        first.save(path)
    named, nameless = (dl.Clip(dl.open_video(each)).read() for each in (path, path.read_bytes()))
    assert torch.equal(named, nameless)
    assert clips.numbers(nameless) == ([0, 1, 2, 3] if kind == "mjpeg" else [0])


def test_workers_fetch_while_their_parent_does(site, web, bucket):
    clips.write(site / "a.mp4", 5)
    bucket.upload(site)
    places = [(f"{web.url}/a.mp4", None), (f"{bucket.url}/a.mp4", bucket.options)]
    done = threading.Event()

    def fetch(place):
        return shown(dl.open_video(place[0], storage_options=place[1]))

    def keep_busy():
        while not done.is_set():
            list(map(fetch, places))

    expected = list(map(fetch, places))
    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(keep_busy)
        try:
            found = [in_workers(fetch, places) for _ in range(3)]
        finally:
            done.set()
        busy.result()
    assert found == [expected] * 3 and expected == [[(5, 3), (5, 1)]] * 2


@pytest.mark.parametrize("cache", ["works", "is broken"])
@pytest.mark.parametrize("carried", [2**15, 0])
def test_a_video_from_a_worker_is_not_scanned_again(
    sources, scanned, web, monkeypatch, cache, carried
):
    dl.open_video(f"{web.url}/b.tar/a.mp4")  # The worker is forked from a process with a client.
    monkeypatch.setattr(opening, "TABLE_BYTES_CARRIED", carried)
    if cache == "is broken":
        monkeypatch.setenv("XDG_CACHE_HOME", str(sources[0]))
    videos = in_workers(dl.open_video, sources)
    scanned.clear()
    web.requests.clear()
    for video in videos:
        assert (shown(video), video.time_of(6)) == ([(5, 3), (5, 1)], pytest.approx(8 / 30))
    assert not scanned
    assert web.asked_for("b.tar?key=SECRET")


def test_a_file_is_scanned_once_until_it_changes(tmp_path, scanned):
    path, tar = clips.write(tmp_path / "a.mp4", 1, 12), tmp_path / "b.tar"
    write_tar(tar, {"a.mp4": tmp_path / "a.mp4", "a.cls": "cat"})
    dl.VideoSet([path])
    before = [dl.open_video(name) for name in [path, f"{tar}/a.mp4"] * 2]
    assert scanned == [path, f"{tar}/a.mp4"]

    times = os.stat(path)
    clips.write(tmp_path / "a.mp4", 2, 15)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    write_tar(tar, {"a.cls": "dog", "a.mp4": tmp_path / "a.mp4"})
    for video in before[:2]:
        with pytest.raises(dl.VideoError, match=r"has changed|other labels"):
            shown(video)
        assert shown(dl.open_video(video.path), [14]) == [(2, 14)]


def test_urls_that_differ_in_their_queries_stay_apart(site, web, scanned, manager):
    for number in (1, 2):
        clips.write(site / f"{number}.mp4", number)
    web.fault = lambda path: (302, {"Location": f"/{path[-1]}.mp4"}) if "?" in path else None
    videos = [dl.open_video(f"{web.url}/get?key={key}&id={n}") for key in "ab" for n in (1, 2)]
    assert len(scanned) == 2  # A new signature needs no new scan.
    source = dl.ClipSource(videos, lambda video, _: {"video": dl.Clip(video)}, batch_size=4)
    assert clips.ids(next(iter(manager.add("data", source)))) == [1, 2, 1, 2]


@pytest.mark.slow
def test_a_pickled_video_leaves_its_collection_behind(originals, site, web):
    for number in range(40):
        shutil.copy(next(originals.glob("cat/*.mp4")), site / f"{number}.mp4")
    urls = [f"{web.url}/{number}.mp4?key=SECRET{number}" for number in range(2)]
    command("index", site, "--output", site / "index")
    indexed = dl.VideoSet(site, index=site / "index")
    sent = pickle.dumps([indexed[7], dl.VideoSet(urls, storage_options={})[1]])
    assert len(sent) < 2000 and b"SECRET0" not in sent
    assert pickle.loads(sent)[0] == indexed[7]

    program = (
        "import pickle, sys\nfrom tests.clips import numbers\nfrom dali_lifecycle import Clip\n"
        "print([numbers(Clip(video, [4]).read()) for video in pickle.load(sys.stdin.buffer)])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=sent, capture_output=True, cwd=ROOT, check=True
    )
    assert (done.stdout, b"scanned again" in done.stderr) == (b"[[4], [4]]\n", False)
    assert web.requests[-1][0] == "/1.mp4?key=SECRET1"


def test_bad_sources_are_named_without_their_secrets(tmp_path, web):
    (closed := io.BytesIO(b"SECRET")).close()
    for source, error, message in [
        (tmp_path / "a.mp4", dl.VideoError, 'a.mp4" does not exist'),
        (f"{web.url}/a.mp4?key=SECRET", dl.VideoError, 'a.mp4" does not exist'),
        ("", dl.ConfigurationError, "empty path"),
        (closed, dl.ConfigurationError, "closed file.*must be open"),
        (b"", dl.VideoError, "<bytes .* empty"),
        (b"SECRET" * 50, dl.VideoError, "<bytes "),
        ({"bytes": b"SECRET"}, dl.ConfigurationError, "not a dict"),
        (io.StringIO("SECRET"), dl.ConfigurationError, "'rb', not a StringIO"),
    ]:
        with pytest.raises(error, match=message) as raised:
            dl.open_video(source)
        assert "SECRET" not in str(raised.value)
