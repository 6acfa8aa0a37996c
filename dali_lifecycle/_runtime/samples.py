"""Telling the samples in a batch from the structure around them."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.containers import leaves, like


class BatchLayout(NamedTuple):
    """Which lists in a source's batches have one entry for each sample.

    A list may instead have one entry for each view, as `default_collate` makes them. Shapes cannot
    tell the two apart when there are as many views as samples, so the source says what it knows.
    """

    ragged: Collection[str] = ()
    """The lists under these keys have an entry for each sample."""
    lists_are_columns: bool = False
    """So has every list without tensors, as the columns of a table do."""
    collated: bool = False
    """A user's `collate` made the batch. Lists as long as it are samples; tensors may be packed."""

    def is_per_sample(self, key: Any, value: Any, count: int) -> bool:
        if not isinstance(value, list) or not value:
            return False
        is_column = self.lists_are_columns and len(value) == count and not _has_tensor(value)
        return is_column or key in self.ragged or (self.collated and len(value) == count)


def first_sample(batch: Any, count: int, layout: BatchLayout) -> Any:
    """A copy of the first of a batch's `count` samples, in the structure of the batch."""
    if layout.is_per_sample(None, batch, count) and layout.collated:
        return _copy(batch[0])
    # A batch that is a list holds a pipeline's outputs, unless it has a dict for each sample.
    of_dicts = isinstance(batch, list) and all(isinstance(item, Mapping) for item in batch)
    if isinstance(batch, tuple | list) and not _is_text(batch) and not of_dicts:
        return like(batch, [_first(output, count, layout) for output in batch])
    return _first(batch, count, layout)


def lists_samples(items: Sequence[Any], count: int) -> bool:
    """Whether a list has an entry for each sample, unlike a list of whole views or outputs."""
    if _is_text(items):
        return True
    if not isinstance(items, list) or not items:
        return False
    if all(isinstance(item, int | float | None) for item in items):
        return True
    return len(items) == count and not all(is_batch(item, count) for item in items)


def batch_length(value: Any) -> int | None:
    """The first dimension of the first tensor in `value` that has one."""
    if isinstance(value, torch.Tensor):
        return len(value) if value.ndim else None
    parts = value.values() if isinstance(value, Mapping) else ()
    return next((length for length in map(batch_length, parts) if length is not None), None)


def _first(value: Any, count: int, layout: BatchLayout, key: Any = None) -> Any:
    if layout.is_per_sample(key, value, count):
        return _copy(value[0])
    if isinstance(value, torch.Tensor | np.ndarray):
        has_rows = value.ndim and (len(value) == count if layout.collated else len(value))
        return _copy(value[0] if has_rows else value)
    if isinstance(value, Mapping):
        return {key: _first(item, count, layout, key) for key, item in value.items()}
    if isinstance(value, tuple | list):
        if lists_samples(value, count):
            return _copy(value[0])
        return like(value, [_first(item, count, layout) for item in value])
    if not (names := _attributes(value, count)):
        return value
    sample = copy.copy(value)
    for name in names:
        # A dataclass may be frozen.
        object.__setattr__(sample, name, _first(getattr(value, name), count, layout))
    return sample


def _attributes(value: Any, count: int) -> list[str]:
    """If `value` is an object of the user's own class, the attributes that hold samples."""
    if isinstance(value, type | torch.nn.Module):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    held = vars(value) if hasattr(value, "__dict__") else {}
    return [name for name, item in held.items() if is_batch(item, count)]


def _copy(value: Any) -> Any:
    """Copy every tensor in `value`, since a view would keep the whole batch in memory."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return like(value, list(map(_copy, value))) if isinstance(value, tuple | list) else value


def _is_text(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, str | bytes) for item in items)


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves(value))


def is_batch(value: Any, count: int) -> bool:
    """Whether every tensor and list of text in `value` has `count` rows."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and len(value) == count
    if isinstance(value, Mapping):
        return all(is_batch(item, count) for item in value.values())
    if isinstance(value, tuple | list):
        if _is_text(value):
            return len(value) == count
        return bool(value) and all(is_batch(item, count) for item in value)
    return False
