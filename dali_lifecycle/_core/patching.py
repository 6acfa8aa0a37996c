"""Checking and replacing the private attributes of other libraries, where they offer no hook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..errors import PipelineError

_TESTED = {
    "nvidia.dali": ("DALI", "2.4"),
    "lightning": ("Lightning", "2.6"),
    "pytorch_lightning": ("Lightning", "2.6"),
    "transformers": ("transformers", "5.27"),
    "accelerate": ("Accelerate", "1.16"),
    "torch": ("torch", "2.13"),
}


def require(owner: Any, *names: str, has: Callable[[Any, str], bool] = hasattr) -> None:
    """Refuse a library that has renamed one of these, since to set or override it does nothing."""
    if missing := [name for name in names if not has(owner, name)]:
        kinds = getattr(owner, "__mro__", type(owner).__mro__)[::-1]
        homes = [*(kind.__module__ for kind in kinds), getattr(owner, "__name__", "")]
        module = next(it for home in homes for it in _TESTED if home.startswith(it))
        library, tested = _TESTED[module]
        raise PipelineError(
            f"{library} {sys.modules[module].__version__} lacks the private {', '.join(missing)} "
            f"that dali-lifecycle relies on. Upgrade dali-lifecycle, or install {library} "
            f"{tested}, with which this release was tested."
        )


@contextmanager
def patched(target: object, **attributes: Any) -> Iterator[None]:
    """Give `target` these attributes during the block, and afterwards what it had before."""
    require(target, *attributes)
    with ExitStack() as undo:
        for name, value in attributes.items():
            if name in vars(target):
                undo.callback(setattr, target, name, getattr(target, name))
            else:
                undo.callback(delattr, target, name)
            setattr(target, name, value)
        yield
