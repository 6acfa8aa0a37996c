"""Replacing a trainer's attributes for a while, where it offers no hook."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def patched(target: object, **attributes: Any) -> Iterator[None]:
    """Give `target` these attributes during the block, and afterwards what it had before."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            if name in vars(target):
                undo.callback(setattr, target, name, getattr(target, name))
            else:
                undo.callback(delattr, target, name)
            setattr(target, name, value)
        yield
