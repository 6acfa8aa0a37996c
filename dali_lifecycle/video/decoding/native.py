"""Loading the compiled core, and the records of core/interface.h."""

import ctypes
import functools
import os
import struct
import sys
import zlib
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from ..._core.interrupts import uninterrupted
from ...errors import PipelineError
from ..reading.packets import Piece
from ..sampling.pixels import Pixels
from ..sampling.plans import INTERPOLATIONS, Size
from .colour import Levels, tones_of
from .formats import PictureFormat
from .geometry import Transform

SOURCES = Path(__file__).with_name("core")
VARIABLE = "DALI_LIFECYCLE_CORE"
"""Names another build of the core, or is "off"."""
BUILD_FIX = "Install g++, and then install dali-lifecycle again with pip's --force-reinstall."
PYAV_FIX = "Use a PyAV that it knows: pip install 'av>=17.1,<20'."

DONE, FAILED, OUT_OF_MEMORY, STALLED, NOTHING_TO_FOLLOW = range(5)

Lookup = ctypes.CFUNCTYPE(None, c_char_p, POINTER(c_void_p))
Format = c_int32 * 5
Totals = c_int64 * 2
DECODER_SPEC = struct.Struct("4i")
JOB_HEADER = struct.Struct("7q10i88s")
CODEC = struct.Struct("31sx31sx3q")
CPU_ONLY = struct.pack("q", -1)
"""In the place of a job's first bytes, these keep it from the hardware decoders."""
_SPANS = struct.Struct("ddii" * 4)
_REST_OF_VIEW = struct.Struct("4q2P19i4x")
_kept_tones: list[NDArray[np.int32]] = []


class Result(ctypes.Structure):
    _fields_ = (
        ("ticket", c_int64),
        ("status", c_int32),
        ("on_gpu", c_int32),
        ("message", ctypes.c_char * 112),
    )


class PoolSettings(ctypes.Structure):
    _fields_ = (
        ("lookup", Lookup),
        ("context", c_void_p),
        ("kernel", c_void_p),
        ("threads", c_int32),
        ("knows_ffmpeg", c_int32),
    )


_SIZES = {
    "JobHeader": JOB_HEADER.size,
    "View": _SPANS.size + _REST_OF_VIEW.size,
    "Target": struct.calcsize("3q"),
    "Format": ctypes.sizeof(Format),
    "DecoderSpec": DECODER_SPEC.size,
    "Totals": ctypes.sizeof(Totals),
    **{record.__name__: ctypes.sizeof(record) for record in (Result, PoolSettings)},
}
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "check_size": (c_char_p, c_int32),
    "check_ffmpeg": (Lookup,),
    "finish_frame": (c_void_p, c_void_p, c_void_p, c_char_p, c_void_p),
    "read_pieces": (POINTER(c_char_p), c_char_p, c_int32, c_void_p),
    "pool_create": (POINTER(PoolSettings), POINTER(c_void_p)),
    "pool_add_decoder": (c_void_p, c_char_p, c_int32, c_void_p),
    "pool_submit": (c_void_p, POINTER(c_char_p), c_int32, c_int32),
    "pool_set_helpers": (c_void_p, c_int32),
    "pool_replace_stalled": (c_void_p, c_int32),
    "pool_wait": (c_void_p, c_double, c_int32, POINTER(Result), c_int32, POINTER(c_int32)),
    "pool_wake": (c_void_p,),
    "pool_totals": (c_void_p, c_void_p),
    "pool_stop": (c_void_p,),
    "pool_close": (c_void_p, c_double, POINTER(c_int32)),
    "pool_release_decoder": (c_void_p, c_int32, POINTER(c_void_p)),
    "pool_free": (c_void_p,),
    "decoder_free": (c_void_p,),
    "job_is_abandoned": (c_int64, POINTER(c_int32)),
}
"""Each of these functions returns what went wrong, or None. But for the checks, that is raised."""


class Core(NamedTuple):
    library: ctypes.CDLL
    quick: ctypes.CDLL
    """The same, for calls that return at once. These keep the GIL, which costs the model less."""


class CoreMissing(Exception):
    """Its text says why the core cannot be used, and what to do."""


def source_checksum() -> int:
    """setup.py compiles the same figure into the core."""
    files = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def is_there() -> bool:
    return not isinstance(_core_or_cause(), str)


def load() -> Core:
    """Raises `CoreMissing`."""
    if isinstance(core := _core_or_cause(), str):
        raise CoreMissing(core)
    return core


@functools.cache
def _core_or_cause() -> Core | str:
    """A failure is remembered too, since the Python route asks for each clip."""
    path = os.environ.get(VARIABLE) or str(SOURCES.with_name("_native.so"))
    if path == "off":
        return f"{VARIABLE} is off. Unset it."
    if not os.path.exists(path):
        return f"it was not built. {BUILD_FIX}"
    try:
        core = Core(ctypes.CDLL(path), ctypes.PyDLL(path))
        core.library.source_checksum.restype = ctypes.c_uint32
        if core.library.source_checksum() != source_checksum():
            return f"it was built from other sources. {BUILD_FIX}"
        for library in core:
            for name, arguments in _ARGUMENTS.items():
                function = getattr(library, name)
                function.restype, function.argtypes = c_char_p, arguments
                if not name.startswith("check"):
                    function.errcheck = _raise_if_failed
    except (OSError, AttributeError) as error:
        return f"it cannot be loaded ({error}). {BUILD_FIX}"
    for record, size in _SIZES.items():
        if problem := core.library.check_size(record.encode(), size):
            return f"{problem.decode()}. {BUILD_FIX}"
    return core


@functools.cache
def ffmpeg_problem() -> str:
    """Why the core cannot decode on the CPU, and the fix; empty if it can. It needs the core."""
    with uninterrupted():
        problem = load().library.check_ffmpeg(lookup(lambda name: None))
    return f"{problem.decode()}. {PYAV_FIX}" if problem else ""


def lookup(driver: Callable[[str], int | None]) -> Any:
    """By which the core finds FFmpeg's functions, and those of the `driver`.

    ctypes drops a Ctrl-C that lands in it, so the call that uses it must be `uninterrupted`.
    """
    ffmpeg = _ffmpeg()

    def find(name: bytes, address: Any) -> None:
        if not name.startswith(b"av"):
            address[0] = driver(name.decode())
        elif function := getattr(ffmpeg, name.decode(), None):
            address[0] = ctypes.cast(function, c_void_p)

    return Lookup(find)


@functools.cache
def _ffmpeg() -> ctypes.CDLL:
    """Through one of PyAV's modules, the system finds the very libraries that it has loaded."""
    return ctypes.CDLL(sys.modules[av.CodecContext.__module__].__file__)


def _raise_if_failed(problem: bytes | None, *call: object) -> None:
    if problem:
        raise PipelineError(f"The decoding core failed: {problem.decode()}.")


@functools.cache
def _address_of_tones(transfer: str, wide_gamut: bool) -> int:
    """Of the core's `Tones`. Threads that ask at once each make some, and all of those are kept."""
    tones = np.concatenate([table.flatten() for table in tones_of(transfer, wide_gamut)])
    _kept_tones.append(tones)
    return tones.ctypes.data


def packed_view(transform: Transform, pixels: Pixels, frames: int) -> bytes:
    """The core's `View`, for a clip of so many frames. It refers to the table of `pixels`."""
    rows, columns = transform[:2]
    table = 0 if pixels.table is None else pixels.table.ctypes.data
    spans = _SPANS.pack(*rows[0], *rows[1], *columns[0], *columns[1])
    return spans + _rest_of_view(pixels, table, frames, *transform[2:])


@functools.lru_cache(256)  # A source's clips differ mostly in their spans alone.
def _rest_of_view(
    pixels: Pixels,
    table: int,
    frames: int,
    size: Size,
    transposed: bool,
    upside_down: bool,
    mirrored: bool,
    interpolation: str,
    levels: Levels,
    hdr: tuple[str, bool] | None,
) -> bytes:
    height, width = size[::-1] if transposed else size
    _, channel, down, across = pixels.steps(frames, (height, width))
    origin = upside_down * (height - 1) * down + mirrored * (width - 1) * across
    down, across = -down if upside_down else down, -across if mirrored else across
    steps = (across, down) if transposed else (down, across)
    tones = 0 if hdr is None else _address_of_tones(*hdr)
    kind = pixels.channels, pixels.dtype.itemsize, INTERPOLATIONS.index(interpolation)
    place = origin, *steps, channel
    return _REST_OF_VIEW.pack(*place, table, tones, *size, *kind, *levels.matrix, *levels[1:])


def fill(pieces: Sequence[Piece]) -> list[bool]:
    """Read them all in one call. Returns whether each came whole from the version that it needs."""
    places = [part for path, data, _, _ in pieces for part in (os.fsencode(path), data)]
    spans = b"".join([struct.pack("2q", start, len(data)) for _, data, start, _ in pieces])
    found = (c_int64 * (3 * len(pieces)))()
    load().library.read_pieces((c_char_p * len(places))(*places), spans, len(pieces), found)
    versions = zip(pieces, struct.iter_unpack("3q", found), strict=True)
    return [version == piece[3] for piece, version in versions]


def finish_frame(
    planes: Sequence[NDArray[Any]], form: PictureFormat, transform: Transform, pixels: Pixels
) -> NDArray[Any]:
    """As `pixels.finish_frame`, by the core."""
    size = transform.size[::-1] if transform.transposed else transform.size
    shape = (*size, pixels.channels) if pixels.layout == "THWC" else (pixels.channels, *size)
    frame = np.empty(shape, pixels.bits_type)
    addresses = (c_void_p * 3)(*(plane.ctypes.data for plane in planes))
    pitches = (c_int32 * 3)(*(plane.strides[0] for plane in planes))
    view = packed_view(transform, pixels, 1)
    load().library.finish_frame(addresses, pitches, Format(*form[:5]), view, frame.ctypes.data)
    return frame
