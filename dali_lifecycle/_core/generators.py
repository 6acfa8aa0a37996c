"""The states of the global random generators, as data that `weights_only=True` can load."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .seeds import derive

Generators = dict[str, Any]


def read_generators(device: torch.device) -> Generators:
    """The global generators of Python, NumPy and torch, and that of `device`."""
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    return {
        "seed": torch.initial_seed(),
        "python": random.getstate(),
        "numpy": numpy,
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_generators(saved: Generators, device: torch.device) -> None:
    """Put back what `read_generators` returned."""
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"].cpu())
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"].cpu(), device)


def seed_generators(*parts: int) -> None:
    """Each gets a seed of its own, or they would draw alike."""
    random.seed(derive("python", *parts))
    np.random.seed(derive("numpy", *parts))
    for generator in _torch_generators():
        generator.manual_seed(derive("torch", *parts))


@contextmanager
def generators_kept() -> Iterator[None]:
    """After the block, those that `seed_generators` seeds are as they were before."""
    python, numpy = random.getstate(), np.random.get_state(False)
    states = [(generator, generator.get_state()) for generator in _torch_generators()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


def _torch_generators() -> list[torch.Generator]:
    """Those of the GPUs exist once CUDA has started, and cannot be used after a fork."""
    of_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *of_gpus]


def drawn_from(before: Generators, after: Generators) -> list[str]:
    """The libraries whose generators differ between two results of `read_generators`."""
    moved = {
        "random": before["python"] != after["python"],
        "np.random": before["numpy"] != after["numpy"],
        "torch": any(
            before[key] is not None and not torch.equal(before[key], after[key])
            for key in ("torch", "cuda")
        ),
    }
    return [library for library, has_moved in moved.items() if has_moved]
