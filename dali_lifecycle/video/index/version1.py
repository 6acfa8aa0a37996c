"""Reading the facts that an index of version 1 holds."""

from typing import Any

from .bitstream import INSPECTORS

_STILL_FOR_THE_CPU = ("pixel format", "interlaced", "signs of damage", "format changes")


def convert_facts(facts: list[Any], variable_rate: bool) -> list[Any]:
    """The fields of a `VideoInfo`. They serve for planning; decoding goes by a new scan."""
    frames, width, height, codec, rate, orientation, colorspace, full_range, depth = facts[:9]
    reason, references = facts[12], facts[15]
    if codec not in INSPECTORS:
        reason = codec
    elif not reason.startswith(_STILL_FOR_THE_CPU):
        reason = ""
    return [
        frames, width, height, codec, rate, variable_rate, orientation, colorspace, full_range,
        depth, reason, references,
    ]  # fmt: skip
