"""The index and its cache."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dali_lifecycle.video.index import build as index
from dali_lifecycle.video.index.build import build_index
from dali_lifecycle.video.index.cache import IndexCache, cache_file
from dali_lifecycle.video.index.info import TRANSPOSE, Stamp

from .. import clips
from ..support import ROOT, script


@pytest.fixture(autouse=True)
def probed(tmp_path, monkeypatch):
    """The files that this process has opened, starting from an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths, probe = [], index.probe
    spy = lambda path: paths.append(path) or probe(path)  # noqa: E731
    spy.__module__ = probe.__module__
    monkeypatch.setattr(index, "probe", spy)
    return paths


def test_the_facts(tmp_path):
    path = clips.write(tmp_path / "a.mp4", 0, 25, (128, 96), turns=1, rate=25, bt709=True)
    info = build_index([path]).infos[path]
    assert info[:5] == (25, 128, 96, "h264", 25) and info.upright_size == (128, 96)
    assert (info.colorspace, info.key_before(19), info.longest_interval) == ("bt709", 10, 10)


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


@pytest.mark.slow
def test_processes_share_the_cache_and_index_with_workers(videos, tmp_path, probed):
    links = [str(tmp_path / f"{number}.mp4") for number in range(100)]
    for number, link in enumerate(links):
        os.symlink(videos[number % 26], link)
    code = """
        import sys
        from dali_lifecycle.video.index.build import build_index
        print(sum(info.frames for info in build_index(sys.argv[1:]).infos.values()))
    """
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: script(code, *links), range(3)))
    assert {(result.stdout, result.stderr) for result in results} == {("1200\n", "")}
    assert len(build_index(links).infos) == 100 and probed == []


def test_the_sample_of_version_1_opens_whole(tmp_path):
    (tmp_path / "cache/dali-lifecycle").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples/index-v1.sqlite", tmp_path / "cache/dali-lifecycle")
    found = IndexCache().load(dict.fromkeys(["/data/phone.mp4", "/data/slow.mp4"], Stamp(1, 2)))
    phone, slow = found["/data/phone.mp4"], found["/data/slow.mp4"]
    assert (phone.frames, phone.upright_size, phone.codec, phone.rate) == (
        25,
        (128, 96),
        "h264",
        25,
    )
    assert phone.orientation & TRANSPOSE and phone.colorspace == "bt709"
    assert (phone.key_before(24), phone.slow_reason, phone.seekable) == (20, "", True)
    assert (30 * slow.times()).round().tolist() == [0, 1, 2, 6, 10]
    assert slow.slow_reason == "variable frame rate"
