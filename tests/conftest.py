"""Managers in these tests take the default device, so a machine with a GPU tests its GPU."""

import gc
import os
import signal
import sys

import av
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from dali_lifecycle import PipelineManager
from dali_lifecycle.memory import references
from dali_lifecycle.memory.usage import KEEPERS
from dali_lifecycle.video.decoding import native

from . import clips

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail where there is no GPU")


def pytest_configure(config):
    if config.getoption("--gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a GPU, and torch finds none.")
    # Most tests would pass by the Python route, and so say nothing about a sanitizer's build.
    if os.environ.get(native.VARIABLE, "off") != "off":
        native.load()


def pytest_collection_modifyitems(config, items):
    unfit = "cpu" if torch.cuda.is_available() else "gpu"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(unfit)])
    items[:] = [item for item in items if not item.get_closest_marker(unfit)]


def pytest_collection_finish():
    # Each full collection of garbage would go through all the objects of the imported libraries.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def quiet_ffmpeg():
    """Importing an older torchvision turns FFmpeg's log on, which later tests would then see."""
    av.logging.set_level(None)


@pytest.fixture(autouse=True)
def forget_accelerate():
    """Its settings are global, and would reach other tests."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def manager():
    with PipelineManager() as manager:
        yield manager


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def quick_search(monkeypatch):
    """`find_holders` skips unrelated libraries and pytest's own objects, which take it seconds."""
    is_module, related = references._is_module, ("__main__", "dali_lifecycle", "nvidia", "tests")
    monkeypatch.setattr(
        references, "_is_module", lambda one: is_module(one) and one.__name__.startswith(related)
    )
    children, runner = references._children, ("_pytest", "pluggy", "xdist", "execnet")
    monkeypatch.setattr(
        references,
        "_children",
        lambda one: () if str(type(one).__module__).startswith(runner) else children(one),
    )


@pytest.fixture(scope="session")
def arrays(tmp_path_factory):
    """Ten .npy files, each filled with its number."""
    folder = tmp_path_factory.mktemp("arrays")
    for number in range(10):
        np.save(folder / f"{number}.npy", np.full(3, number, np.int32))
    return folder


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """26 videos of 12 frames, with the ids 0 to 25."""
    folder = tmp_path_factory.mktemp("videos")
    return [clips.write(folder / f"{number:02}.mp4", number, 12) for number in range(26)]


@pytest.fixture(scope="session")
def long_video(tmp_path_factory):
    """100 frames at 30 fps, with the id 7."""
    return clips.write(tmp_path_factory.mktemp("long") / "long.mp4", 7, 100)


@pytest.fixture(params=["libx264", "libx265", "libvpx-vp9"])
def damaged(request, tmp_path):
    """40 frames with the id 1. A packet among the frames 20 to 29 is zeroed after its header."""
    path = tmp_path / "damaged.mp4"
    noise = np.random.default_rng(0).integers(0, 256, (40, 16, 192, 3), np.uint8)
    pictures = [clips.picture(1, number, (160, 192)) for number in range(40)]
    for picture, strip in zip(pictures, noise, strict=True):
        picture[-16:] = strip
    options = {"bf": "0"}
    if request.param == "libx265":
        options["x265-params"] = "log-level=none:bframes=0:scenecut=0:open-gop=0"
    clips.encode(path, pictures, request.param, options=options)
    with av.open(str(path)) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][23]
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))
    return str(path)


@pytest.fixture(autouse=True)
def no_decoder_stays():
    """`Clip.read` keeps some, which may belong to a test's stand-in for the driver."""
    yield
    for close in KEEPERS:
        close()
