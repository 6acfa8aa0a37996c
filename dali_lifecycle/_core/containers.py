"""Walking and rebuilding the containers that users' batches are made of."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


def like(model: Sequence[Any], values: list[Any]) -> Any:
    """`values` as the same type of list, tuple or named tuple as `model`."""
    kind: Any = type(model)
    return kind(*values) if hasattr(model, "_fields") else kind(values)


def leaves(value: Any) -> Iterator[Any]:
    """What nested lists, tuples and dicts hold."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """New nested lists, tuples and dicts of the same types, with `function` of what they hold."""
    if isinstance(value, list | tuple):
        return like(value, [map_leaves(function, part) for part in value])
    if not isinstance(value, Mapping):
        return function(value)
    result = copy.copy(value) if isinstance(value, dict | UserDict) else {}
    for key, part in value.items():
        result[key] = map_leaves(function, part)
    return result
