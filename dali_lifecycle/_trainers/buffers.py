"""Copies of a model's buffers, such as batch norm's statistics, from the start of a step.

A checkpoint that is saved in mid-step resumes with that step again, so it needs the buffers as they
were before the forward pass changed them.
"""

from collections import defaultdict
from typing import Any

import torch

Buffers = dict[str, torch.Tensor]
StackedBuffers = dict[tuple[str, ...], torch.Tensor]
"""Buffers of one shape and type, stacked. One copy of many costs far less than a copy of each."""

SMALL_BYTES = 2**16
"""A buffer up to this size is copied at every step."""
MAX_BYTES = 256 * 2**20
"""The limit for the larger ones together. Quantised models may keep all weights as buffers."""
CHECK_EVERY = 500


class BufferCopier:
    """Copies the small buffers, and those large ones that training has been seen to change.

    Most large buffers are constant, like masks and frozen weights. They are copied only in the
    first step and every `CHECK_EVERY` steps, to see whether that step changes them.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._changing: set[str] = set()
        self._to_check: Buffers = {}
        self._owners: list[tuple[str, torch.nn.Module, str]] = []
        """Each buffer's full name, its module, and its name there."""

    @torch.no_grad()
    def copy(self, model: torch.nn.Module) -> StackedBuffers:
        """Call this at the start of each step."""
        if self._to_check:
            self._changing.update(changed_buffers(model, self._to_check))
            self._to_check = {}
        checks = self._steps % CHECK_EVERY == 0
        # Walking the model is slow. It is repeated after a check, for buffers that a step creates.
        if self._steps % CHECK_EVERY <= 1:
            self._owners = [
                (name, model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
                for name, _ in model.named_buffers()
            ]
        self._steps += 1
        small: defaultdict[Any, Buffers] = defaultdict(dict)
        large = []
        for name, module, attribute in self._owners:
            buffer: Any = getattr(module, attribute, None)
            if not _is_plain(buffer):
                continue
            if buffer.nbytes <= SMALL_BYTES:
                small[buffer.shape, buffer.dtype, buffer.device][name] = buffer
            elif checks or name in self._changing:
                large.append((name, buffer))
        copies = {tuple(group): torch.stack(list(group.values())) for group in small.values()}
        room = MAX_BYTES
        for name, buffer in sorted(large, key=lambda item: item[1].nbytes):
            if (room := room - buffer.nbytes) < 0:
                break
            copy = buffer.clone()
            copies[name,] = copy[None]
            if name not in self._changing:
                self._to_check[name] = copy
        return copies


def _is_plain(buffer: Any) -> bool:
    """Subclasses are sharded over ranks or not yet initialised. The rest cannot be compared."""
    dense = type(buffer) is torch.Tensor and buffer.layout is torch.strided
    return dense and not (buffer.is_meta or buffer.is_quantized)


def unstacked(copies: StackedBuffers) -> Buffers:
    """Each buffer in memory of its own, since a checkpoint would save all that a view shares."""
    return {
        name: row.clone()
        for names, stack in copies.items()
        for name, row in zip(names, stack, strict=True)
    }


def changed_buffers(model: torch.nn.Module, copies: Buffers) -> Buffers:
    """Those of `copies` that differ from the model's present buffers, on the CPU."""
    return {
        name: copies[name].cpu()
        for name, buffer in model.named_buffers()
        if name in copies and not torch.equal(copies[name].to(buffer.device), buffer)
    }


def swap_buffers(model: torch.nn.Module, values: Buffers) -> Buffers:
    """Give the model's buffers these values, and return what they held."""
    held = {}
    for name, buffer in model.named_buffers():
        if name in values:
            held[name], buffer.data = buffer.data, values[name].to(buffer.device)
    return held
