"""What is asked of a server, what happens when it fails, and where its secrets stay."""

import errno
import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import traceback
from contextlib import closing
from urllib.parse import unquote

import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.engine import ahead
from dali_lifecycle.video.index import scanners
from dali_lifecycle.video.storage import remote

from .. import clips
from ..clips import ids
from ..support import ROOT, plain
from .conftest import epoch, source, write_shards
from .servers import WebServer


@pytest.fixture
def many(videos, site, web):
    for video in videos:
        shutil.copy(video, site)
    return dl.VideoSet(web.url)


def test_a_clip_costs_one_request_for_its_own_packets(long_video, site, web, manager):
    path = shutil.copy(long_video, site)
    videos = dl.VideoSet(f"{web.url}/long.mp4")
    assert len(web.requests) == 2  # One for its version, and one for all its bytes.
    web.requests.clear()
    manager.add("data", dl.VideoSource(videos, frames=4, stride=7, batch_size=1)).run()
    ((_, asked, _),) = web.requests
    first, last = map(int, asked.removeprefix("bytes=").split("-"))
    assert 0 < first < last < first + os.path.getsize(path) / 3


@pytest.mark.parametrize("room", [True, False])
def test_requests_run_ahead_of_the_batches_within_a_bound(many, web, manager, monkeypatch, room):
    monkeypatch.setattr(ahead, "MOST_BYTES", 2**20 if room else 1)
    last_is_asked_for = threading.Event()
    web.requests.clear()
    web.fault = lambda path: last_is_asked_for.set() if path == "/25.mp4" else None
    loader = manager.add("data", dl.VideoSource(many, frames=2, batch_size=1, decoders=1))
    found = [ids(loader.run())[0] for _ in range(10)]
    assert last_is_asked_for.wait(60 if room else 0) == room
    found += [ids(loader.run())[0] for _ in range(16)]
    assert found == list(range(26)) and len(web.requests) == 26


@pytest.mark.parametrize("layout", ["folder", "shard"])
def test_clips_that_are_fetched_together_fail_one_by_one(videos, site, web, manager, layout):
    with tarfile.open(site / "all.tar", "w") as tar:
        for video in videos:
            tar.add(shutil.copy(video, site), os.path.basename(video))
    rows = [f"{'all.tar/' * (layout == 'shard')}{os.path.basename(video)}" for video in videos]
    many, turns = dl.VideoSet(rows * 2, root=web.url), itertools.count()
    web.requests.clear()
    web.fault = lambda path: 503 if next(turns) == 40 else None
    loader = manager.add("data", dl.VideoSource(many, frames=2, batch_size=4, decoders=1))
    assert [number for batch in loader for number in ids(batch)] == list(range(26)) * 2
    assert len(web.requests) == 52 + 1


def test_a_folders_query_goes_with_each_of_its_requests(many, web):
    web.requests.clear()
    assert dl.VideoSet(f"{web.url}/?sig=1").files == many.files


def test_an_error_of_a_sample_that_is_planned_ahead_waits_its_turn(many, manager):
    def sample(number, rng):
        return {"video": dl.Clip(many[number], [0]), "ratio": 1 / (number - 20)}

    found = []
    with pytest.raises(dl.LifecycleError, match="ZeroDivision"):
        for batch in manager.add("data", dl.ClipSource(range(26), sample, batch_size=1)):
            found += ids(batch)
    assert found == list(range(20))


@pytest.mark.parametrize("fault", [503, 429, "reset", "short", "hang"])
@pytest.mark.parametrize("layout", ["folder", "shards"])
def test_a_passing_failure_changes_nothing(data, site, web, monkeypatch, caplog, fault, layout):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.3 if fault == "hang" else 30)
    name, turns = write_shards(site, data) if layout == "shards" else "data", itertools.count()
    failed = set()

    def now_and_then(path):
        if next(turns) % (40 if fault == "hang" else 3) == 0 and path not in failed:
            failed.add(path)
            return fault
        failed.discard(path)

    web.fault = now_and_then
    monkeypatch.setattr("dali_lifecycle.video.storage.waiting.PAUSES", (0.001,) * 20)
    assert epoch(f"{web.url}/{name}", skip_bad=True) == epoch(data)
    assert all("too small for this card" in message for message in caplog.messages)


@pytest.mark.parametrize(("fault", "cause"), [(503, "4 times.*503"), (403, "refuses.*credentials")])
@pytest.mark.parametrize("name", ["b.mp4", "d.ts"])
def test_a_lasting_failure_is_not_blamed_skipped_or_remembered(
    data, web, manager, fault, cause, name
):
    failing = lambda path: fault if name in path else None  # noqa: E731
    web.fault = failing
    with pytest.raises(dl.StorageError, match=cause):
        dl.VideoSet(f"{web.url}/data", skip_bad=True)
    web.fault = lambda path: None
    loader = manager.add("data", source(f"{web.url}/data", skip_bad=True))
    web.fault, batches, found = failing, iter(loader), []
    with pytest.raises(dl.StorageError, match=cause) as caught:
        for batch in batches:
            found.append(plain(batch))
    web.fault = lambda path: None
    assert name in str(caught.value) and found + list(map(plain, batches)) == epoch(data)


def test_a_scan_in_another_process_reports_a_failure_too(data, web, monkeypatch):
    monkeypatch.setattr(scanners, "FILES_WORTH_PROCESSES", 0)
    web.fault = lambda path: 403 if len(web.asked_for("a.mp4")) == 2 else None
    with pytest.raises(dl.StorageError, match="refuses"):
        dl.VideoSet(f"{web.url}/data/cat/a.mp4", skip_bad=True)
    assert dl.VideoSet(f"{web.url}/data/cat/a.mp4")[0].frames == 24


def test_failures_of_an_object_store(data, site, bucket, manager, monkeypatch):
    from moto.s3.responses import S3Response

    bucket.upload(site)
    rows = ["cat/a.mp4", "cat/missing.mp4"]
    found = source(rows, root=f"{bucket.url}/data", storage_options=bucket.options, skip_bad=True)
    assert found.skipped[0].cause == "does not exist"
    loader, answer, statuses = manager.add("data", found), S3Response._key_response, []

    def failing(*arguments):
        if statuses:
            return (
                statuses.pop(),
                {},
                "<Error><Code>Oops</Code><Message>dummy-secret</Message></Error>",
            )
        return answer(*arguments)

    monkeypatch.setattr(S3Response, "_key_response", failing)
    statuses[:] = [403] * 9
    with pytest.raises(dl.StorageError, match="refuses") as caught:
        loader.run()
    assert "dummy-secret" not in "".join(traceback.format_exception(caught.value))
    statuses[:] = [503] * 3
    assert list(map(plain, loader)) == epoch(rows, root=data, skip_bad=True) and not statuses


@pytest.mark.parametrize("name", ["cat/a.mp4", "cat/c.mkv", "dog/d.ts"])
@pytest.mark.parametrize("lasting", [False, True])
def test_a_failing_disk_is_not_blamed_on_the_video(data, manager, monkeypatch, name, lasting):
    pread, turns = os.pread, itertools.count()

    def failing(*arguments):
        if lasting or next(turns) % 2 == 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pread(*arguments)

    def despite_the_disk(call):
        (data / name).chmod(0o644)  # The core is out of the patch's reach, so its read must not do.
        with monkeypatch.context() as patch:
            patch.setattr(os, "pread", failing)
            if not lasting:
                return call()
            with pytest.raises(dl.StorageError, match=r"Input/output error.*not at fault"):
                call()
        return call()

    make = lambda: dl.VideoSource([data / name], frames=24, batch_size=1, skip_bad=True)  # noqa: E731
    batch = despite_the_disk(manager.add("data", despite_the_disk(make)).run)
    assert clips.numbers(batch["video"][0]) == list(range(24))


def test_a_server_that_ignores_ranges_is_refused_with_the_fix(data, web):
    web.fault = lambda path: "whole"
    videos = dl.VideoSet(f"{web.url}/data/cat/a.mp4")
    with pytest.raises(dl.StorageError, match=r"ignores requests for a range.*nginx"):
        epoch(videos, skip_bad=True)


def test_a_video_that_is_replaced_on_the_server_is_noticed(many, site, manager):
    clips.write(site / "00.mp4", 99, 12, options={"g": "5"})
    clips.write(site / "01.mp4", 98, 5)
    loader = manager.add("data", dl.VideoSource(many, frames=2, batch_size=1))
    assert ids(loader.run()) == [99]
    with pytest.raises(dl.VideoError, match=r"01\.mp4.*has changed"):
        loader.run()


def test_a_teardown_does_not_wait_for_a_hung_request(many, web, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 10**6)
    web.fault = lambda path: None if path == "/00.mp4" else "hang"
    with dl.PipelineManager() as manager:
        manager.add("data", dl.VideoSource(many, frames=2, batch_size=1)).run()
        assert web.hanging.wait(60)
    assert not [t.name for t in threading.enumerate() if t.name.startswith("dali-lifecycle")]


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_hung_request(data, web):
    web.fault = lambda path: "hang" if path.endswith(".mp4") else None
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from dali_lifecycle.video.storage import remote; remote.TIMEOUT_SECONDS = 1e6; "
        "import dali_lifecycle as dl; dl.VideoSet(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, f"{web.url}/data"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        assert web.hanging.wait(60)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]


def test_a_table_makes_no_requests_outside_its_folder(data, site, web):
    with closing(WebServer(str(site))) as other:
        rows = [
            "a.mp4", f"{web.url}/data/cat/b.mp4", f"{other.url}/data/cat/a.mp4", "../dog/g.mp4",
            f"{web.url}/data/cat/%2e%2e/dog/g.mp4", f"{other.url}/a.tar/a.mp4",
        ]  # fmt: skip
        (data / "cat/list.txt").write_text("\n".join(rows))
        url = f"{web.url}/data/cat/list.txt"
        skipped = dl.VideoSet(url, skip_bad=True).skipped
        assert [entry.row for entry in skipped if "storage_options" in entry.cause] == [2, 3, 4, 5]
        assert not other.requests and not web.asked_for("dog")
        assert len(dl.VideoSet(url, skip_bad=True, storage_options={})) == 5


def test_secrets_reach_the_server_and_nothing_else(data, site, web, manager, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "dali_lifecycle")
    login, query = web.url.replace("://", "://me:SECRET@"), "?X-Amz-Signature=SECRET%2F&n=1"
    web.fault = lambda path: None if path.endswith(query) else 403
    rows = [f"{login}/data/{name}{query}" for name in ("cat/a.mp4", "dog/e f.webm", "gone.mp4")]
    videos = dl.VideoSet(rows, storage_options={}, skip_bad=True)
    shards = dl.VideoSet(f"{login}/{write_shards(site, data)}{query}")
    rooted = dl.VideoSet(["cat/b.mp4"], root=f"{login}/data{query}")
    assert videos.files[1] == f"{web.url}/data/dog/e f.webm"
    shown = []
    for number, each in enumerate((videos, shards, rooted)):
        loader = manager.add(f"{number}", source(each))
        loader.run()
        shown += [each.files, each.skipped, list(each), each[0].index, loader.state_dict()]
    assert all(request[2] for request in web.requests)
    for fault, given in [(500, rows), ("reset", rows), (None, rows), (None, [(rows[0], 1, 2)])]:
        web.fault = lambda path, fault=fault: fault
        with pytest.raises(dl.LifecycleError) as caught:
            dl.VideoSet(given, storage_options={})
        shown += traceback.format_exception(caught.value)
    shown += [file.read_bytes() for file in (tmp_path / "cache").rglob("*.sqlite")]
    assert "SECRET" not in repr(shown) + caplog.text


def test_urls_that_differ_only_in_their_queries_are_different_videos(data, web):
    urls = [f"{web.url}/data/cat/a.mp4?id={number}" for number in (7, 8, 7)]
    first, second, third = dl.VideoSet(urls, storage_options={}).files
    assert first == third != second and web.asked_for("id=7") and web.asked_for("id=8")


def test_members_of_archives_that_differ_only_in_their_queries_are_refused(web):
    urls = [f"{web.url}/get.tar/a.mp4?id={number}" for number in (7, 8)]
    with pytest.raises(dl.ConfigurationError, match="different queries"):
        dl.VideoSet(urls, storage_options={})


def test_a_question_mark_in_a_files_name(videos, site, web):
    shutil.copy(videos[0], site / "why?.mp4")
    assert dl.VideoSet(web.url).files == [f"{web.url}/why?.mp4"]


def test_braces_in_a_query_are_no_pattern(data, site, web):
    assert len(dl.VideoSet(f"{web.url}/{write_shards(site, data)}?key={{a,b}}")) == 6
    assert {unquote(path).partition("?")[2] for path, _, _ in web.requests} == {"key={a,b}"}


def test_a_chain_of_urls_is_refused_with_the_fix(web):
    with pytest.raises(dl.ConfigurationError, match="Pass the last URL alone"):
        dl.VideoSet(f"simplecache::{web.url}/a.tar")


def test_a_url_that_an_object_store_has_signed(data, site, bucket):
    bucket.upload(site)
    parameters = {"Bucket": bucket.name, "Key": "data/dog/e f.webm"}
    url = bucket.client.generate_presigned_url("get_object", parameters)
    assert epoch(url) == epoch(data / "dog/e f.webm")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [("nothing://a/b.mp4", None, "fsspec cannot open"), ("a.mp4", "anon", "must be a dict")],
)
def test_what_fsspec_cannot_take(url, options, message):
    pytest.importorskip("fsspec")
    with pytest.raises(dl.ConfigurationError, match=message):
        dl.VideoSet(url, storage_options=options)
