"""`dali-lifecycle doctor`. Each check imports what it examines, since that may be broken."""

import ctypes
import logging.handlers
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata

from .. import __version__
from .._core.sizes import MIB, format_size

LEFT_AT_MOST = 32 * MIB
_DALI_BUILD = re.compile(r"nvidia-dali-(nightly-|weekly-)?cuda\d{3}")


class Missing(Exception):
    """Something is missing that the package can work without."""


class Failed(Exception):
    """A check failed. Its text says what was found."""


def run() -> bool:
    """Print a line for each check, and tell whether none failed."""
    print(f"ok    dali-lifecycle  {__version__} on Python {platform.python_version()}")
    healthy = True
    for name, check, fix in _CHECKS:
        try:
            status, text = "ok", check()
        except Missing as error:
            status, text = "note", str(error)
        except Exception as error:
            cause = error if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
            advice = fix if isinstance(fix, str) else fix()
            status, text, healthy = "FAIL", f"{cause}\n{'':22}Fix: {advice}", False
        print(f"{status:<6}{name:<16}{text}", flush=True)
    return healthy


def _torch() -> str:
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU build"
    return f"{torch.__version__}, {build}"


def _dali() -> str:
    # This comes first, because two builds mixed in one folder may not even import.
    if len(builds := _dali_builds()) > 1:
        raise Failed(f"{' and '.join(builds)} overwrite each other's files")
    import nvidia.dali

    from .._dali.private.checks import check_compatible

    check_compatible(nvidia.dali.Pipeline(1, 1, None))
    return ", ".join([nvidia.dali.__version__, *builds])


def _dali_builds() -> list[str]:
    names = {(d.metadata["Name"] or "").lower().replace("_", "-") for d in metadata.distributions()}
    return sorted(filter(_DALI_BUILD.fullmatch, names))


def _dali_fix() -> str:
    """Install one build: for torch's release of CUDA or, failing that, the newest one there."""
    builds = _dali_builds()
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    tag = f"{cuda.split('.')[0]}0" if cuda else max((b[-3:] for b in builds), default="120")
    wanted = next((build for build in builds if build.endswith(tag)), f"nvidia-dali-cuda{tag}")
    removal = f"pip uninstall -y {' '.join(builds)} && " if builds else ""
    return f"{removal}pip install {wanted}"


def _pyav() -> str:
    import av

    return f"{av.__version__}, FFmpeg {av.ffmpeg_version_info}"


def _core() -> str:
    from ..video.decoding import native

    try:
        native.load()
    except native.CoreMissing as error:
        raise Missing(f"videos are decoded in Python, slowly, because {error}") from error
    if problem := native.ffmpeg_problem():
        raise Missing(f"what the GPU does not decode is decoded in Python, because {problem}")
    return "compiled"


def _gpu() -> str:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Missing(
            "no NVIDIA driver, so everything runs on the CPU. If there is a card, install its "
            "driver, or start the container with --gpus all."
        ) from None
    import torch

    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, {torch.cuda.device_count()} visible"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise Missing("hidden by CUDA_VISIBLE_DEVICES, so everything runs on the CPU.")
    raise Failed("there is a driver, but torch cannot use a GPU")


def _on_gpu() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda.is_available())


def _nvml() -> str:
    try:
        import pynvml

        pynvml.nvmlInit()
        return f"driver {pynvml.nvmlSystemGetDriverVersion()}"
    except Exception as error:
        raise Missing(
            f"not available ({error}), which costs only the reports' memory figures. It needs "
            "nvidia-ml-py and the driver's libnvidia-ml."
        ) from error


def _nvdec() -> str:
    if not _on_gpu():
        raise Missing("not needed without a GPU.")
    import torch

    from ..errors import DeviceError
    from ..video.decoding.capabilities import describe_hardware

    try:
        return describe_hardware(torch.device("cuda", torch.cuda.current_device()))
    except DeviceError as error:
        raise Missing(str(error)) from error


def _cache() -> str:
    from ..video.index.cache import cache_file

    folder = cache_file().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Missing(
            f"{folder} is not writable ({error.strerror}), so videos are indexed on every run. "
            "Point XDG_CACHE_HOME at a folder that is."
        ) from error
    return str(folder)


def _trial() -> str:
    from .. import PipelineManager, VideoSource, memory_usage
    from ..video.synthetic import make_clips

    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("dali_lifecycle").addHandler(log)
    with tempfile.TemporaryDirectory() as folder, PipelineManager() as manager:
        source = VideoSource(make_clips(folder, 1, 16), frames=8, batch_size=2, resize=64)
        loader = manager.add("trial", source)
        totals = []
        # The first round loads code, which stays.
        for _ in range(2):
            with manager.session("trial"):
                lit = sum(int(clip.max() > 100) for batch in loader for clip in batch["video"])
            totals.append(memory_usage().total or 0)
        if lit != len(source):
            raise Failed(f"only {lit} of {len(source)} clips showed their picture")
        if _on_gpu() and any("GPU could not" in entry.getMessage() for entry in log.buffer):
            raise Failed("the GPU's decoder failed, and the CPU stood in")
    if totals[1] - totals[0] > LEFT_AT_MOST:
        raise Failed(f"{format_size(totals[1] - totals[0])} stayed in use after the teardown")
    return str(manager.reports[-1])


_CHECKS: list[tuple[str, Callable[[], str], str | Callable[[], str]]] = [
    ("torch", _torch, "pip install --force-reinstall torch"),
    ("DALI", _dali, _dali_fix),
    ("PyAV", _pyav, "pip install --force-reinstall av"),
    ("core", _core, "mend the lines above first"),
    ("GPU", _gpu, "install a CUDA build of torch that the driver supports (see nvidia-smi)"),
    ("NVML", _nvml, ""),
    ("NVDEC", _nvdec, "install the driver's video library, as the message says"),
    ("index cache", _cache, ""),
    ("trial decode", _trial, "mend the lines above first, and run this alone on the card"),
]
