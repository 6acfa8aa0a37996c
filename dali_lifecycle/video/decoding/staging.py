"""The device memory in which decoded frames wait for DALI."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..planning.requests import DecodeRequest
from .frames import FrameFormat


class Cancelled(Exception):
    """The stream is closing, or has given this worker up."""


@dataclass(eq=False)
class DecodedFrames:
    """Frames of one request, one after the other in a slot of the staging area."""

    request: DecodeRequest
    format: FrameFormat
    memory: torch.Tensor
    numbers: list[int] = field(default_factory=list)


class Staging:
    """Equal slots in one allocation, of a known size. It is made on the current stream."""

    def __init__(self, device: torch.device, slots: int, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self._free: list[torch.Tensor] = list(
            torch.empty((slots, slot_bytes), dtype=torch.uint8, device=device)
        )
        self._changed = threading.Condition(threading.Lock())
        self._device = device

    @property
    def is_full(self) -> bool:
        return not self._free

    def capacity(self, form: FrameFormat) -> int:
        """The frames in a slot."""
        return max(1, self.slot_bytes // form.nbytes)

    def take(self, form: FrameFormat, check_stop: Callable[[], None]) -> torch.Tensor:
        """Wait for a slot. A worker asks only while it holds none, so the wait always ends."""
        with self._changed:
            while not self._free:
                check_stop()
                self._changed.wait()
            slot = self._free.pop()
        if form.nbytes > len(slot):
            # A `ClipSource` may bring a larger video than the slots were planned for.
            slot = torch.empty(form.nbytes, dtype=torch.uint8, device=self._device)
            if slot.is_cuda:
                torch.cuda.current_stream().synchronize()
        return slot

    def give_back(self, slots: list[torch.Tensor]) -> None:
        with self._changed:
            self._free += slots
            self._changed.notify(len(slots))

    def wake_all(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self._free.clear()
