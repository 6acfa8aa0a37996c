"""Users' samples, to a batch that has a stack in the place of each `Clip` and `Audio`."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ..._core.containers import leaves, map_leaves
from ...errors import ConfigurationError
from ..manifest.messages import printable
from .clip import AudioSpec, ClipSpec, stack_audio, stack_clips
from .plans import AudioStack, ClipStack
from .processes import bytes_of

_WANTED = ClipSpec, AudioSpec
_OR_ELSE = "Return numbers, text, and tensors or lists of one size, or pass your own collate="


def stacked(samples: Sequence[Any], itemsize: int) -> Any:
    """As `default_collate` does it. An error names the key that is at fault."""
    functions: dict[Any, Any] = {
        **default_collate_fn_map,
        ClipSpec: lambda parts, collate_fn_map: stack_clips(parts, itemsize),
        AudioSpec: lambda parts, collate_fn_map: stack_audio(parts),
        # In a worker, torch would stack them in /dev/shm, which containers keep small.
        torch.Tensor: lambda parts, collate_fn_map: torch.stack(parts),
        deque: lambda parts, collate_fn_map: stacked([*map(list, parts)], itemsize),
    }
    try:
        first, *others = map(_structure, samples)
        if unlike := [other for other in others if other != first]:
            raise ValueError(f"one has the parts {first!r:.300}, and the other {unlike[0]!r:.300}")
        return collate(list(samples), collate_fn_map=functions)
    except ConfigurationError:
        raise
    except Exception as error:
        cause = f"{printable(error).rstrip('. ')}. {_OR_ELSE}"
        for key in _shared_keys(samples):
            try:
                stacked([sample[key] for sample in samples], itemsize)
            except ConfigurationError as inner:
                cause = f"under the key {key!r}, {inner}"
                break
        raise ConfigurationError(cause) from error


def kept_apart(samples: Sequence[Any], itemsize: int) -> list[Any]:
    """For the user's `collate`. Each stack has one row."""
    return [map_leaves(partial(_own, row, itemsize), each) for row, each in enumerate(samples)]


def agree(first: Any, second: Any) -> bool:
    """Whether two batches of one sample are the same. Objects of unknown kinds are taken to be."""
    return bool(map_leaves(_comparable, first) == map_leaves(_comparable, second))


def _own(row: int, itemsize: int, value: Any) -> Any:
    if isinstance(value, _WANTED):
        stack = stacked([value], itemsize)
        stack.first_row = row
        return stack
    # These may belong to an item, and collate may change them in place.
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if any(isinstance(part, _WANTED) for part in _inside(value)):
        raise ConfigurationError(
            "a Clip or an Audio may lie in dicts and lists, but not in an object, such as this "
            f"{type(value).__name__}"
        )
    return value


def _inside(value: Any) -> Any:
    if dataclasses.is_dataclass(value):  # It may have slots.
        return leaves([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    return leaves([*value] if isinstance(value, deque) else getattr(value, "__dict__", ()))


def _shared_keys(samples: Sequence[Any]) -> list[Any]:
    if not all(isinstance(sample, Mapping) for sample in samples):
        return []
    return [key for key in samples[0] if all(key in sample for sample in samples)]


def _structure(value: Any) -> Any:
    """A sample's keys and nesting. torch would silently drop keys that the first sample lacks."""
    if isinstance(value, Mapping):
        return {key: _structure(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_structure(part) for part in value]
    if isinstance(value, _WANTED):
        return "Clip" if isinstance(value, ClipSpec) else "Audio"
    return "text" if isinstance(value, str) else "value"


def _comparable(value: Any) -> Any:
    if isinstance(value, ClipStack):
        return [(clip.video.path, [*clip.frames], clip.view) for clip in value.clips]
    if isinstance(value, AudioStack):
        return value.sounds
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel():
        return value.shape, bytes_of(value).tobytes()
    return repr(value) if isinstance(value, Number | str | np.ndarray) else type(value)
