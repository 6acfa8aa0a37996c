"""The memory figures of one session."""

import time

import torch

from . import nvml

SAMPLE_SECONDS = 0.5
EAGER_SAMPLES = 4
"""Queues fill, and a model allocates its activations, during the first batches."""


class Meter:
    """Samples NVML between batches, rarely enough to cost nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._card = nvml.card_id(device) if device.type == "cuda" else None
        self._start = self._highest = self._before_teardown = self._used()
        self._torch_before_teardown = 0
        self._batches = self._most_reserved = 0
        self._next_look = 0.0
        self.freed: int | None = None
        self.freed_outside_torch = 0

    @property
    def peak(self) -> int | None:
        if self._start is None or self._highest is None:
            return None
        return self._highest - self._start

    def sample_if_due(self) -> None:
        """NVML takes milliseconds, so a settled pipeline asks it only when torch has grown."""
        if self._card is None:
            return
        self._batches += 1
        if self._batches <= EAGER_SAMPLES or time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + SAMPLE_SECONDS
            reserved = torch.cuda.memory_reserved(self._device)
            if self._batches <= EAGER_SAMPLES or reserved > self._most_reserved:
                self._sample()
            self._most_reserved = max(reserved, self._most_reserved)

    def begin_teardown(self) -> None:
        self._before_teardown = self._sample()
        if self._before_teardown is not None:
            self._torch_before_teardown = torch.cuda.memory_reserved(self._device)

    def end_teardown(self) -> None:
        after = self._used()
        if after is not None and self._before_teardown is not None:
            self.freed = max(0, self._before_teardown - after)
            by_torch = self._torch_before_teardown - torch.cuda.memory_reserved(self._device)
            self.freed_outside_torch = max(0, self.freed - by_torch)

    def _sample(self) -> int | None:
        used = self._used()
        if used is not None:
            self._highest = max(used, self._highest or 0)
        return used

    def _used(self) -> int | None:
        return None if self._card is None else nvml.used_bytes(self._card)
