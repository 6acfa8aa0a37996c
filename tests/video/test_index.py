"""The index and its cache."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import files
from dali_lifecycle.video.index import scanners, times
from dali_lifecycle.video.index.build import build_index
from dali_lifecycle.video.index.cache import IndexCache, cache_file
from dali_lifecycle.video.index.info import TRANSPOSE, Stamp
from dali_lifecycle.video.index.packets import PacketTable
from dali_lifecycle.video.index.scan import scan

from .. import clips
from ..support import ROOT, script


@pytest.fixture(autouse=True)
def probed(tmp_path, monkeypatch):
    """The files that this process has scanned, starting from an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = []
    for module in (scanners, files):
        monkeypatch.setattr(
            module, "scan", lambda path, stop: paths.append(path) or scan(path, stop)
        )
    return paths


def links(videos, folder, count):
    for number in range(count):
        os.symlink(videos[number % len(videos)], folder / f"{number}.mp4")
    return [str(folder / f"{number}.mp4") for number in range(count)]


def cached(paths):
    stamps = {path: Stamp(os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths}
    with closing(IndexCache()) as cache:
        return cache.load(stamps)


def test_the_facts(tmp_path):
    path = clips.write(tmp_path / "a.mp4", 0, 25, (128, 96), turns=1, rate=25, bt709=True)
    info = build_index([path]).infos[path]
    assert info[:5] == (25, 128, 96, "h264", 25) and info.upright_size == (128, 96)
    assert info.colorspace == "bt709"
    assert PacketTable.unpack(scan(path).packed_table).keys.tolist() == [0, 10, 20]


def test_a_file_is_opened_again_only_when_it_has_changed(videos, tmp_path, probed):
    copy = shutil.copy(videos[0], tmp_path)
    first = build_index([copy, copy, videos[1]])
    assert build_index([videos[1], copy]) == first and len(probed) == 2
    os.utime(copy, ns=(1, 1))
    build_index([videos[1], copy])
    assert probed[2:] == [copy]
    assert cache_file().is_relative_to(tmp_path / "cache")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00.mp4", "cache"]


def change_a_row(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE videos SET facts = CAST(replace(facts, '[12', '[13') AS BLOB)")


@pytest.mark.parametrize(
    "harm",
    [lambda file: file.write_text("junk" * 99), lambda file: os.truncate(file, 4500), change_a_row],
)
def test_a_damaged_cache_is_rebuilt(videos, probed, harm):
    first = build_index(videos[:3])
    harm(cache_file())
    assert build_index(videos[:3]) == build_index(videos[:3]) == first and len(probed) == 6


def test_a_cache_that_cannot_be_written_costs_a_warning(videos, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert len(build_index(videos[:3]).infos) == 3
    assert caplog.text.count("not cached") == 1


@pytest.mark.parametrize("pragma", ["query_only = ON", "max_page_count = 1"])
def test_a_full_or_read_only_cache_is_kept_and_still_read(
    videos, probed, monkeypatch, caplog, pragma
):
    build_index(videos[:3])
    connect = sqlite3.connect

    def restricted(*arguments, **settings):
        database = connect(*arguments, **settings)
        database.execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", restricted)
    assert len(build_index(videos).infos) == len(probed) == 26
    assert ("readonly" if "only" in pragma else "full") in caplog.text
    assert len(cached(videos[:3])) == 3


@pytest.mark.parametrize("spare", range(4))
@pytest.mark.parametrize("when", ["indexing", "reading"])
def test_too_many_open_files_is_no_fault_of_the_videos(videos, manager, spare, when):
    build_index(videos[:2])
    make = lambda: dl.VideoSource(videos[:6], frames=2, batch_size=6, skip_bad=True)  # noqa: E731
    if when == "reading":
        loader = manager.add("data", make())
        loader.peek_sample()
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 64, limits[1]))
    try:
        with pytest.raises(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(held.pop())
        if when == "reading":
            assert loader.run()["valid"].all() and spare
        else:
            assert make().skipped == [] and spare
    except dl.LifecycleError as error:
        assert "open files" in str(error) and "damaged" not in str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in held:
            os.close(descriptor)
    assert len(cached(videos[:2])) == 2 and make().skipped == []


COUNTING = """
    import sys
    from dali_lifecycle.video.index import build, scanners

    asked, submit = [], scanners.Scanners.submit
    scanners.Scanners.submit = lambda self, path: asked.append(path) or submit(self, path)
    print(sum(info.frames for info in build.build_index(sys.argv[1:]).infos.values()), len(asked))
"""


@pytest.mark.slow
def test_processes_that_start_on_a_cold_cache_scan_each_file_once(videos, tmp_path, probed):
    paths = links(videos, tmp_path, 300)
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: script(COUNTING, *paths), range(3)))
    frames, scanned = zip(*(map(int, result.stdout.split()) for result in results), strict=True)
    assert frames == (3600,) * 3 and sum(scanned) == 300
    assert not any(result.stderr for result in results)
    assert len(build_index(paths).infos) == 300 and probed == []


def test_the_claims_of_a_process_that_died_are_taken_over(videos, monkeypatch):
    monkeypatch.setattr("dali_lifecycle.video.index.cache.CLAIM_SECONDS", 0.3)
    with closing(IndexCache()) as dead, closing(IndexCache()) as other:
        assert dead.claim(videos[:2]) == videos[:2] and other.claim(videos[1:3]) == [videos[2]]
    assert len(build_index(videos[:4]).infos) == 4


@pytest.mark.slow
def test_ctrl_c_stops_the_indexing_and_keeps_what_is_done(videos, tmp_path):
    paths = links(videos, tmp_path, 6000)
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "import dali_lifecycle as dl; dl.VideoSet(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        while not (done := len(cached(paths[:50]))):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]
    assert done <= len(cached(paths)) < 6000
    with closing(IndexCache()) as cache:
        assert cache.claim(paths) == paths


def test_memory_holds_nothing_that_grows_with_a_video(tmp_path):
    ticks = [n + n // 3 * 2 for n in range(600)]
    path = clips.write(tmp_path / "a.mp4", 0, 600, (32, 32), ticks=ticks, options={"g": "1"})
    info = build_index([path]).infos[path]
    assert len(repr(info)) < 500 + len(path)
    assert (30 * info.times()).round().tolist() == ticks
    cache_file().unlink()
    times._load.cache_clear()
    assert (30 * info.times()).round().tolist() == ticks


def install(name, tmp_path):
    (tmp_path / "cache/dali-lifecycle").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples" / name, tmp_path / "cache/dali-lifecycle")


def test_the_sample_of_version_1_opens_whole(tmp_path):
    install("index-v1.sqlite", tmp_path)
    stamps = dict.fromkeys(["/data/phone.mp4", "/data/slow.mp4"], Stamp(1, 2))
    with closing(IndexCache()) as cache:
        cache.store(cache.load_released(stamps))
        check_the_sample(cache, stamps)


def test_the_sample_of_version_2_opens_whole(tmp_path):
    install("index-v2.sqlite", tmp_path)
    stamps = dict.fromkeys(["/data/phone.mp4", "/data/slow.mp4"], Stamp(1, 2))
    with closing(IndexCache()) as cache:
        cache.store(cache.load_released(stamps))
        check_the_sample(cache, stamps)


def check_the_sample(cache, stamps):
    phone, slow = map(cache.load(stamps).get, stamps)
    assert (phone.frames, phone.upright_size, phone.codec) == (25, (128, 96), "h264")
    assert phone.orientation & TRANSPOSE and (phone.colorspace, phone.rate) == ("bt709", 25)
    assert (phone.cpu_reason, slow.cpu_reason, slow.variable_rate) == ("", "", True)
    seconds = memoryview(cache.load_times("/data/slow.mp4", Stamp(1, 2))).cast("d")
    assert [round(30 * second) for second in seconds] == [0, 1, 2, 6, 10]
