"""The index and its cache."""

import fcntl
import itertools
import json
import os
import pickle
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import dali_lifecycle as dl
from dali_lifecycle.cli.main import app
from dali_lifecycle.video.index import build
from dali_lifecycle.video.index.cache import IndexCache, cache_file
from dali_lifecycle.video.index.index import Index
from dali_lifecycle.video.index.migration import old_entry
from dali_lifecycle.video.scanning.info import TRANSPOSE, Stamp, VideoInfo
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan
from dali_lifecycle.video.workers import WorkerProcess

from .. import clips
from ..support import ROOT, script
from . import test_audio, test_damage, unusual


@pytest.fixture(autouse=True)
def opened(tmp_path, monkeypatch):
    """The videos that this process has opened, starting from an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths, system_open = set(), os.open

    def watched(path, *arguments, **settings):
        if str(path).endswith(".mp4"):
            paths.add(path)
        return system_open(path, *arguments, **settings)

    monkeypatch.setattr(os, "open", watched)
    return paths


def facts(paths):
    """Each video's facts, as a new collection has them."""
    return {video.path: video.info for video in dl.VideoSet(paths)}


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
    info = facts([path])[path]
    assert info[:5] == (25, 128, 96, "h264", 25) and info.upright_size == (128, 96)
    assert info.colorspace == "bt709"
    assert PacketTable.unpack(scan(path).packed_table).keys.tolist() == [0, 10, 20]


def test_a_file_is_opened_again_only_when_it_has_changed(videos, tmp_path, opened):
    copy = shutil.copy(videos[0], tmp_path)
    first = facts([copy, copy, videos[1]])
    assert opened == {copy, videos[1]}
    opened.clear()
    assert facts([videos[1], copy]) == first and not opened
    os.utime(copy, ns=(1, 1))
    facts([videos[1], copy])
    assert opened == {copy}
    assert cache_file().is_relative_to(tmp_path / "cache")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00.mp4", "cache"]


def change_a_row(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE videos SET facts = CAST(replace(facts, '[12', '[13') AS BLOB)")


def replacing(old, new):
    return lambda file: file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.write_text("junk" * 99),
        lambda file: os.truncate(file, 4500),
        change_a_row,
        replacing(b"checksum", b"chdcksum"),
        replacing(b"CREATE TABLE", b"CREATE \xd4ABLE"),
    ],
)
def test_a_damaged_cache_is_rebuilt(videos, opened, harm):
    first = facts(videos[:3])
    harm(cache_file())
    for scanned in (set(videos[:3]), set()):
        opened.clear()
        assert facts(videos[:3]) == first and opened == scanned


def test_a_cache_that_cannot_be_written_costs_a_warning(videos, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert len(facts(videos[:3])) == 3
    assert caplog.text.count("not cached") == 1


@pytest.mark.parametrize("pragma", ["query_only = ON", "max_page_count = 1"])
def test_a_full_or_read_only_cache_is_kept_and_still_read(
    videos, opened, monkeypatch, caplog, pragma
):
    facts(videos[:3])
    connect = sqlite3.connect

    def restricted(*arguments, **settings):
        database = connect(*arguments, **settings)
        database.execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", restricted)
    opened.clear()
    assert len(facts(videos)) == 26 and opened == set(videos[3:])
    assert ("readonly" if "only" in pragma else "full") in caplog.text
    assert len(cached(videos[:3])) == 3


@pytest.mark.parametrize("spare", range(4))
@pytest.mark.parametrize("when", ["indexing", "reading"])
def test_too_many_open_files_is_no_fault_of_the_videos(videos, manager, spare, when):
    facts(videos[:2])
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
    import dali_lifecycle as dl

    print(sum(video.frames for video in dl.VideoSet(sys.argv[1:])))
"""


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, True])
def test_processes_that_start_together_scan_each_file_once(videos, tmp_path, opened, damaged):
    if damaged:
        cache_file().parent.mkdir(parents=True)
        cache_file().write_text("junk" * 99)
    paths = links(videos, tmp_path, 300)
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: script(COUNTING, *paths), range(3)))
    assert [int(result.stdout) for result in results] == [3600] * 3
    with closing(sqlite3.connect(cache_file())) as database:
        # A row that is stored a second time gets a new number.
        assert database.execute("SELECT max(rowid) FROM details").fetchone() == (300,)
    assert not any(result.stderr for result in results)
    assert len(facts(paths)) == 300 and not opened


HOLDING = """
import sys
from dali_lifecycle.video.index.cache import cache_file
from dali_lifecycle.video.index.build import Claims

claims = Claims(cache_file().with_suffix(".claims"))
print(all(map(claims.take, sys.argv[1:])), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_the_claims_of_a_process_that_was_killed_or_hangs_are_taken_over(
    videos, monkeypatch, killed
):
    monkeypatch.setattr(build, "PATIENCE_SECONDS", 10**6 if killed else 0.2)
    facts(videos[:1])
    command = [sys.executable, "-c", HOLDING, *videos[:4]]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1) as process:
        assert process.stdout.readline() == b"True\n"
        if killed:
            process.kill()
        assert len(facts(videos[:4])) == 4


def test_a_flipped_bit_in_a_path_costs_only_a_scan(videos):
    paths, chance = videos[:3], random.Random(0)
    first, whole = facts(paths), cache_file().read_bytes()
    name = os.fsencode(paths[1])
    places = [at for at in range(len(whole)) if whole.startswith(name, at)]
    assert len(places) >= 3
    # The last flip turns the path into another video's.
    flips = [*((chance.randrange(len(name)), 1 << bit) for bit in range(8)), (len(name) - 5, 1)]
    for place, (at, bit) in itertools.product(places, flips):
        data = bytearray(whole)
        data[place + at] ^= bit
        cache_file().write_bytes(data)
        assert facts(paths) == first
        for _ in range(2):  # What the first round finds missing is stored, as decoding does.
            with closing(IndexCache()) as cache:
                tables = cache.load_tables(paths)
                cache.store((path, scan(path)) for path in paths if path not in tables)
        assert sorted(tables) == paths and cached(paths) == first


def test_a_rank_that_met_the_damage_keeps_the_index_that_another_rebuilt(videos, tmp_path):
    facts(videos[:3])
    rebuilt = shutil.copy(cache_file(), tmp_path)
    with ThreadPoolExecutor(1) as thread, another_rank_in_a_damaged_index(videos):
        loading = thread.submit(cached, videos[:3])
        assert not wait([loading], 0.2).done
        os.replace(rebuilt, cache_file())
    assert len(loading.result()) == len(cached(videos[:3])) == 3


def test_a_rank_goes_on_in_the_index_that_replaced_its_own(videos, caplog):
    with closing(IndexCache()) as cache:
        cache.store([(videos[0], scan(videos[0]))])
        cache_file().unlink()
        facts(videos[1:2])
        cache.store([(videos[2], scan(videos[2]))])
    assert list(cached(videos[:3])) == videos[1:3] and not caplog.text


def test_a_rank_whose_journal_another_has_deleted_goes_on_storing(videos, monkeypatch, caplog):
    facts(videos[:1])
    connect, journals = sqlite3.connect, [f"{cache_file()}-journal"]

    def delete():
        while journals:
            os.unlink(journals.pop())

    def robbed(*arguments, **settings):
        database = connect(*arguments, **settings)
        database.set_trace_callback(lambda sql: sql == "COMMIT" and delete())
        return database

    monkeypatch.setattr(sqlite3, "connect", robbed)
    with closing(IndexCache()) as cache:
        for path in videos[1:3]:
            cache.store([(path, scan(path))])
    assert not journals and len(cached(videos[:3])) == 3 and not caplog.text


@contextmanager
def another_rank_in_a_damaged_index(videos):
    """It stays in the middle of a query until the block ends."""
    facts(videos[:1])
    with open(cache_file().with_suffix(".lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        cache_file().write_text("junk" * 99)
        yield


def test_a_damaged_index_is_replaced_only_when_no_rank_is_using_it(videos, caplog):
    with closing(IndexCache()) as cache, ThreadPoolExecutor(1) as thread:
        with another_rank_in_a_damaged_index(videos):
            storing = thread.submit(cache.store, [(videos[1], scan(videos[1]))])
            assert not wait([storing], 0.3).done and cache_file().read_text() == "junk" * 99
        storing.result(60)
    assert list(cached(videos[:2])) == videos[1:2] and not caplog.text


def test_a_rank_that_hangs_in_a_damaged_index_holds_up_no_teardown(videos):
    cache = IndexCache()
    with ThreadPoolExecutor(1) as thread, another_rank_in_a_damaged_index(videos):
        loading = thread.submit(cache.load_tables, videos[:1])
        assert not wait([loading], 0.1).done
        cache.close()
        assert loading.result(60) == {} and cache_file().read_text() == "junk" * 99


def test_a_rank_that_hangs_in_a_damaged_index_costs_a_warning(videos, monkeypatch, caplog):
    with another_rank_in_a_damaged_index(videos):
        monkeypatch.setattr("dali_lifecycle.video.index.cache.LOCK_WAIT_SECONDS", 0.05)
        assert list(facts(videos[:3])) == videos[:3]
    assert caplog.text.count("not cached") == 1


def test_a_damaged_table_of_packets_is_noticed(videos):
    packed = scan(videos[0]).packed_table
    for at in range(len(packed)):
        with pytest.raises(ValueError):
            PacketTable.unpack(packed[:at] + bytes([packed[at] ^ 4]) + packed[at + 1 :])


RAISING_AT_CTRL_C = "signal.signal(signal.SIGINT, signal.default_int_handler)"


@pytest.mark.slow
def test_ctrl_c_stops_the_indexing_and_keeps_what_is_done(videos, tmp_path):
    paths = links(videos, tmp_path, 600)
    cache_file().parent.mkdir(parents=True)
    code = f"import signal, dali_lifecycle as dl; {RAISING_AT_CTRL_C}; dl.VideoSet('{tmp_path}')"
    # Another rank has claimed one video, so the script cannot finish before the signal comes.
    with closing(build.Claims(cache_file().with_suffix(".claims"))) as claims:
        assert claims.take(paths[-1])
        command = [sys.executable, "-c", code]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            while not (done := len(cached(paths))) and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.communicate()[1].endswith("KeyboardInterrupt\n")
    assert 0 < done <= len(cached(paths)) < 600


def test_memory_holds_nothing_that_grows_with_a_video(tmp_path):
    ticks = [n + n // 3 * 2 for n in range(600)]
    path = clips.write(tmp_path / "a.mp4", 0, 600, (32, 32), ticks=ticks, options={"g": "1"})
    info, unused = facts([path])[path], facts([path])[path]
    assert len(repr(info)) < 500 + len(path)
    assert (30 * info.times()).round().tolist() == ticks
    cache_file().unlink()
    assert (30 * unused.times()).round().tolist() == ticks


@pytest.mark.parametrize("own_index", [False, True])
def test_videos_can_be_pickled(tmp_path, own_index):
    path = clips.write(tmp_path / "a.mp4", 0, 5, ticks=[0, 1, 2, 6, 10])
    CliRunner().invoke(app, ["index", path, "--output", f"{tmp_path}/index"])
    videos = dl.VideoSet(path, index=tmp_path / "index" if own_index else None)
    (video,) = pickle.loads(pickle.dumps(videos))
    assert video == videos[0] and round(30 * video.time_of(3)) == 6


def old_entries():
    """Of the samples' videos, which no longer exist."""
    for path, stamp in SAMPLE_STAMPS.items():
        file = SimpleNamespace(name=path, version=lambda stamp=stamp: stamp)
        if entry := old_entry(file, cache_file().parent):
            yield path, entry


def install(name, tmp_path):
    (tmp_path / "cache/dali-lifecycle").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples" / name, tmp_path / "cache/dali-lifecycle")


SAMPLE_STAMPS = dict.fromkeys(["/data/phone.mp4", "/data/slow.mp4"], Stamp(1, 2))


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_an_older_version_opens_whole(tmp_path, version):
    install(f"index-v{version}.sqlite", tmp_path)
    with closing(IndexCache()) as cache:
        cache.store(old_entries())
        check_the_sample(cache, SAMPLE_STAMPS)


@pytest.mark.parametrize("version", [3, 4])
def test_a_sample_with_tables_of_packets_opens_whole(tmp_path, version):
    install(f"index-v{version}.sqlite", tmp_path)
    with closing(IndexCache()) as cache:
        cache.store(old_entries())
        check_the_sample(cache, SAMPLE_STAMPS)
        table = PacketTable.unpack(cache.load_tables(list(SAMPLE_STAMPS))["/data/phone.mp4"])
    assert table.keys.tolist() == [0, 10, 20] and sorted(table.of_frame) == list(range(25))
    assert np.diff(table.offsets).tolist() == list(table.sizes[:-1])
    assert table.facts.version[:2] == (1, 2) and all(table.checksums)
    assert table.facts.contiguous and table.facts.pixel_format == "yuv420p"
    assert table.info.has_audio is False and not (table.facts.images or table.facts.clock_restarts)


MARK = {"references": 99}
"""No scan finds this, so facts that have it come from an older entry."""


def as_version_2_had_it(path, **changes):
    """Write an entry into an index of version 2. By default it says H.264 at an even rate."""
    info = VideoInfo(12, 128, 96, "h264", 30.0, 0, 0, "bt601", False, 8, "", 16)._replace(**changes)
    text, status = json.dumps(info[:12]).encode(), os.stat(path)
    row = os.fsencode(path), status.st_size, status.st_mtime_ns, text, zlib.crc32(text)
    with closing(sqlite3.connect(cache_file(2))) as database, database:
        database.execute("INSERT INTO videos VALUES (?, ?, ?, ?, ?)", row)
    return path


def test_an_older_entry_spares_the_scan_of_an_ordinary_mp4(tmp_path):
    install("index-v2.sqlite", tmp_path)
    path = as_version_2_had_it(clips.write(tmp_path / "a.mp4"), **MARK)
    assert facts([path]) == cached([path]) == {path: scan(path).info._replace(**MARK)}


def test_an_older_entry_learns_that_its_file_has_sound(tmp_path):
    install("index-v2.sqlite", tmp_path)
    path = shutil.copy(test_audio.write(tmp_path / "a.mp4").path, f"{tmp_path}/b.mp4")
    as_version_2_had_it(path, frames=125, width=64, height=48, rate=25.0, **MARK)
    info = facts([path])[path]
    assert info.has_audio is True and info.references == 99


def test_an_index_file_is_written_beside_an_older_cache(tmp_path):
    install("index-v2.sqlite", tmp_path)
    path = as_version_2_had_it(clips.write(tmp_path / "a.mp4"))
    result = CliRunner().invoke(app, ["index", path, "--output", f"{tmp_path}/index"])
    assert result.exit_code == 0, result.output
    assert dl.VideoSet(path, index=tmp_path / "index")[0].info == scan(path).info


def test_no_wrong_fact_of_an_older_entry_lives_on(tmp_path):
    install("index-v2.sqlite", tmp_path)
    wobbly = [0, *(40 * n + 9 * (-1) ** n for n in range(1, 11)), 440]
    paths = [
        as_version_2_had_it(unusual.timed(tmp_path / "wobbly.mp4", wobbly), rate=25.0),
        as_version_2_had_it(unusual.timed(tmp_path / "wobbly.mkv", wobbly), rate=25.0),
        as_version_2_had_it(clips.write(tmp_path / "raw.h264", rate=60), rate=25.0),
        as_version_2_had_it(unusual.motion_photo(tmp_path / "photo.mp4"), frames=1, width=256),
        as_version_2_had_it(unusual.tagged_outside(tmp_path / "tagged.mkv", "libx265")),
        as_version_2_had_it(clips.write(tmp_path / "lossless.mp4", options={"crf": "0"})),
        as_version_2_had_it(clips.write(tmp_path / "more.mp4"), frames=10),
    ]
    holed = as_version_2_had_it(
        unusual.with_hole(clips.write(tmp_path / "hole.ts", frames=60), 0.5)
    )
    index = dl.VideoSet([*paths, holed], skip_bad=True)
    assert [video.info[:-1] for video in index] == [scan(path).info[:-1] for path in paths]
    assert "data is missing" in index.skipped[0].cause


def as_version_3_had_it(path, like=None):
    """Write an entry into an index of version 3, from the scan of this file or of another."""
    stamp = Stamp(os.stat(path).st_size, os.stat(path).st_mtime_ns)
    with closing(IndexCache(cache_file(3))) as cache:
        found = scan(str(like or path))
        cache.store([(str(path), found._replace(stamp=stamp, info=found.info._replace(**MARK)))])
    return str(path)


def test_an_entry_of_version_3_spares_the_scan(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    videos = [clips.write(tmp_path / name) for name in ("a.mp4", "a.mkv", "a.ts")]
    paths = [as_version_3_had_it(path) for path in (*videos, tmp_path / "a.jpg")]
    assert Index().facts(paths) == [scan(path).info._replace(**MARK) for path in paths]
    with closing(IndexCache()) as cache:
        assert cache.load_tables(paths) == {path: scan(path).packed_table for path in paths}


def test_what_version_3_got_wrong_is_scanned_again(tmp_path):
    still = clips.write(tmp_path / "still.mp4", frames=1, codec="libx265")
    cut = test_damage.cut_in_sound(tmp_path / "cut.mp4")
    paths = [as_version_3_had_it(cut, like=clips.write(tmp_path / "a.mp4"))]
    paths += map(as_version_3_had_it, [still, clips.write(tmp_path / "b.mkv", codec="libsvtav1")])
    zeroed = test_damage.overwrite(test_damage.textured(tmp_path / "c.mp4", "libx265"), 10, 0.5, 64)
    paths.append(as_version_3_had_it(zeroed))
    assert "cut off" in dl.VideoSet(paths, skip_bad=True).skipped[0].cause
    assert cached(paths) == {path: scan(path).info for path in paths[1:]}


def check_the_sample(cache, stamps):
    phone, slow = map(cache.load(stamps).get, stamps)
    assert (phone.frames, phone.upright_size, phone.codec) == (25, (128, 96), "h264")
    assert phone.orientation & TRANSPOSE and (phone.colorspace, phone.rate) == ("bt709", 25)
    assert (phone.cpu_reason, slow.cpu_reason, slow.variable_rate) == ("", "", True)
    seconds = np.frombuffer(zlib.decompress(cache.load_times(list(stamps))["/data/slow.mp4"]))
    assert [round(30 * second) for second in seconds] == [0, 1, 2, 6, 10]


@pytest.mark.parametrize("stated", [64, 20_000])
def test_the_streams_size_counts_where_the_container_states_another(tmp_path, stated):
    path = tmp_path / "a.mp4"
    clips.write(path, 3, 5, (96, 128))
    data = bytearray(path.read_bytes())
    height_at = data.index(b"avc1", data.index(b"stsd")) + 30
    assert data[height_at : height_at + 2] == (96).to_bytes(2, "big")
    data[height_at : height_at + 2] = stated.to_bytes(2, "big")
    path.write_bytes(data)
    assert scan(str(path)).info.upright_size == (96, 128)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"turns": 1, "bt709": True},
        {"pixels": "yuv444p10le"},
        {"options": {"x264-params": "slices=3:bframes=3:b-adapt=0"}},
        {"options": {"profile": "baseline"}},
    ],
    ids=str,
)
def test_an_ordinary_mp4_is_known_from_its_headers_as_it_is_from_decoding(
    tmp_path, monkeypatch, settings
):
    path = clips.write(tmp_path / "a.mp4", 3, 30, (96, 128), **settings)
    data = Path(path).read_bytes()
    # A file that does not start with this box takes the way of all other containers.
    (other := tmp_path / "b.mp4").write_bytes(data.replace(b"ftyp", b"free", 1))
    codecs_allowed, av_open = [], av.open

    def noting(*arguments, container_options, **named):
        codecs_allowed.append(container_options.get("codec_whitelist", "all"))
        return av_open(*arguments, container_options=container_options, **named)

    monkeypatch.setattr(av, "open", noting)
    from_headers = scan(path)
    assert codecs_allowed == ["none"]
    decoded = scan(str(other))
    assert codecs_allowed[1] == "all"
    tables = [PacketTable.unpack(found.packed_table) for found in (from_headers, decoded)]
    for table in tables:
        table.facts = table.facts._replace(status_ns=0, changed_ns=0, fingerprint=0)
    assert tables[0].pack() == tables[1].pack()
    assert from_headers.packed_times == decoded.packed_times


@pytest.mark.slow
def test_a_scanning_process_imports_as_its_parent_does(tmp_path, monkeypatch):
    if sys.version_info >= (3, 11):
        (tmp_path / "av.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), tmp_path])  # Python ignores a Path.
    with closing(WorkerProcess("dali_lifecycle.video.index.scanners")) as process:
        assert process.is_ready(wait=True)
