"""Assembling the next batch while the model works on this one."""

import ctypes
import functools
import queue
import threading
from collections.abc import Callable, Iterable

import torch

from ..._core.interrupts import unpin
from ...errors import DeviceError

Batch = dict[str, torch.Tensor]

_NON_BLOCKING = 1
_HIGH_PRIORITY = -1


class BatchPrefetcher:
    """A thread that keeps one batch ready. An error waits its turn, as a batch would."""

    def __init__(
        self, assemble: Callable[[], Batch], turns: Iterable[object], device: torch.device
    ) -> None:
        self._stream = _side_stream(device) if device.type == "cuda" else None
        self._ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(assemble, turns), name="dali-lifecycle batches", daemon=True
        )
        self._thread.start()

    def take(self) -> Batch:
        batch = self._ready.get()
        if isinstance(batch, BaseException):
            raise batch
        if self._stream is not None:
            stream = torch.cuda.current_stream(self._stream.device)
            for tensor in batch.values():
                # Otherwise a later batch could take its memory while the model still reads it.
                tensor.record_stream(stream)
        self._go_on.put(True)
        return batch

    def close(self) -> None:
        self._go_on.put(False)
        self._thread.join()
        while not self._ready.empty():
            self._ready.get()

    def _run(self, assemble: Callable[[], Batch], turns: Iterable[object]) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            for _ in turns:
                self._ready.put(self._finished(assemble()))
                if not self._go_on.get():
                    return
        except BaseException as error:
            unpin(error)
            self._ready.put(error)

    def _finished(self, batch: Batch) -> Batch:
        if self._stream is not None:
            copied = torch.cuda.Event(blocking=True)
            copied.record(self._stream)
            copied.synchronize()
        return batch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since torch caches memory by stream.

    It is the driver's own: asking torch for one makes a whole pool of streams, which stays.
    """
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # The driver needs a current context.
        create = ctypes.CDLL("libcuda.so.1").cuStreamCreateWithPriority
        if status := create(ctypes.byref(handle), _NON_BLOCKING, _HIGH_PRIORITY):
            raise DeviceError(
                f"The driver could not make a stream on {device} (CUDA error {status}). Check "
                "the card's free memory, and run `dali-lifecycle doctor`."
            )
    return torch.cuda.ExternalStream(handle.value, device)
