"""The memory figures of one session."""

import time

import torch

from . import nvml

SAMPLE_SECONDS = 0.5
EAGER_SAMPLES = 4
"""This many first batches are all sampled, since queues and activations grow during them."""


class Meter:
    """Samples NVML between batches, rarely enough to cost nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._card = nvml.card_id(device) if self._on_gpu else None
        self._start = self._highest = self._before_teardown = self._used()
        self._torch_before_teardown = self._free_before_teardown = 0
        self._batches = self._most_reserved = 0
        self._next_look = 0.0
        self.freed: int | None = None
        self.freed_outside_torch = 0
        """What the pipelines held. Without NVML, it comes from CUDA's figure for the whole card."""

    @property
    def peak(self) -> int | None:
        if self._start is None or self._highest is None:
            return None
        return self._highest - self._start

    def sample_if_due(self) -> None:
        """NVML takes milliseconds, so after the first batches, ask it only if torch grew."""
        if self._start is None:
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
        if self._on_gpu:
            self._torch_before_teardown = torch.cuda.memory_reserved(self._device)
            if self._before_teardown is None:
                self._free_before_teardown = torch.cuda.mem_get_info(self._device)[0]

    def end_teardown(self) -> None:
        if not self._on_gpu:
            return
        if self._before_teardown is None:
            freed = torch.cuda.mem_get_info(self._device)[0] - self._free_before_teardown
        elif (after := self._used()) is not None:
            freed = self.freed = max(0, self._before_teardown - after)
        else:
            return
        by_torch = self._torch_before_teardown - torch.cuda.memory_reserved(self._device)
        self.freed_outside_torch = max(0, freed - by_torch)

    def _sample(self) -> int | None:
        used = self._used()
        if used is not None:
            self._highest = max(used, self._highest or 0)
        return used

    def _used(self) -> int | None:
        return nvml.used_bytes(self._card) if self._on_gpu else None
