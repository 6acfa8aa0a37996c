"""`dali-lifecycle index`, and `index=`."""

import fcntl
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dali_lifecycle as dl
from dali_lifecycle.cli.main import app
from dali_lifecycle.video.index.cache import cache_file
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan

from .. import clips
from ..clips import ids
from ..support import ROOT, script
from .conftest import epoch, source, write_shards, write_tar


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def index(data):
    command("index", data, "--output", data / "videos.index")
    return data / "videos.index"


@pytest.mark.parametrize("layout", ["folder", "shards"])
@pytest.mark.parametrize("in_memory", [True, False])
def test_an_index_moves_with_the_data(data, site, web, tmp_path, monkeypatch, layout, in_memory):
    monkeypatch.setattr("dali_lifecycle.video.index.file.WHOLE_BYTES", 2**20 * in_memory)
    name = write_shards(site, data) if layout == "shards" else "data"
    command("index", site / name, "--output", site / "index")
    expected = epoch(data)
    shutil.rmtree(tmp_path / "cache")
    shutil.copytree(site, tmp_path / "copy", copy_function=shutil.copy)
    source(f"{web.url}/{name}", index=f"{web.url}/index", fps=10)
    assert all(path == "/index" or path.endswith("/") for path, _, _ in web.requests)
    for top in (web.url, tmp_path / "copy"):
        assert epoch(f"{top}/{name}", index=f"{top}/index") == expected
    assert not cache_file().exists()  # Any scan would have been stored there.


def test_an_index_is_written_to_an_object_store_and_holds_no_secret(data, site, bucket, scanned):
    videos, index = f"{bucket.url}/{write_shards(site, data)}", f"{bucket.url}/index"
    bucket.upload(site)
    options = ["--storage-options", json.dumps(bucket.options)]
    for count in (6, 0):
        assert f"6 videos, {count} scanned" in command("index", videos, "--output", index, *options)
    assert "6 of 6" in command("check", videos, "--decode", "--index", index, *options)
    found = epoch(videos, index=index, storage_options=bucket.options)
    assert len(scanned) == 6 and found == epoch(data)
    assert b"dummy" not in bucket.client.get_object(Bucket=bucket.name, Key="index")["Body"].read()


def test_an_index_serves_any_list_of_its_videos(data, index, scanned):
    videos = dl.VideoSet(
        [("g.mp4", 0, 0.2, 0.6)], root=data / "dog", index=index, segments="seconds"
    )
    assert videos[0].segment == range(5, 14) and not scanned


def test_only_what_has_changed_is_scanned_again(data, index, scanned):
    os.remove(data / "cat/a.mp4")
    changed = [clips.write(data / "cat/b.mp4", 9, 30), clips.write(data / "new/a.mp4", 8)]
    with pytest.raises(dl.VideoError, match=r"lacks 1 of the 6 videos.*new/a\.mp4.*update"):
        dl.VideoSet(data, index=index, skip_bad=True)
    command("index", data, "--output", index)
    assert sorted(scanned) == changed and epoch(data, index=index) == epoch(data)
    assert sorted(os.listdir(data)) == ["cat", "dog", "new", "videos.index"]


def test_a_run_that_was_stopped_goes_on(data, web, tmp_path, scanned):
    last = lambda: len(web.asked_for("g.mp4")) > 1  # noqa: E731
    web.fault = lambda path: 503 if "g.mp4" in path and last() else None
    arguments = "index", f"{web.url}/data", "--output", tmp_path / "index"
    assert "503" in command(*arguments, status=1) and not (tmp_path / "index").exists()
    web.fault = lambda path: None
    scanned.clear()
    assert "6 videos" in command(*arguments) and 0 < len(scanned) < 6


def test_a_video_that_has_changed_is_noticed_when_it_is_decoded(data, index, manager, caplog):
    clips.write(data / "cat/a.mp4", 9, 24, options={"g": "7"})
    clips.write(data / "cat/b.mp4", 8, 5)
    loader = manager.add("data", dl.VideoSource(data, index=index, frames=2, batch_size=1))
    assert ids(loader.run()) == [9] and "scanned again" in caplog.text
    with pytest.raises(dl.VideoError, match=r"b\.mp4.*has changed.*updates the index"):
        loader.run()


def test_one_changed_byte_in_a_packet_is_noticed(data, index, web, caplog):
    (video,) = dl.VideoSet(f"{web.url}/data/cat/a.mp4", index=index)
    table = PacketTable.unpack(scan(str(data / "cat/a.mp4")).packed_table)
    with open(data / "cat/a.mp4", "r+b") as file:
        file.seek(table.offsets[5] + table.sizes[5] - 1)
        file.write(b"\x55")
    epoch([video], frames=24, stride=1, skip_bad=True)
    assert "scanned again" in caplog.text


def test_unreadable_videos_are_listed_and_known_to_the_index(data, tmp_path):
    (data / "cat/empty.mp4").touch()
    assert 'empty.mp4" is empty' in command("index", data, "--output", tmp_path / "index")
    (entry,) = dl.VideoSet(data, index=tmp_path / "index", skip_bad=True).skipped
    assert entry.cause == "is empty, according to the index"


def test_an_index_allows_no_url(data, index, web):
    with pytest.raises(dl.VideoError, match="storage_options"):
        dl.VideoSet([f"{web.url}/data/cat/a.mp4"], index=index)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "cut off or damaged"),
        (lambda data: data[:200], "cut off or damaged"),
        (lambda data: data.replace(b"index\n\2", b"index\n\3"), "has version 3"),
        (lambda data: b"", "another kind"),
    ],
)
def test_a_bad_index_is_refused_and_can_be_written_again(data, index, change, message):
    index.write_bytes(change(index.read_bytes()))
    with pytest.raises(dl.ConfigurationError, match=f"{message}.*dali-lifecycle index"):
        dl.VideoSet(data, index=index)
    command("index", data, "--output", index)
    assert len(dl.VideoSet(data, index=index)) == 6


def test_a_damaged_record_costs_only_a_scan(data, index):
    index.write_bytes(damaged := index.read_bytes().replace(b"h264", b"h265", 1))
    assert epoch(data, index=index) == epoch(data) and index.read_bytes() == damaged


def test_the_command_overwrites_nothing_but_an_index(data):
    before = (data / "cat/a.mp4").read_bytes()
    assert "not an index" in command("index", data, "--output", data / "cat/a.mp4", status=1)
    assert (data / "cat/a.mp4").read_bytes() == before and len(os.listdir(data / "cat")) == 3
    assert "--output" in command("index", data, status=2)


def test_a_run_that_waited_for_another_uses_its_result(data, tmp_path):
    command("index", data, "--output", tmp_path / "other")
    (data / ".index.unfinished").mkdir()
    with ThreadPoolExecutor(1) as thread, open(data / ".index.unfinished/lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = thread.submit(command, "index", data, "--output", data / "index")
        assert not wait([waiting], 0.3).done
        shutil.copy(tmp_path / "other", data / "index")
        shutil.rmtree(data / ".index.unfinished")
    assert "6 videos, 0 scanned now" in waiting.result()


def test_shards_of_one_name_keep_their_labels_after_a_move(videos, tmp_path):
    (tmp_path / "data/val").mkdir(parents=True)
    for label, name in enumerate(("a.tar", "val/a.tar")):
        write_tar(tmp_path / "data" / name, {"0.mp4": Path(videos[label]), "0.cls": label})
    command("index", tmp_path / "data/**/*.tar", "--output", tmp_path / "index")
    moved = (tmp_path / "data").rename(tmp_path / "val")
    assert [v.label for v in dl.VideoSet(moved / "**/*.tar", index=tmp_path / "index")] == [0, 1]


def test_a_url_that_was_not_allowed_is_not_recorded_as_bad(data, web):
    (data / "list.txt").write_text(f"cat/a.mp4 0\n{web.url}/data/cat/b.mp4 0\n")
    assert "storage_options" in command("index", data / "list.txt", "--output", data / "index")
    with pytest.raises(dl.VideoError, match="lacks 1 of the 2 videos"):
        dl.VideoSet(data / "list.txt", index=data / "index", storage_options={}, skip_bad=True)


def test_an_output_that_cannot_be_written(data, web, bucket):
    assert "in an archive" in command("index", data, "--output", data / "a.tar/index", status=1)
    assert "takes no files" in command("index", data, "--output", f"{web.url}/index", status=1)
    options = "--output", f"{bucket.url}-missing/index", "--storage-options"
    assert "Create its" in command("index", data, *options, json.dumps(bucket.options), status=1)


def test_pruning_drops_the_files_that_are_gone(data, site, scanned):
    for videos in (data, site / write_shards(site, data)):
        dl.VideoSet(videos)
    shutil.rmtree(data / "cat")
    os.remove(site / "train-000.tar")
    assert "Dropped 7 of 14" in command("index", "--prune")
    assert b"a.mp4" not in cache_file().read_bytes()
    assert len(dl.VideoSet(data)) == len(dl.VideoSet(site / "train-001.tar")) == 3
    assert len(scanned) == 12


ON_A_CLUSTER = """
    import sys, ray
    from dali_lifecycle.cli.main import app

    settings = dict(num_cpus=2, resources={"TPU": 0}, object_store_memory=100 * 2**20)
    with ray.init("local", include_dashboard=False, **settings):
        app(["index", *sys.argv[1:], "--ray"])
"""


@pytest.mark.slow
def test_a_ray_cluster_writes_the_same_index(data, site, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    (data / "cat/empty.mp4").touch()
    videos = site / write_shards(site, data)
    command("index", videos, "--output", tmp_path / "alone")
    # Ray stays on loopback, and with this file it does not ask the clouds' metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with tempfile.TemporaryDirectory() as sockets:  # Their paths must be short.
        monkeypatch.setenv("RAY_TMPDIR", sockets)
        script(ON_A_CLUSTER, videos, "--output", tmp_path / "spread")
    assert (tmp_path / "spread").read_bytes() == (tmp_path / "alone").read_bytes()


def test_the_sample_of_version_1_opens_whole(manager):
    folder = ROOT / "tests/samples/own-index-v1"
    videos = dl.VideoSet(folder / "shard.tar", index=folder / "videos.index")
    assert [(v.label, v.frames, round(30 * v.seconds)) for v in videos] == [(0, 5, 5), (1, 5, 11)]
    batch = manager.add("data", dl.VideoSource(videos, frames=2, batch_size=2)).run()
    assert ids(batch) == [1, 2] and not cache_file().exists()
