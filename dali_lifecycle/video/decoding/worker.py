"""A lane: one thread that decodes its reads in order, a little ahead of the consumer."""

import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Protocol

import torch

from ..._core.interrupts import unpin
from ..planning.reads import DecodeRequest
from .results import DecodedFrames


class Decoder(Protocol):
    def decode(self, reads: Sequence[DecodeRequest]) -> Generator[DecodedFrames, None, None]: ...

    def close(self) -> None: ...


class Stalled(Exception):
    """The decoder did not deliver in time."""


class DecodeWorker:
    """Up to `depth` pieces are out at once. The consumer gives each back when it has copied it.

    A hardware decoder's piece is its own buffer, so its depth is one.
    """

    def __init__(self, decoder: Decoder, depth: int, delay: float = 0) -> None:
        self.decoder = decoder
        self.pending: deque[DecodeRequest] = deque()
        """Submitted, and not yet taken."""
        self._depth = depth
        self._delay = delay
        self._stopping = threading.Event()
        self._out: deque[DecodedFrames] = deque()
        self._work: queue.SimpleQueue[Sequence[DecodeRequest] | None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[DecodedFrames | BaseException] = queue.SimpleQueue()
        self._returned: queue.SimpleQueue[torch.cuda.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="dali-lifecycle lane", daemon=True)
        self._thread.start()

    def submit(self, reads: Sequence[DecodeRequest]) -> None:
        self.pending.extend(reads)
        self._work.put(reads)

    @property
    def is_ready(self) -> bool:
        return not self._ready.empty()

    def take(self, patience: float | None) -> DecodedFrames:
        try:
            result = self._ready.get(timeout=patience)
        except queue.Empty:
            raise Stalled from None
        if isinstance(result, BaseException):
            raise result
        self.pending.popleft()
        return result

    def give_back(self, copied: torch.cuda.Event | None) -> None:
        """Return the oldest piece that is out. Its memory is reused once `copied` has happened."""
        self._returned.put(copied)

    def stop(self) -> None:
        self._stopping.set()
        self._work.put(None)
        self._returned.put(None)

    def join(self, deadline: float) -> bool:
        self._thread.join(max(0, deadline - time.monotonic()))
        # A traceback may still refer to a piece.
        while self._out and not self._thread.is_alive():
            self._out.popleft().frames = None
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._stopping.wait(self._delay)
            while (reads := self._work.get()) is not None and not self._stopping.is_set():
                self._decode(reads)
        except BaseException as error:
            unpin(error)
            self._ready.put(error)
        finally:
            self.decoder.close()

    def _decode(self, reads: Sequence[DecodeRequest]) -> None:
        with closing(self.decoder.decode(reads)) as pieces:
            for piece in pieces:
                self._out.append(piece)
                self._ready.put(piece)
                if len(self._out) >= self._depth:
                    if (copied := self._returned.get()) is not None:
                        copied.synchronize()
                    self._out.popleft().frames = None
                if self._stopping.is_set():
                    return
