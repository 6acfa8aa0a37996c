"""Base classes that both `lightning` and `pytorch_lightning` accept."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["CallbackBase", "DataModuleBase"]


def _base(name: str) -> type:
    """Each package accepts only its own classes, and either may be imported after this module."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    bases = [getattr(import_module(path), name) for top, path in packages.items() if find_spec(top)]
    if not bases:
        raise ImportError("dali_lifecycle.lightning needs Lightning: pip install lightning")
    return type(name, tuple(bases), {"__module__": __name__})


if TYPE_CHECKING:
    from lightning.pytorch import Callback as CallbackBase
    from lightning.pytorch import LightningDataModule as DataModuleBase
else:
    CallbackBase, DataModuleBase = _base("Callback"), _base("LightningDataModule")
