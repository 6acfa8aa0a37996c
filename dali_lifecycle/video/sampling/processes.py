"""The forked processes of `num_workers`. To a data set they look like a `DataLoader`'s workers.

A `DataLoader` cannot serve itself: it reports a death from a signal handler, at any line of the
training loop, and cannot tell on which item a worker died or hangs.
"""

import ctypes
import gc
import io
import itertools
import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils import worker as torch_worker

from ..._core.patching import require
from ...errors import ConfigurationError
from ..workers import POLL_SECONDS, check_cancelled
from .plans import Draw

LEAST_SHARED_BYTES = 2**16
"""A smaller tensor or array goes through the pipe."""


class WorkerLost(Exception):
    """Its arguments are the draw on which the worker was, and what became of it."""


class Worker:
    """It calls `sample` for each draw of a batch, and `join` with the draws and their samples."""

    def __init__(
        self,
        sample: Callable[[int, Draw], Any],
        join: Callable[[Sequence[Draw], list[Any]], Any],
        info: torch_worker.WorkerInfo,
    ) -> None:
        require(torch_worker, "_worker_info")
        self._sample, self._join = sample, join
        self._batches: deque[Sequence[Draw]] = deque()
        self._place = memoryview(mmap.mmap(-1, 8)).cast("q")
        """Both processes see it: the place of the sample that was begun last."""
        forking = multiprocessing.get_context("fork")
        self._pipe, theirs = forking.Pipe()
        self._process = forking.Process(
            target=self._serve, args=(theirs, info, os.getpid()), daemon=True
        )
        with theirs:
            self._process.start()
        assert self._process.pid
        self._group = self._process.pid

    def submit(self, epoch: int, draws: Sequence[Draw]) -> None:
        self._batches.append(draws)
        with suppress(OSError):  # `result` reports a death, once the batches before it are taken.
            self._pipe.send((epoch, draws))

    def result(self, timeout: float) -> Any:
        """Of the oldest batch. Polls are counted, so a suspended process does not seem to hang."""
        draws, place, polls = self._batches.popleft(), -1, 0
        try:
            while not self._pipe.poll(POLL_SECONDS):
                check_cancelled()
                if not self._process.is_alive() and not self._pipe.poll():
                    raise EOFError
                polls = polls + 1 if place == self._place[0] else 1
                place = self._place[0]
                if polls * POLL_SECONDS > timeout:
                    fate = f"hung for {timeout:g} s (if it is only slow, raise timeout=)"
                    raise WorkerLost(self._current(draws), fate)
            pickled, buffers = _receive(self._pipe)
        except (EOFError, ConnectionError):
            self._process.join(1)
            code = self._process.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise WorkerLost(self._current(draws), f"died ({how})") from None
        try:
            result, causes = pickle.loads(pickled, buffers=buffers)
        except Exception as error:
            raise _unsendable(draws, error) from error
        if not causes:
            return result
        for effect, cause in itertools.pairwise([result, *causes]):
            effect.__cause__ = cause
        raise result

    def kill(self) -> None:
        self._process.kill()
        with suppress(OSError):  # The group has whatever the data set has started.
            os.killpg(self._group, signal.SIGKILL)

    def close(self) -> None:
        """After `kill`."""
        self._pipe.close()
        self._process.join()
        self._process.close()

    def _current(self, draws: Sequence[Draw]) -> Draw:
        return next((draw for draw in draws if draw.place == self._place[0]), draws[0])

    def _serve(self, pipe: Connection, info: torch_worker.WorkerInfo, parent: int) -> None:
        gc.freeze()  # The parent's garbage may hold GPU memory, which cannot be freed from here.
        os.setpgid(0, 0)
        multiprocessing.current_process().daemon = False  # Or it could start no process itself.
        for number in signal.valid_signals() - {signal.SIGALRM}:  # An alarm is the sample's own.
            if callable(signal.getsignal(number)):  # Such as one that saves a checkpoint.
                # SIG_IGN would pass to the programs that a sample runs, and hide their status.
                signal.signal(number, lambda *_: None)
        for number in (signal.SIGTTIN, signal.SIGTTOU):  # Or using the terminal would stop it.
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        torch.set_num_threads(1)
        torch_worker._worker_info = info  # noqa: SLF001
        tasks: queue.SimpleQueue[tuple[int, Sequence[Draw]]] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(pipe, tasks, parent), daemon=True).start()
        while True:
            epoch, draws = tasks.get()
            try:
                self._answer(pipe, epoch, draws)
            except Exception as error:
                _send(pipe, (error, _causes(error)))

    def _answer(self, pipe: Connection, epoch: int, draws: Sequence[Draw]) -> None:
        samples = []
        for draw in draws:
            self._place[0] = draw.place
            samples.append(self._sample(epoch, draw))
        batch = self._join(draws, samples)
        try:
            _send(pipe, (batch, []))
        except Exception as error:
            raise _unsendable(draws, error) from error


def _unsendable(draws: Sequence[Draw], error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"A worker cannot send the samples of the items {[draw.item for draw in draws]}: {error}. "
        "Return only what can be pickled, or pass num_workers=0."
    )


def _listen(pipe: Connection, tasks: "queue.SimpleQueue[Any]", parent: int) -> None:
    """So the parent never waits to send, and a worker ends with its parent even if it hangs."""
    with suppress(EOFError, OSError):
        while os.getppid() == parent:
            if pipe.poll(1):
                tasks.put(pipe.recv())
    os.killpg(os.getpid(), signal.SIGKILL)


def _causes(error: Exception) -> list[BaseException]:
    """A pickle has neither an error's cause nor its traceback."""
    cause = error.__cause__ or error
    where = RuntimeError(f"In the worker:\n{''.join(traceback.format_exception(cause))}")
    with suppress(Exception):
        return [pickle.loads(pickle.dumps(cause)), where]
    return [where]


class _Pickler(pickle.Pickler):
    """Tensors go as arrays, whose bytes pickle can leave out.

    torch's own way opens a connection for each tensor, and needs room in /dev/shm.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
            return NotImplemented
        return _tensor, (bytes_of(value), value.dtype, tuple(value.shape))


def bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy()


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def _memory_file() -> int:
    """A Python that was built against an old glibc lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"batch", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _send(pipe: Connection, value: Any) -> None:
    spans: list[tuple[int, int]] = []
    with open(_memory_file(), "wb") as shared, io.BytesIO() as pickled:

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LEAST_SHARED_BYTES:
                return True
            start = shared.seek(-shared.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            spans.append((start, start + shared.write(buffer.raw())))
            return False

        _Pickler(pickled, 5, buffer_callback=stays_inside).dump(value)
        shared.flush()
        pipe.send((pickled.getvalue(), spans))
        if spans:
            send_handle(pipe, shared.fileno(), os.getppid())


def _receive(pipe: Connection) -> tuple[bytes, list[NDArray[np.uint8]]]:
    pickled, spans = pipe.recv()
    if not spans:
        return pickled, []
    with open(recv_handle(pipe), "rb") as shared:
        # Unlike Python's mmap, this keeps no descriptor for as long as the batch lives.
        path, size = f"/proc/self/fd/{shared.fileno()}", spans[-1][1]
        data = torch.from_file(path, False, size, dtype=torch.uint8, device="cpu").numpy()
    return pickled, [data[start:end] for start, end in spans]
