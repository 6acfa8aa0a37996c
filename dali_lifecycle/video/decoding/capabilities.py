"""What a card's video engines can do."""

import ctypes
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from ...errors import DeviceError
from ..scanning.info import VideoInfo
from . import driver, native

CODECS = {"h264": 4, "hevc": 8, "vp8": 9, "vp9": 10}
"""What NVDEC decodes exactly as FFmpeg does, with the numbers of the Video Codec SDK."""
ALL_FORMATS = tuple((codec, depth) for codec in CODECS for depth in (8, 10))
_CHROMA_420 = 1
_HOPPER = (9, 0)
_SMALLEST = {"hevc": (144, 144), "vp9": (128, 128)}
_DRIVER_FIX = (
    "install your distribution's libnvidia-decode package or, in a "
    "container, add video to NVIDIA_DRIVER_CAPABILITIES"
)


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
    absent: str = ""
    """Why there are no engines to be had."""
    proven: bool = True
    """Cards like this are known to give the CPU's pixels. On others, clips are compared first."""
    exact: dict[tuple[str, int], bool] = field(default_factory=dict)
    """What such comparisons have found in this process, by codec and bit depth."""
    errors: dict[tuple[str, int], str] = field(default_factory=dict)
    """Where the driver would not say whether the card has a codec and bit depth."""

    def is_trusted(self, kind: tuple[str, int]) -> bool:
        """Whether its clips of a codec and bit depth may reach a batch as they are."""
        return self.proven or self.exact.get(kind, False)

    def cpu_reason(self, info: VideoInfo) -> str:
        """Why a video cannot go to these engines; empty if it can."""
        if self.absent or info.cpu_reason:
            return self.absent or info.cpu_reason
        if info.height % 2:
            return "odd height"
        kind = info.codec, info.bit_depth
        if (limits := self.limits.get(kind)) is None:
            return self.errors.get(
                kind, f"{info.bit_depth}-bit {info.codec}, which this card lacks"
            )
        if self.exact.get(kind) is False:
            return f"{info.bit_depth}-bit {info.codec}, which this card decodes to other pixels"
        if info.height < limits.smallest[0] or info.width < limits.smallest[1]:
            return f"too small for this card's {info.codec} decoder"
        too_large = info.height > limits.largest[0] or info.width > limits.largest[1]
        if too_large or -(-info.height // 16) * -(-info.width // 16) > limits.blocks:
            return f"too large for this card's {info.codec} decoder"
        return ""


ASSUMED_CARD = NvdecCapabilities(
    7,
    {
        (codec, depth): Limits(_SMALLEST.get(codec, (16, 48)), (8192, 8192), 2**18)
        for codec, depth in ALL_FORMATS
        if depth == 8 or codec in ("hevc", "vp9")
    },
)
"""For estimates where there is no GPU: a card like the H100."""
_exact: dict[torch.device, dict[tuple[str, int], bool]] = {}


def query_card(
    device: torch.device, formats: Iterable[tuple[str, int]] = ALL_FORMATS
) -> NvdecCapabilities:
    """`formats` are codecs with bit depths. Asking about one takes as long as making a decoder."""
    if device.type != "cuda":
        return NvdecCapabilities(0, {}, "the manager is not on a GPU")
    try:
        native.load()
        driver.library("nvcuvid")
    except native.CoreMissing:
        return NvdecCapabilities(0, {}, "the compiled core is missing")
    except OSError as error:
        absent = f"the driver's video library cannot be used ({error}): {_DRIVER_FIX}"
        return NvdecCapabilities(0, {}, absent)
    engines, limits, errors = 1, {}, {}
    for codec, depth in (each for each in formats if each[0] in CODECS):
        try:
            found = _capabilities(device, codec, depth)
        except DeviceError as error:
            errors[codec, depth] = str(error)
            continue
        if found.supported:
            engines = max(engines, found.engines)
            limits[codec, depth] = Limits(
                (found.min_height, found.min_width),
                (found.max_height, found.max_width),
                found.max_blocks,
            )
    try:
        if limits:
            driver.kernel_of(device)
    except (OSError, DeviceError) as error:
        absent = f"the core's kernel cannot be compiled ({error}): install a CUDA build of torch"
        return NvdecCapabilities(0, {}, absent)
    absent = "" if limits else next(iter(errors.values()), "")
    proven = torch.cuda.get_device_capability(device) == _HOPPER
    return NvdecCapabilities(engines, limits, absent, proven, _exact.setdefault(device, {}), errors)


def describe_hardware(device: torch.device) -> str:
    """The card's video engines. Raises `DeviceError` with the fix if they cannot be used."""
    card = query_card(device)
    if not card.limits:
        cause = card.absent or "this card has no video engine"
        raise DeviceError(f"Videos are decoded on the CPU, because {cause}.")
    codecs = sorted({codec for codec, _ in card.limits})
    return f"decoder engines: {card.engines}, for {', '.join(codecs)}"


@functools.cache
def _capabilities(device: torch.device, codec: str, depth: int) -> _Capabilities:
    found = _Capabilities(CODECS[codec], _CHROMA_420, depth - 8)
    with torch.cuda.device(device):
        driver.use_device(device)
        status = driver.library("nvcuvid").cuvidGetDecoderCaps(ctypes.byref(found))
    if status:
        raise DeviceError(
            f"the driver's video library gave {driver.error_name(status)}: check the card's free "
            "memory, and that libnvcuvid has the driver's version"
        )
    return found
