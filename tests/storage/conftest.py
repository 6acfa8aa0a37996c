"""Every client here talks to a server that the test has started on the loopback address."""

import functools
import io
import json
import os
import shutil
import socket
import sqlite3
import tarfile
import uuid
from contextlib import closing, contextmanager

import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.storage import waiting

from .. import clips
from ..support import plain
from ..video.conftest import kernel, nvdec, without_core  # noqa: F401
from .servers import ProxyHandler, WebServer
from .stores import Google, Hub

KINDS = ("a.mp4", "b.mp4", "c.mkv", "d.ts", "e f.webm", "g.mp4")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty cache, short pauses between tries, and none of the machine's own credentials."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(waiting, "PAUSES", (0.001, 0.002, 0.004))
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "GOOGLE_", "GCE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))


@contextmanager
def loopback_only():
    """A lookup of any other host, or a connection to one, is not made and fails the test."""
    strays = []

    def guarded(call, host_in):
        def checked(*arguments, **named):
            if (host := host_in(*arguments, **named)) not in ("127.0.0.1", "::1", None):
                strays.append(host)
                raise OSError(f"A test has asked for {host}.")
            return call(*arguments, **named)

        return checked

    looked_up = lambda host, *_, **__: host  # noqa: E731
    reached = lambda _, address: address[0] if isinstance(address, tuple) else None  # noqa: E731
    with pytest.MonkeyPatch.context() as patch:
        for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
            patch.setattr(socket, name, guarded(getattr(socket, name), looked_up))
        for name in ("connect", "connect_ex"):
            patch.setattr(socket.socket, name, guarded(getattr(socket.socket, name), reached))
        yield
    assert not strays


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Six videos of 24 frames in two classes. The last has a variable rate."""
    folder = tmp_path_factory.mktemp("originals")
    for number, name in enumerate(KINDS):
        settings = {"codec": "libvpx-vp9"} if name.endswith("webm") else {}
        ticks = [n + n // 3 for n in range(24)] if number == 5 else None
        path = folder / ("cat" if number < 3 else "dog") / name
        clips.write(path, number, 24, ticks=ticks, **settings)
    return folder


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def data(originals, site):
    """A copy that a test may change, inside the folder that `web` serves."""
    return shutil.copytree(originals, site / "data")


@pytest.fixture
def web(site):
    pytest.importorskip("aiohttp")
    with loopback_only(), closing(WebServer(str(site))) as server:
        yield server


@pytest.fixture
def proxy(site):
    with closing(WebServer(str(site), ProxyHandler)) as server:
        yield server


@pytest.fixture
def hub(site, tmp_path, monkeypatch):
    """The client has read its variables when it was imported, so its constants are set."""
    with loopback_only(), closing(Hub(str(site))) as server:
        constants = pytest.importorskip("huggingface_hub.constants")
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(tmp_path / "none"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", server.token)
        yield server
        pytest.importorskip("huggingface_hub").close_session()  # It remembers the proxy variables.


@pytest.fixture
def google(site, tmp_path, monkeypatch):
    """By default, gcsfs asks Google about a token, and the metadata server about the machine.

    It would also use gRPC, which `loopback_only` cannot see, if the endpoint were not plain HTTP.
    """
    with loopback_only(), closing(Google(str(site))) as server:
        settings = {
            "HOME": str(tmp_path),
            "STORAGE_EMULATOR_HOST": server.url,
            "FETCH_RAW_TOKEN_EXPIRY": "false",
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
            "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        pytest.importorskip("gcsfs")
        yield server


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        import boto3

        self.name = uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.options = {
            "key": "dummy-key-id", "secret": "dummy-secret", "endpoint_url": endpoint,
            "client_kwargs": {"region_name": "us-east-1"},
        }  # fmt: skip
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="dummy-key-id",
            aws_secret_access_key="dummy-secret",
        )  # fmt: skip
        self.client.create_bucket(Bucket=self.name)

    def upload(self, folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            key = str(file.relative_to(folder))
            self.client.put_object(Bucket=self.name, Key=key, Body=file.read_bytes())


@pytest.fixture
def bucket(s3_endpoint, isolated):
    with loopback_only():
        yield Bucket(s3_endpoint)


@pytest.fixture
def scanned(monkeypatch):
    """The names of the videos whose scans have been stored, in a cache or a journal."""
    names = []

    class Watched(sqlite3.Connection):
        def executemany(self, query, rows):
            if "INTO videos" in query:
                names.extend(path.decode() for path, *_ in rows)
            return super().executemany(query, rows)

    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, factory=Watched))
    return names


def write_tar(path, members):
    """Each member is bytes, a text, a file, or something for JSON."""
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            if isinstance(content, os.PathLike):
                content = content.read_bytes()
            elif not isinstance(content, bytes):
                content = (content if isinstance(content, str) else json.dumps(content)).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return str(path)


def write_shards(folder, videos):
    """Two shards in WebDataset's layout, with the rows and labels of a folder of classes."""
    for number, kind in enumerate(("cat", "dog")):
        members = {}
        for video in sorted((videos / kind).iterdir()):
            members |= {video.name: video, f"{video.stem}.cls": kind}
        write_tar(folder / f"train-{number:03}.tar", members)
    return "train-{000..001}.tar"


def source(videos, **settings):
    usual = {"frames": 4, "stride": 2, "batch_size": 2, "clips_per_video": 3, "shuffle": True}
    return dl.VideoSource(videos, extras=["times"], **usual | settings)


def epoch(videos, **settings):
    with dl.PipelineManager() as manager:
        return list(map(plain, manager.add("data", source(videos, **settings))))
