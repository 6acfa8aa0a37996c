"""One stretch during which a loader is live: its stream, and the figures for its report."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .._core.cursor import Bookmark, Cursor
from .._core.devices import on_device
from .._core.interrupts import uninterrupted
from .._core.report import SessionReport
from .._core.shards import EpochSize
from .._core.source import HasStages, MarksValid, Placement, Source, Stream
from ..memory.meter import Meter
from ..memory.pools import release_dali
from .spares import Spares


class Fetched(NamedTuple):
    batch: Any
    bookmark: Bookmark | None
    """Of the position after the batch."""
    valid: list[bool]
    """For each sample, whether it counts: padding and stand-ins do not."""


class Session:
    """Keeps a stream at whatever position is asked for, rebuilding it when that jumps."""

    def __init__(
        self, source: Source, placement: Placement, spares: Spares, empty_torch_cache: bool
    ) -> None:
        self._spares = spares
        self._source = source
        self._placement = placement
        self._empty_torch_cache = empty_torch_cache
        self._stream: Stream | None = None
        self._at: tuple[Any, ...] | None = None
        self._build_seconds = self._wait_seconds = 0.0
        self._busy_seconds: dict[str, float] = defaultdict(float)
        self.began = time.perf_counter()
        self.batches = 0
        self.epoch_batches = 0
        self.peeked: tuple[Cursor, Fetched] | None = None
        """A batch that was read for a peek and is still to be delivered."""
        if not source.takes_spares:
            spares.close()
        if placement.device.type == "cuda":
            # The context stays for good, so it must not count as this session's memory.
            torch.cuda.synchronize(placement.device)
            if empty_torch_cache:
                torch.cuda.empty_cache()
        self.meter = Meter(placement.device)

    def seek(self, cursor: Cursor, *, prefetch: bool = True) -> EpochSize:
        """Have a stream whose next batch is the one at `cursor`."""
        if self._stream is None or self._at != cursor.place:
            started = time.perf_counter()
            with on_device(self._placement.device):
                try:
                    with uninterrupted():
                        self._close_stream(hand_over=True)
                    self._stream = self._spares.open(self._source, self._placement, cursor)
                finally:
                    self._spares.close()
                if prefetch:
                    self._stream.start()
                    self._at = cursor.place
            self._build_seconds += time.perf_counter() - started
        self.epoch_batches = self._stream.size.batches
        return self._stream.size

    def read(self, cursor: Cursor) -> Fetched:
        """The batch at `cursor`."""
        size = self.seek(cursor)
        assert self._stream is not None
        self._at = None  # If the read is cut short, nobody knows where the stream stands.
        with self.waiting():
            batch, bookmark = self._stream.read()
        self._at = cursor.after_batch(bookmark).place
        if self._stream.spans_epochs and cursor.position + 1 == size.batches:
            self._at = cursor.next_epoch().place
        if isinstance(self._stream, MarksValid):
            return Fetched(batch, bookmark, self._stream.last_valid)
        return Fetched(batch, bookmark, size.valid_in_batch(cursor.position))

    @contextmanager
    def waiting(self, stage: str | None = None) -> Iterator[None]:
        """Count the block as a wait for one batch, and as the work of `stage`."""
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self._wait_seconds += seconds
        if stage:
            self._busy_seconds[stage] += seconds
        self.meter.sample_if_due()

    def end(self, *, hand_over: bool) -> SessionReport:
        """Give everything back. With `hand_over`, parts that the next stream can use are kept."""
        started = time.perf_counter()
        device = self._placement.device
        # A pipeline's own memory is in DALI's pool, but our video reader keeps batches in torch's.
        in_torch = getattr(self._stream, "torch_bytes", 0)
        self.meter.begin_teardown()
        try:
            self._close_stream(hand_over=hand_over)
        finally:
            if not hand_over:
                self._spares.close()
            if device.type == "cuda":
                # Memory is freed in stream order, so it is free only once the GPU has caught up.
                torch.cuda.synchronize(device)
                # DALI's pool returns only blocks of which no part is in use.
                release_dali()
                if self._empty_torch_cache:
                    torch.cuda.empty_cache()
        self.meter.end_teardown()
        self.meter.freed_outside_torch += in_torch
        return SessionReport(
            self._placement.name,
            self.batches,
            self._build_seconds,
            self._wait_seconds,
            time.perf_counter() - started,
            self.meter.peak,
            self.meter.freed,
            started - self.began,
            dict(self._busy_seconds),
        )

    def _close_stream(self, *, hand_over: bool) -> None:
        self._at = self.peeked = None
        if self._stream is None:
            return
        if isinstance(self._stream, HasStages):
            for stage, seconds in self._stream.busy_seconds().items():
                if seconds:
                    self._busy_seconds[stage] += seconds
        if hand_over:
            self._spares.take_from(self._stream)
        else:
            self._stream.close()
        self._stream = None
