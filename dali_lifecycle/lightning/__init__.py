"""Glue for Lightning, under either of its names: `lightning` and `pytorch_lightning`."""

from ._callback import LifecycleCallback
from ._datamodule import LifecycleDataModule

__all__ = ["LifecycleCallback", "LifecycleDataModule"]
