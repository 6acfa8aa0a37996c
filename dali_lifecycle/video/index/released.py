"""Reading the facts that an index of version 1 holds."""

import zlib
from typing import Any

import numpy as np

from .info import timing_of
from .scan import GPU_CODECS

_STILL_FOR_THE_CPU = ("pixel format", "interlaced", "signs of damage", "format changes")


def convert_facts(facts: list[Any], packed_times: bytes) -> list[Any]:
    """The fields of a `VideoInfo`. They serve for planning; decoding goes by a new scan."""
    frames, width, height, codec, rate, orientation, colorspace, full_range, depth = facts[:9]
    reason, references = facts[12], facts[15]
    timing = timing_of(np.frombuffer(zlib.decompress(packed_times))) if packed_times else 0
    if codec not in GPU_CODECS:
        reason = codec
    elif not reason.startswith(_STILL_FOR_THE_CPU):
        reason = ""
    return [
        frames, width, height, codec, rate, timing, orientation, colorspace, full_range,
        depth, reason, references,
    ]  # fmt: skip
