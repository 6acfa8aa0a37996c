"""Looking into the items of a `ClipSource`, for their videos and for a digest of their order."""

import dataclasses
import hashlib
import inspect
import itertools
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from datetime import date, timedelta
from enum import Enum
from numbers import Integral, Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from ..index.video import Video
from ..index.videoset import VideoSet
from .plans import digest_of

_LISTED = (VideoSet, list, tuple, np.ndarray)
_NAMES: Any = str | Video | PurePath
_VALUES: Any = Number | np.bool_ | range | slice | Enum | date | timedelta | torch.Tensor | None
_PLAIN, _NESTED = {str, int, float}, {tuple, list, dict}
"""Most values have just these types. Asking about all others takes seconds for a million items."""
_MOST_DEPTH = 3
_MOST_VALUES_A_FIELD = 16
_ROWS_COMPARED = 1024


def fingerprint_of(items: Sequence[Any]) -> str:
    if isinstance(items, range):
        return repr(items)
    known = _listed(items)
    # States of version 2 hold the first digest alone, so it must stay as it is.
    names = digest_of(list(_instances(known, _NAMES | int | Integral)))
    of_floats = isinstance(items, torch.Tensor) and items.is_floating_point()
    return names + _digest_of_values(list(items) if of_floats else known)


def fingerprint_of_lists(dataset: Any, depth: int = _MOST_DEPTH) -> str:
    """Of the names in those attributes of a data set that have an entry for each sample."""
    count, digests = len(dataset) if isinstance(dataset, Sized) else 0, list[str]()
    for name in (name for name in dir(dataset) if not name.startswith("__")):
        value: Any = inspect.getattr_static(dataset, name, None)
        is_table = hasattr(type(value), "iloc") or (
            isinstance(value, _LISTED) and np.iterable(value)
        )
        if is_table and len(value) == count:
            rows, step = getattr(value, "iloc", value), 1 + count // _ROWS_COMPARED
            names = (_names_in(rows[n]) for n in range(0, count, step))
            digests += map(digest_of, itertools.zip_longest(*names, fillvalue=""))
        for part in value[:_ROWS_COMPARED] if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Dataset) and depth:  # As in a Subset or a ConcatDataset.
                digests += filter(None, [fingerprint_of_lists(part, depth - 1)])
    return digest_of(digests) if digests else ""


def _names_in(row: Any) -> list[Any]:
    values = itertools.islice(_values_in(row, 1), _MOST_VALUES_A_FIELD)
    return [value for value in values if isinstance(value, _NAMES)]


def videos_in(items: Sequence[Any]) -> Sequence[Video]:
    return items if isinstance(items, VideoSet) else list(_instances(_listed(items), Video))


def _listed(items: Any) -> Any:
    """The items, if they are cheap to list. A sequence that may compute them gives none.

    A `Subset` of such a sequence gives its indices.
    """
    if isinstance(items, Subset):
        whole, picked = _listed(items.dataset), [int(index) for index in items.indices]
        return [whole[index] for index in picked] if len(whole) else picked
    if isinstance(items, torch.Tensor):
        return items.tolist() if items.ndim <= 2 and not items.is_floating_point() else ()
    return items if isinstance(items, _LISTED) else ()


def _digest_of_values(items: Any) -> str:
    """A digest of the items' plain values. Names are left out, since their folder may move."""
    digest = hashlib.blake2b(digest_size=8)
    for value in _values_in(items, _MOST_DEPTH):
        if type(value) not in _PLAIN and isinstance(value, torch.Tensor):
            value = _first_values(value)
        digest.update(b"\0" if isinstance(value, _NAMES) else f"{value!s}\0".encode())
    return digest.hexdigest()


def _first_values(tensor: torch.Tensor) -> list[Any]:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return tensor.flatten()[:8].tolist() if is_dense else []


def _values_in(value: Any, depth: int) -> Iterator[Any]:
    """The plain values in an item. A dataclass may refer to all items, so it is cut short."""
    is_nested = type(value) in _NESTED
    if not is_nested and isinstance(value, (_NAMES, _VALUES)):
        yield value
    elif is_nested or (isinstance(value, (*_LISTED, deque, dict)) and np.iterable(value)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from (part,) if type(part) in _PLAIN else _values_in(part, depth)
    elif dataclasses.is_dataclass(value) and depth:
        for field in dataclasses.fields(value):
            inside = _values_in(getattr(value, field.name, None), depth - 1)
            yield from itertools.islice(inside, _MOST_VALUES_A_FIELD)
    elif hasattr(type(value), "tolist") and hasattr(value, "ndim"):  # Such as a pandas row.
        yield from _values_in(value.tolist(), depth)


def _instances(value: Any, kind: Any) -> Iterator[Any]:
    """Every instance of `kind` in nested lists, dicts and dataclasses."""
    is_nested = type(value) in _NESTED
    if not is_nested and isinstance(value, kind):
        yield value
    elif is_nested or (isinstance(value, (*_LISTED, dict)) and np.iterable(value)):
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) not in _PLAIN:
                yield from _instances(part, kind)
            elif isinstance(part, kind):
                yield part
    elif dataclasses.is_dataclass(value):
        # No deeper, since an object may refer to the whole collection, or to itself.
        parts = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        yield from (part for part in parts if isinstance(part, kind))
