"""Telling the samples in a batch from the structure around them."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._core.containers import like


def first_sample(batch: Any, count: int, ragged: Collection[str] = ()) -> Any:
    """A copy of the first of a batch's `count` samples, in the structure of the batch.

    `ragged` names the keys whose lists are known to have one entry for each sample.
    """
    # At the top, a list is of outputs, some perhaps ragged, unless it has a dict for each sample.
    of_dicts = isinstance(batch, list) and all(isinstance(item, Mapping) for item in batch)
    if isinstance(batch, tuple | list) and not _is_text(batch) and not of_dicts:
        return like(batch, [_first(output, count, ragged) for output in batch])
    return _first(batch, count, ragged)


def lists_samples(items: Sequence[Any], count: int) -> bool:
    """Whether a list has an entry for each sample, unlike a list of whole views or outputs."""
    if _is_text(items):
        return True
    if not isinstance(items, list) or not items:
        return False
    if all(isinstance(item, int | float | None) for item in items):
        return True
    return len(items) == count and not all(_is_batch(item, count) for item in items)


def batch_length(value: Any) -> int | None:
    """The first dimension of the first tensor in `value` that has one."""
    if isinstance(value, torch.Tensor):
        return len(value) if value.ndim else None
    parts = value.values() if isinstance(value, Mapping) else ()
    return next((length for length in map(batch_length, parts) if length is not None), None)


def _first(value: Any, count: int, ragged: Collection[str]) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return _copy(value[0] if value.ndim and len(value) else value)
    if isinstance(value, Mapping):
        return {
            key: _copy(item[0])
            if key in ragged and isinstance(item, list) and item
            else _first(item, count, ragged)
            for key, item in value.items()
        }
    if isinstance(value, tuple | list):
        if lists_samples(value, count):
            return _copy(value[0])
        return like(value, [_first(item, count, ragged) for item in value])
    if not (names := _attributes(value, count)):
        return value
    sample = copy.copy(value)
    for name in names:
        # A dataclass may be frozen.
        object.__setattr__(sample, name, _first(getattr(value, name), count, ragged))
    return sample


def _attributes(value: Any, count: int) -> list[str]:
    """Those that hold samples, if `value` is an object of the user's own class of batch."""
    if isinstance(value, type | torch.nn.Module):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    held = vars(value) if hasattr(value, "__dict__") else {}
    return [name for name, item in held.items() if _is_batch(item, count)]


def _copy(value: Any) -> Any:
    """A view would keep the whole batch in memory."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return like(value, list(map(_copy, value))) if isinstance(value, tuple | list) else value


def _is_text(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, str | bytes) for item in items)


def _is_batch(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and len(value) == count
    if isinstance(value, Mapping):
        return all(_is_batch(item, count) for item in value.values())
    if isinstance(value, tuple | list):
        if _is_text(value):
            return len(value) == count
        return bool(value) and all(_is_batch(item, count) for item in value)
    return False
