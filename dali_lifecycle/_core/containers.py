"""Rebuilding the containers that users' batches are made of."""

from collections.abc import Sequence
from typing import Any


def like(model: Sequence[Any], values: list[Any]) -> Any:
    """`values` as the same type of list, tuple or named tuple as `model`."""
    kind: Any = type(model)
    return kind(*values) if hasattr(model, "_fields") else kind(values)
