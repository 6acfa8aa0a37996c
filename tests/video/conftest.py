import functools
from ctypes import CFUNCTYPE, c_uint, c_void_p, cast

import pytest
import torch

from dali_lifecycle.video.decoding import capabilities, driver, native
from dali_lifecycle.video.engine import decode, single
from dali_lifecycle.video.engine import source as engine

from .nvdec import Driver, Watched, compile_kernel

WATCHES = []
"""A decoder that is freed late still calls the functions of its watch."""


@pytest.fixture(scope="session")
def kernel(tmp_path_factory):
    return compile_kernel(tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def nvdec(monkeypatch, request):
    """Managers on the default device use hardware decoders: the card's, or else a stand-in's.

    The CPU does not help them, so they get every clip that they can take.
    """
    if torch.cuda.is_available():
        watched = Watched(driver.address_of)
    else:
        watched = Watched(Driver(request.getfixturevalue("kernel")).address_of)
        for module in (engine, single):
            monkeypatch.setattr(module, "query_card", lambda *_: capabilities.ASSUMED_CARD)
        monkeypatch.setattr(driver, "context_of", lambda device: 1)
        monkeypatch.setattr(driver, "kernel_of", lambda device: 1)
    monkeypatch.setattr(driver, "address_of", watched.address_of)
    monkeypatch.setattr("dali_lifecycle.video.engine.stream.HELPED_BATCHES", 0)
    WATCHES.append(watched)
    return watched


@pytest.fixture
def without_core(monkeypatch):
    """Call it to go on as an installation does that had no compiler."""

    def switch_off():
        monkeypatch.setenv(native.VARIABLE, "off")
        monkeypatch.setattr(native, "_core_or_cause", native._core_or_cause.__wrapped__)
        engine._once.clear()

    return switch_off


@pytest.fixture
def in_ffmpeg(monkeypatch):
    """Call it with the name of one of FFmpeg's functions, and the one for the core to find."""
    lookup = native.lookup

    def replace(wanted, function):
        def changed_lookup(driver):
            real = lookup(driver)

            def find(name, address):
                real(name, address)
                if name.decode() == wanted:
                    WATCHES.append(function(address[0]))
                    address[0] = cast(WATCHES[-1], c_void_p)

            return native.Lookup(find)

        monkeypatch.setattr(native, "lookup", changed_lookup)

    return replace


@pytest.fixture
def unknown_ffmpeg(in_ffmpeg, monkeypatch):
    """Call it to go on as if PyAV had brought an FFmpeg of the future."""

    def upgrade():
        in_ffmpeg("avcodec_version", lambda real: CFUNCTYPE(c_uint)(lambda: 70 << 16))
        fresh = functools.cache(native.ffmpeg_problem.__wrapped__)
        monkeypatch.setattr(native, "ffmpeg_problem", fresh)

    return upgrade


@pytest.fixture
def left_to_python(monkeypatch):
    """The paths of the videos that the Python route has been given."""
    paths, decode_into = [], decode.decode_into

    def spy(reader, *arguments):
        paths.append(reader.path)
        return decode_into(reader, *arguments)

    monkeypatch.setattr(decode, "decode_into", spy)
    return paths


@pytest.fixture(params=["software", "hardware"])
def route(request):
    """The device for a manager that decodes in each of the two ways."""
    if request.param == "software":
        return "cpu"
    request.getfixturevalue("nvdec")
    return "cuda" if torch.cuda.is_available() else "cpu"
