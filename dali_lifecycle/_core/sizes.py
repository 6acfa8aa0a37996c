"""Sizes as users write and read them."""

import math
import numbers
import re

from ..errors import ConfigurationError

MIB = 2**20

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}ib": 1024**_power, f"{_prefix}b": 1000**_power}


def parse_size(name: str, size: object) -> int:
    """Bytes, from a number or from text such as "2GiB" or "500 MB"."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            return round(float(match[1]) * _UNITS[match[2]])
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
        # torch reads 0.5 as half the card. Here it would round to no bytes, so it is refused.
        if math.isfinite(value) and (value == 0 or value >= 1):
            return int(value)
    raise ConfigurationError(
        f'{name} must be a number of bytes or text such as "2GiB" or "500MB", not {size!r}.'
    )


def format_size(size: int | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / MIB:.1f} MiB" if 0 < abs(size) < 10 * MIB else f"{size / MIB:.0f} MiB"
