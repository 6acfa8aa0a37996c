"""The Hub, Google Cloud Storage and S3 through their own clients: refusals, renewals and waits."""

import email.utils
import itertools
import shutil
import time
import traceback

import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.storage.answers import Answer

from .. import clips
from ..clips import ids
from ..support import plain
from .conftest import epoch, source, write_shards


@pytest.fixture(params=["hub", "google"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["web", "hub", "google"])
def server(request):
    return request.getfixturevalue(request.param)


def waits(caplog):
    return [message for message in caplog.messages if message.startswith("Waiting")]


@pytest.mark.parametrize("layout", ["folder", "shards", "rows"])
def test_batches_are_those_of_local_files(data, site, store, layout):
    def batches(top, **settings):
        if layout == "rows":
            rows = ["dog/e f.webm", "cat/gone.mp4", "gone/a.mp4", "cat/a.mp4"]
            return epoch(rows, root=f"{top}/data", skip_bad=True, **settings)
        return epoch(f"{top}/{name}", **settings)

    name = write_shards(site, data) if layout == "shards" else "data"
    assert batches(store.top, storage_options=store.options) == batches(site)


@pytest.mark.parametrize("name", ["data", "data/cat/a.mp4", "data/*.tar", "data/list.csv"])
def test_a_refused_token_is_no_missing_video(data, store, name):
    store.token = "another"
    with pytest.raises(dl.StorageError, match=r"refuses.*401") as caught:
        dl.VideoSet(f"{store.top}/{name}", storage_options=store.options, skip_bad=True)
    assert max(len(store.asked_for(path)) for path, _, _ in store.requests) <= 2
    assert "dummy-token" not in "".join(traceback.format_exception(caught.value))


def test_a_repository_that_is_hidden_from_the_token_is_a_refusal(data, hub):
    videos = dl.VideoSet(f"{hub.top}/data", storage_options=hub.options)
    with pytest.raises(dl.StorageError, match="refuses"):
        dl.VideoSet("hf://datasets/us/private/a.mp4", storage_options=hub.options, skip_bad=True)
    hidden, hub.turn = (404, {"X-Error-Code": "RepoNotFound"}), 1
    hub.fault = lambda path: hidden if "/resolve/" in path else None
    with pytest.raises(dl.StorageError, match="refuses"):
        epoch(videos, skip_bad=True)


@pytest.mark.parametrize("status", [401, 403])
def test_a_loader_goes_on_after_a_refusal(data, server, manager, status):
    videos = source(f"{server.top}/data", storage_options=server.options, skip_bad=True)
    loader = manager.add("data", videos)
    for each in (server, getattr(server, "cdn", server)):
        each.fault = lambda path: status
    with pytest.raises(dl.StorageError, match=f"refuses.*{status}"):
        loader.run()
    for each in (server, getattr(server, "cdn", server)):
        each.fault = lambda path: None
    assert list(map(plain, loader)) == epoch(data)


def test_a_renewed_token_of_the_hub_is_seen(data, hub, manager, monkeypatch):
    loader = manager.add("data", source(f"{hub.top}/data", storage_options=hub.options))
    hub.token, hub.turn = "renewed", 1
    with pytest.raises(dl.StorageError, match="refuses"):
        loader.run()
    monkeypatch.setenv("HF_TOKEN", "renewed")
    assert list(map(plain, loader)) == epoch(data)


def test_renewed_keys_of_s3_are_seen(data, site, bucket, manager, monkeypatch, tmp_path):
    from moto.s3.responses import S3Response

    def log_in(key):
        text = f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy-secret\n"
        (tmp_path / "credentials").write_text(text)

    def checking(self, request, *arguments):
        if f"={accepted}/" in request.headers["Authorization"]:
            return answer(self, request, *arguments)
        return 400, {}, "<Error><Code>ExpiredToken</Code><Message>Expired</Message></Error>"

    bucket.upload(site)
    answer, accepted = S3Response._key_response, "first"
    monkeypatch.setattr(S3Response, "_key_response", checking)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    log_in("first")
    options = {name: bucket.options[name] for name in ("endpoint_url", "client_kwargs")}
    loader = manager.add("data", source(f"{bucket.url}/data", storage_options=options))
    accepted = "second"
    with pytest.raises(dl.StorageError, match="refuses"):
        loader.run()
    log_in("second")
    assert list(map(plain, loader)) == epoch(data)


def test_a_new_commit_is_seen_by_the_next_set_and_by_a_loader(site, store, manager):
    def lengths(names, **settings):
        found = dl.VideoSet(names, storage_options=store.options, skip_bad=True, **settings)
        return [video.frames for video in found]

    (site / "data").mkdir()
    folder, rows = f"{store.top}/data", ["a.mp4", "b.mp4"]
    clips.write(site / "data/a.mp4", 1, 8)
    assert lengths(folder) == lengths(rows, root=folder) == [8]
    clips.write(site / "data/a.mp4", 2, 10)
    clips.write(site / "data/b.mp4", 3, 12)
    assert lengths(rows, root=folder) == lengths(folder) == [10, 12]
    read = dl.VideoSource(folder, storage_options=store.options, frames=2, batch_size=2)
    clips.write(site / "data/a.mp4", 4, 10, options={"g": "5"})
    assert ids(manager.add("data", read).run()) == [4, 3]


def test_the_hub_sends_a_clips_bytes_alone_and_signs_a_file_once(long_video, site, hub, manager):
    size = shutil.copy(long_video, site / "long.mp4").stat().st_size
    videos = dl.VideoSet(f"{hub.top}/long.mp4", storage_options=hub.options)
    loader = manager.add("data", dl.VideoSource(videos, frames=4, stride=7, batch_size=1))
    hub.requests.clear()
    hub.cdn.requests.clear()
    list(loader)
    ((_, asked, token),) = hub.cdn.requests
    first, last = map(int, asked.removeprefix("bytes=").split("-"))
    assert last - first < size / 3 and token is None and not hub.requests
    hub.turn += 1
    for _ in range(3):
        list(loader)
    assert len(hub.requests) == 1


def test_a_server_is_left_alone_for_as_long_as_it_asks(data, server, manager, caplog):
    loader = manager.add("data", source(f"{server.top}/data", storage_options=server.options))
    headers, until = {"Retry-After": "1"}, []
    if hasattr(server, "cdn"):
        headers, server.turn = {"RateLimit": '"resolvers";r=0;t=0'}, 1

    def limited(path):
        until.append(time.monotonic() + 1)
        return (429, headers) if time.monotonic() < until[0] else None

    server.fault = limited  # All the usual tries would fall within that second.
    assert list(map(plain, loader)) == epoch(data)
    (line,) = waits(caplog)
    assert "1 s" in line and "rate limit" in line


def test_s3_may_ask_for_a_wait_too(data, site, bucket, monkeypatch, caplog):
    from moto.s3.responses import S3Response

    bucket.upload(site)
    answer, turns = S3Response._key_response, itertools.count()
    busy = 503, {"Retry-After": "1"}, "<Error><Code>SlowDown</Code></Error>"
    once = lambda *arguments: answer(*arguments) if next(turns) else busy  # noqa: E731
    monkeypatch.setattr(S3Response, "_key_response", once)
    videos = dl.VideoSet(f"{bucket.url}/data/cat/a.mp4", storage_options=bucket.options)
    assert len(videos) == len(waits(caplog)) == 1


def test_a_wait_of_hours_is_an_error(data, web):
    web.fault = lambda path: (503, {"Retry-After": "7200"})
    with pytest.raises(dl.StorageError, match="wait of 7200 s"):
        dl.VideoSet(f"{web.url}/data/cat/a.mp4")


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {"retry-after": email.utils.formatdate(90), "date": email.utils.formatdate(60)}, 30),
        (503, {"retry-after": "soon"}, 0),
        (503, {"ratelimit": '"api";r=0;t=55'}, 0),
        (429, {"ratelimit": '"api";r=0;t=55'}, 56),
        (429, {"ratelimit": '"api";r=7;t=55', "retry-after": "2"}, 2),
    ],
)
def test_how_long_a_server_asks_for(status, headers, seconds):
    assert Answer(status, headers).seconds_to_wait() == seconds


def test_the_proxy_variables_count(data, server, monkeypatch, proxy):
    url, options = f"{server.top}/data/cat/a.mp4", server.options
    monkeypatch.setenv("http_proxy", proxy.url)
    assert epoch(url, storage_options=options) == epoch(data / "cat/a.mp4")
    ranges = lambda each: [request for request in each.requests if request[1]]  # noqa: E731
    assert len(ranges(proxy)) >= len(ranges(server)) > 0
    proxy.requests.clear()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert epoch(url, storage_options=options) and not ranges(proxy)
