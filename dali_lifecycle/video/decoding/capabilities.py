"""What a card's video engines can do, asked of the driver."""

import ctypes
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..._dali.failures import NVCUVID_FIX
from ...errors import DeviceError
from ..index.info import VideoInfo

_CODECS = {"mpeg4": 2, "h264": 4, "hevc": 8, "vp8": 9, "vp9": 10}
_CHROMA_420 = 1
ALL_FORMATS = tuple((codec, depth) for codec in _CODECS for depth in (8, 10))


class _Capabilities(ctypes.Structure):
    """CUVIDDECODECAPS of the Video Codec SDK."""

    _fields_ = (
        ("codec", ctypes.c_int),
        ("chroma", ctypes.c_int),
        ("extra_bits", ctypes.c_uint),
        ("reserved_in", ctypes.c_uint * 3),
        ("supported", ctypes.c_ubyte),
        ("engines", ctypes.c_ubyte),
        ("output_formats", ctypes.c_ushort),
        ("max_width", ctypes.c_uint),
        ("max_height", ctypes.c_uint),
        ("max_blocks", ctypes.c_uint),
        ("min_width", ctypes.c_ushort),
        ("min_height", ctypes.c_ushort),
        ("reserved_out", ctypes.c_uint * 16),
    )


@dataclass(frozen=True)
class Limits:
    """The frame sizes that the engines take for one codec and bit depth."""

    smallest: tuple[int, int]
    largest: tuple[int, int]
    blocks: int


@dataclass(frozen=True)
class NvdecCapabilities:
    engines: int
    limits: dict[tuple[str, int], Limits]

    def slow_reason(self, info: VideoInfo) -> str:
        """Why a video cannot go to these engines; empty if it can."""
        if info.slow_reason:
            return info.slow_reason
        limits = self.limits.get((info.codec, info.bit_depth))
        if limits is None:
            return f"{info.bit_depth}-bit {info.codec}, which this card lacks"
        if info.height < limits.smallest[0] or info.width < limits.smallest[1]:
            return f"too small for this card's {info.codec} decoder"
        too_large = info.height > limits.largest[0] or info.width > limits.largest[1]
        if too_large or -(-info.height // 16) * -(-info.width // 16) > limits.blocks:
            return f"too large for this card's {info.codec} decoder"
        return ""


ASSUMED_CARD = NvdecCapabilities(
    7,
    {
        (codec, depth): Limits((0, 0), (8192, 8192), 2**18)
        for codec in _CODECS
        for depth in ((8, 10) if codec in ("hevc", "vp9") else (8,))
    },
)
"""For estimates where there is no GPU: as many engines as an H100."""


def query_card(
    device: torch.device, formats: Iterable[tuple[str, int]] = ALL_FORMATS
) -> NvdecCapabilities:
    """`formats` are codecs with bit depths. Asking about one takes as long as making a decoder."""
    engines, limits = 1, {}
    for codec, depth in formats:
        if codec in _CODECS and (found := _capabilities(device, codec, depth)).supported:
            engines = max(engines, found.engines)
            limits[codec, depth] = Limits(
                (found.min_height, found.min_width),
                (found.max_height, found.max_width),
                found.max_blocks,
            )
    return NvdecCapabilities(engines, limits)


@functools.cache
def _capabilities(device: torch.device, codec: str, depth: int) -> _Capabilities:
    try:
        library = ctypes.CDLL("libnvcuvid.so.1")
    except OSError as error:
        raise DeviceError(f'{NVCUVID_FIX} Or decode on the CPU, with device="cpu".') from error
    found = _Capabilities(_CODECS[codec], _CHROMA_420, depth - 8)
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # The query needs a current context.
        return found if library.cuvidGetDecoderCaps(ctypes.byref(found)) == 0 else _Capabilities()
