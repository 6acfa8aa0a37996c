"""The NVIDIA libraries: their functions for the core, a device's context, and the core's kernel."""

import ctypes
import functools
import hashlib
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

import torch

from ...errors import DeviceError, OutOfMemoryError
from ..index.cache import cache_file
from .native import SOURCES

_NON_BLOCKING = 1
_HIGH_PRIORITY = -1
_OUT_OF_MEMORY = 2


@functools.cache
def library(name: str) -> ctypes.CDLL:
    """`name` is "cuda", "nvcuvid" or "nvrtc". Raises `OSError`."""
    if name == "nvrtc":
        # Each CUDA build of torch has this small library, which knows where its NVRTC lies.
        return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libcaffe2_nvrtc.so"))
    return ctypes.CDLL(f"lib{name}.so.1")


def address_of(function: str) -> int | None:
    found = getattr(library("nvcuvid" if function.startswith("cuvid") else "cuda"), function, None)
    return ctypes.cast(found, c_void_p).value  # type: ignore[arg-type]


@functools.cache
def context_of(device: torch.device) -> int | None:
    """The context that torch uses; None for the CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.init()
    ordinal, context = ctypes.c_int(), c_void_p()
    _check(library("cuda").cuDeviceGet(byref(ordinal), device.index))
    _check(library("cuda").cuDevicePrimaryCtxRetain(byref(context), ordinal))
    return context.value


def use_device(device: torch.device) -> None:
    """Make a device's context this thread's, as calls to the driver need."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Other ways to make it current could disturb the capture of a CUDA graph.
        library("cuda").cuCtxSetCurrent(c_void_p(context_of(device)))


def use_side_stream(device: torch.device) -> None:
    """Have this thread's work on a GPU go on beside the model's."""
    if device.type == "cuda":
        use_device(device)
        torch.cuda.set_stream(torch.cuda.ExternalStream(_side_stream(device), device))


@functools.cache
def _side_stream(device: torch.device) -> int:
    """One for good, since torch caches memory by stream. Asking torch would make a whole pool."""
    stream = c_void_p()
    _check(library("cuda").cuStreamCreateWithPriority(byref(stream), _NON_BLOCKING, _HIGH_PRIORITY))
    return stream.value or 0


@functools.cache
def kernel_of(device: torch.device) -> int | None:
    """The kernel of core/pixels.h. Raises `OSError` or `DeviceError`."""
    source = (SOURCES / "pixels.h").read_bytes()
    major, minor = torch.cuda.get_device_capability(device)
    target = f"sm_{major}{minor}"
    digest = hashlib.blake2b(source, digest_size=8).hexdigest()
    file = cache_file().with_name(f"kernel-{digest}-{target}-cuda{torch.version.cuda}")
    code = _load_checked(file)
    if code is None:
        try:
            code = _compile(source, target)
        except DeviceError:
            # NVRTC may be older than the card, which also runs the code for its family's first.
            code = _compile(source, f"sm_{major}0")
        with suppress(OSError):  # The next process will then compile it again.
            file.write_bytes(hashlib.blake2b(code).digest() + code)
    module, kernel = c_void_p(), c_void_p()
    with torch.cuda.device(device):
        use_device(device)
        _check(library("cuda").cuModuleLoadData(byref(module), code))
        _check(library("cuda").cuModuleGetFunction(byref(kernel), module, b"finish_picture"))
    return kernel.value


def _load_checked(file: Path) -> bytes | None:
    """Another process may be writing it, so it starts with a digest of the rest."""
    with suppress(OSError):
        stored = file.read_bytes()
        if hashlib.blake2b(stored[64:]).digest() == stored[:64]:
            return stored[64:]
    return None


def _compile(source: bytes, target: str) -> bytes:
    nvrtc, program, size = library("nvrtc"), c_void_p(), c_size_t()
    options = (c_char_p * 2)(f"--gpu-architecture={target}".encode(), b"--std=c++17")
    nvrtc.nvrtcCreateProgram(byref(program), source, b"pixels.h", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            nvrtc.nvrtcGetProgramLogSize(program, byref(size))
            nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value + 1))
            raise DeviceError(f"NVRTC cannot compile for {target}: {log.value.decode():.300}")
        nvrtc.nvrtcGetCUBINSize(program, byref(size))
        nvrtc.nvrtcGetCUBIN(program, code := ctypes.create_string_buffer(size.value))
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def error_name(status: int) -> str:
    library("cuda").cuGetErrorName(status, byref(name := c_char_p()))
    return f"CUDA error {status}" + (f" ({name.value.decode()})" if name.value else "")


def _check(status: int) -> None:
    if status:
        raise (OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError)(
            f"The GPU's driver reported {error_name(status)}. Check the card's free memory, and "
            "run `dali-lifecycle doctor`."
        )
