"""Streams and copies of the CUDA driver, for memory that torch does not own."""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import Protocol

import torch

from ...errors import DeviceError, OutOfMemoryError

_NON_BLOCKING = 1
_HIGH_PRIORITY = -1
_OUT_OF_MEMORY = 2
_WITHOUT_TIMING = 2
_IN_STREAM_ORDER = (ctypes.c_int * 6)(1)
"""A `CUmemcpyAttributes` without hints."""
_FROM_THE_FIRST = (ctypes.c_size_t * 1)(0)

_side_copiers: dict[torch.device, "Copier"] = {}


class Copier(Protocol):
    """Copies bytes between addresses, in order."""

    handle: int
    context: int

    def copy(self, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> None:
        """Within the device, in any order among themselves."""

    def upload(self, target: int, source: int, size: int) -> None:
        """From host memory, which is free for other use on return."""

    def hand_on(self) -> None:
        """Have the stream on which batches are assembled wait for the copies so far."""

    def synchronize(self) -> None: ...

    def close(self) -> None: ...


def new_copier(device: torch.device) -> Copier:
    return CudaStream(device) if device.type == "cuda" else _HostCopier()


class _HostCopier:
    handle = context = 0

    def copy(self, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> None:
        for copy in zip(targets, sources, sizes, strict=True):
            self.upload(*copy)

    def upload(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def synchronize(self) -> None:
        pass

    close = hand_on = synchronize


@functools.cache
def _driver(keeps_gil: bool = False) -> ctypes.CDLL:
    library = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1")
    library.cuMemcpyAsync.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t, ctypes.c_void_p]
    library.cuStreamSynchronize.argtypes = library.cuStreamDestroy_v2.argtypes = [ctypes.c_void_p]
    if hasattr(library, "cuMemcpyBatchAsync"):  # From driver 570 on.
        library.cuMemcpyBatchAsync.argtypes = [ctypes.c_void_p] * 9
    return library


class CudaStream:
    """The driver's own, because asking torch for one makes a whole pool of streams, which stays."""

    def __init__(self, device: torch.device, keeps_gil: bool = False) -> None:
        self._device = device
        self._copy_all = getattr(_driver(keeps_gil), "cuMemcpyBatchAsync", None)
        self._copied = ctypes.c_void_p()
        handle, context = ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.device(device):
            use_device(device)
            create = _driver().cuStreamCreateWithPriority
            self._check(create(ctypes.byref(handle), _NON_BLOCKING, _HIGH_PRIORITY))
            self._check(_driver().cuCtxGetCurrent(ctypes.byref(context)))
            self._check(_driver().cuEventCreate(ctypes.byref(self._copied), _WITHOUT_TIMING))
        self.handle, self.context = handle.value or 0, context.value or 0

    def copy(self, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> None:
        """Each call waits for the driver's lock, so there is only one where the driver allows."""
        if self._copy_all is None:
            for copy in zip(targets, sources, sizes, strict=True):
                self._check(_driver(keeps_gil=True).cuMemcpyAsync(*copy, self.handle))
            return
        columns, count = array.array("Q", [*targets, *sources, *sizes, 0]), len(sizes)
        at, step = columns.buffer_info()[0], 8 * count
        attributes, failed = (_IN_STREAM_ORDER, _FROM_THE_FIRST, 1), at + 3 * step
        self._check(
            self._copy_all(at, at + step, at + 2 * step, count, *attributes, failed, self.handle)
        )

    def upload(self, target: int, source: int, size: int) -> None:
        # Not as a batch: that gives wrong bytes or crashes once the source is reused or freed,
        # even if the driver is told to read it during the call.
        self._check(_driver().cuMemcpyAsync(target, source, size, self.handle))

    def hand_on(self) -> None:
        driver, waiting = _driver(keeps_gil=True), side_copier(self._device).handle
        self._check(driver.cuEventRecord(self._copied, ctypes.c_void_p(self.handle)))
        self._check(driver.cuStreamWaitEvent(ctypes.c_void_p(waiting), self._copied, 0))

    def synchronize(self) -> None:
        self._check(_driver().cuStreamSynchronize(self.handle))

    def close(self) -> None:
        if self.handle:
            _driver().cuStreamSynchronize(self.handle)
            _driver().cuStreamDestroy_v2(self.handle)
            _driver().cuEventDestroy_v2(self._copied)
            self.handle = 0

    def _check(self, status: int) -> None:
        if status:
            raise (OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError)(
                f"The driver of {self._device} reported CUDA error {status}. Check the card's free "
                "memory, and run `dali-lifecycle doctor`."
            )


def use_device(device: torch.device) -> None:
    """Make a device's context this thread's, as calls to the driver need."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        ordinal, context = ctypes.c_int(), ctypes.c_void_p()
        torch.cuda.current_stream(device)
        _driver().cuDeviceGet(ctypes.byref(ordinal), device.index)
        # Other ways to make it current could disturb the capture of a CUDA graph.
        _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
        _driver().cuCtxSetCurrent(context)


def side_copier(device: torch.device) -> Copier:
    """Batches are assembled on its stream: one for good, since torch caches memory by stream."""
    if device not in _side_copiers:
        made = CudaStream(device, keeps_gil=True) if device.type == "cuda" else _HostCopier()
        if _side_copiers.setdefault(device, made) is not made:
            made.close()
    return _side_copiers[device]
