"""Glue for Accelerate. Call `prepare(accelerator, loader)` where a `DataLoader` was prepared."""

from importlib.util import find_spec

if not find_spec("accelerate"):
    raise ImportError("dali_lifecycle.accelerate needs its trainer: pip install accelerate")

from ._prepare import prepare

__all__ = ["prepare"]
