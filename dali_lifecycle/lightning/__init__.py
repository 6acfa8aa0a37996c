"""Glue for Lightning, under either of its names: `lightning` and `pytorch_lightning`."""

from ._hooks import LifecycleCallback, LifecycleDataModule

__all__ = ["LifecycleCallback", "LifecycleDataModule"]
