"""Glue for `transformers.Trainer`. Pass loaders where it expects data sets."""

from importlib.util import find_spec

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ImportError(
        "dali_lifecycle.transformers needs its trainer: pip install transformers accelerate"
    )

from ._trainer import LifecycleTrainer, LifecycleTrainerMixin

__all__ = ["LifecycleTrainer", "LifecycleTrainerMixin"]
