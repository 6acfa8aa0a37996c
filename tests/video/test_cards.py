"""Cards that the package has not been tried on, and drivers that refuse."""

import contextlib
import ctypes
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import capabilities, driver
from dali_lifecycle.video.engine import source as engine

from .. import clips
from ..support import plain
from .conftest import WATCHES

GPU = torch.device("cuda", 0)
INVALID_OPTION, NO_DEVICE = 5, 100


@pytest.fixture
def untried(nvdec, monkeypatch):
    """A card that is no Hopper. While its `skew` is set, it gets the pictures' rows wrong."""
    card = SimpleNamespace(skew=0)
    if torch.cuda.is_available():
        driver.kernel_of(torch.device("cuda", torch.cuda.current_device()))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 9))
        monkeypatch.setattr(capabilities, "_exact", {})
    else:
        other = replace(capabilities.ASSUMED_CARD, proven=False, exact={})
        monkeypatch.setattr(engine, "query_card", lambda *_: other)
    kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 5)
    real = kind(nvdec.address_of("cuvidMapVideoFrame64"))

    def map_frame(decoder, surface, address, pitch, settings):
        status = real(decoder, surface, address, pitch, settings)
        ctypes.c_uint.from_address(pitch).value -= card.skew
        return status

    WATCHES.append(mapping := kind(map_frame))
    own = {"cuvidMapVideoFrame64": ctypes.cast(mapping, ctypes.c_void_p).value}
    monkeypatch.setattr(driver, "address_of", lambda name: own.get(name) or nvdec.address_of(name))
    return card


def epoch(paths, **settings):
    """Its batches, and the stages that worked on them."""
    source = dl.VideoSource(paths, frames=4, batch_size=2, decoders=2, **settings)
    with dl.PipelineManager() as manager, manager.session(manager.add("a", source).name) as loader:
        batches = plain(list(loader))
    return batches, {stage for stage in manager.reports[-1].busy_seconds if "decoding" in stage}


def test_an_exact_card_is_compared_once_and_then_trusted(videos, untried, caplog):
    first, stages = epoch(videos)
    assert stages == {"GPU decoding", "CPU decoding"}
    assert epoch(videos) == (first, {"GPU decoding"}) and not caplog.text


@pytest.mark.parametrize(
    ("ffmpeg", "output"),
    [("known", {}), ("known", {"layout": "CTHW", "dtype": torch.bfloat16}), ("unknown", {})],
)
def test_no_pixel_of_an_inexact_card_reaches_a_batch(
    videos, tmp_path, untried, unknown_ffmpeg, caplog, ffmpeg, output
):
    others = [clips.write(tmp_path / "a.webm", 30, size=(160, 192), codec="libvpx-vp9")]
    if ffmpeg == "unknown":
        unknown_ffmpeg()
    cpu = "CPU decoding" if ffmpeg == "known" else "Python decoding"
    assert {"GPU decoding", cpu} <= epoch(others)[1]

    untried.skew = 2
    first, stages = epoch(videos, **output)
    assert {"GPU decoding", cpu} <= stages, "Another codec's verdict does not count."
    assert caplog.text.count("could not decode 8-bit h264 to the right pixels") == 1
    untried.skew = 0
    assert epoch(videos, **output) == (first, {cpu})
    assert epoch(others)[1] == {"GPU decoding"}


class Libraries:
    """The driver of a card with the capability 10.3, and an NVRTC that knows only 10.0."""

    status, loaded = 0, None

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuGetErrorName(self, status, name):
        name._obj.value = b"CUDA_ERROR_NO_DEVICE"

    def cuvidGetDecoderCaps(self, found):
        found._obj.supported = 1
        return self.status

    def nvrtcCompileProgram(self, program, count, options):
        self._code = options[0]
        return 0 if self._code.endswith(b"=sm_100") else INVALID_OPTION

    def nvrtcGetCUBINSize(self, program, size):
        size._obj.value = len(self._code)

    def nvrtcGetCUBIN(self, program, code):
        code.raw = self._code

    def cuModuleLoadData(self, module, code):
        self.loaded = code


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    libraries = Libraries()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(driver, "library", lambda name: libraries)
    monkeypatch.setattr(driver, "use_device", lambda device: None)
    monkeypatch.setattr(driver, "kernel_of", driver.kernel_of.__wrapped__)
    monkeypatch.setattr(capabilities, "_capabilities", capabilities._capabilities.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 3))
    return libraries


def test_a_card_that_nvrtc_does_not_know_gets_its_familys_kernel(libraries):
    card = capabilities.query_card(GPU)
    assert libraries.loaded == b"--gpu-architecture=sm_100"
    assert card.limits and not card.absent and not card.proven


def test_the_drivers_error_is_reported(libraries):
    libraries.status = NO_DEVICE
    with pytest.raises(dl.DeviceError, match=r"gave CUDA error 100 \(CUDA_ERROR_NO_DEVICE\)"):
        capabilities.describe_hardware(GPU)
