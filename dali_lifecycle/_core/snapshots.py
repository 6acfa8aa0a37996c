"""What a training step changes before its optimiser runs: random generators and buffers.

A checkpoint taken in mid-step resumes with that step again, so it needs these as they were when
the step began. Everything here is data that `torch.load(weights_only=True)` accepts.
"""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Generators = dict[str, Any]
Buffers = dict[str, torch.Tensor]

MOST_BUFFER_BYTES = 256 * 2**20
"""Some quantised models keep their frozen weights as buffers, which are too large to copy."""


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


def copy_buffers(model: torch.nn.Module) -> Buffers:
    """Copies of the buffers, such as batch norm's statistics, smallest first up to the limit."""
    # Subclasses are left out, since they are sharded over ranks or not yet initialised.
    buffers = [(name, b) for name, b in model.named_buffers() if type(b) is torch.Tensor]
    copies, total = {}, 0
    for name, buffer in sorted(buffers, key=lambda item: item[1].numel()):
        total += buffer.numel() * buffer.element_size()
        if total > MOST_BUFFER_BYTES:
            break
        copies[name] = buffer.detach().clone()
    return copies


def changed_buffers(model: torch.nn.Module, copies: Mapping[str, torch.Tensor]) -> Buffers:
    """Those of `copies` that differ from the model's present buffers, on the CPU."""
    return {
        name: copies[name].cpu()
        for name, buffer in model.named_buffers()
        if name in copies and not torch.equal(copies[name].to(buffer.device), buffer)
    }


def swap_buffers(model: torch.nn.Module, values: Mapping[str, torch.Tensor]) -> Buffers:
    """Give the model's buffers these values, and return what they held."""
    held = {}
    for name, buffer in model.named_buffers():
        if name in values:
            held[name], buffer.data = buffer.data, values[name].to(buffer.device)
    return held


@contextmanager
def turned_back(
    model: torch.nn.Module, device: torch.device, generators: Generators, buffers: Buffers
) -> Iterator[None]:
    """Have earlier generators and buffers in place for the length of a block."""
    present = read_generators(device)
    held = swap_buffers(model, buffers)
    set_generators(generators, device)
    try:
        yield
    finally:
        swap_buffers(model, held)
        set_generators(present, device)
