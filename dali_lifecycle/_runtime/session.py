"""One stretch during which something is live: its pipelines, and the figures for its report."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from .._core.devices import on_device
from .._core.epochs import Bookmark, Cursor, EpochSize
from .._core.interrupts import uninterrupted
from .._core.report import SessionReport
from .._core.source import Placement, Source, SpareParts, Stream
from ..memory.meter import Meter
from ..memory.pools import release_dali


def close_spares(spares: SpareParts) -> None:
    """Close and forget each part, even if one of them fails."""
    parts = list(spares.values())
    spares.clear()
    with ExitStack() as steps:
        for part in parts:
            steps.callback(part.close)


class Session:
    """Measures a session, and gives its memory back. A subclass holds the pipelines.

    Attributes:
        spares: The manager's spare parts. Between its calls there are none.
        batches: How many were delivered.
        epoch_batches: How many an epoch has.
    """

    def __init__(
        self, name: str, device: torch.device, spares: SpareParts, empty_torch_cache: bool
    ) -> None:
        self.name = name
        self.spares = spares
        self.began = time.perf_counter()
        self.batches = self.epoch_batches = 0
        self._device = device
        self._empty_torch_cache = empty_torch_cache
        self._build_seconds = self._wait_seconds = 0.0
        self._busy_seconds: dict[str, float] = defaultdict(float)
        if device.type == "cuda":
            # The context stays for good, so it must not count as this session's memory.
            torch.cuda.synchronize(device)
            if empty_torch_cache:
                torch.cuda.empty_cache()
        self.meter = Meter(device)

    @property
    def torch_bytes(self) -> int:
        """What the pipelines hold in torch's pool and not in DALI's, as our video reader does."""
        raise NotImplementedError

    def close_pipelines(self, keep: SpareParts | None) -> None:
        """Free them, if there are any. Parts that others can reuse go into `keep`, if given."""
        raise NotImplementedError

    @contextmanager
    def building(self) -> Iterator[None]:
        """Count the block as a build, and run it on the session's device."""
        started = time.perf_counter()
        with on_device(self._device):
            yield
        self._build_seconds += time.perf_counter() - started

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

    def end(self, *, keep_spares: bool) -> SessionReport:
        """Give everything back, or all but the parts that the next session can use."""
        started, in_torch = time.perf_counter(), self.torch_bytes
        self.meter.begin_teardown()
        try:
            if keep_spares:
                self._close_for_spares()
            else:
                self.close_pipelines(None)
        finally:
            if not keep_spares:
                close_spares(self.spares)
            if self._device.type == "cuda":
                # Memory is freed in stream order, so it is free only once the GPU has caught up.
                torch.cuda.synchronize(self._device)
                # DALI's pool returns only blocks of which no part is in use.
                release_dali()
                if self._empty_torch_cache:
                    torch.cuda.empty_cache()
        self.meter.end_teardown()
        self.meter.freed_outside_torch += in_torch
        return SessionReport(
            self.name,
            self.batches,
            self._build_seconds,
            self._wait_seconds,
            time.perf_counter() - started,
            self.meter.peak,
            self.meter.freed,
            started - self.began,
            dict(self._busy_seconds),
        )

    def _close_for_spares(self) -> None:
        kept: SpareParts = {}
        try:
            self.close_pipelines(kept)
        finally:
            displaced = {key: self.spares[key] for key in kept if key in self.spares}
            self.spares |= kept
            close_spares(displaced)


class Fetched(NamedTuple):
    batch: Any
    bookmark: Bookmark | None
    """Of the position after the batch."""
    valid: list[bool]
    """For each sample, whether it counts: padding and stand-ins do not."""


class StreamSession(Session):
    """A loader's session. It keeps a stream at the cursor, and opens a new one when that jumps."""

    def __init__(
        self, source: Source, placement: Placement, spares: SpareParts, empty_torch_cache: bool
    ) -> None:
        super().__init__(placement.name, placement.device, spares, empty_torch_cache)
        self._source = source
        self._placement = placement
        self._stream: Stream | None = None
        self._at: tuple[Any, ...] | None = None
        self.peeked: tuple[Cursor, Fetched] | None = None
        """A batch that was read for a peek and is still to be delivered."""

    @property
    def torch_bytes(self) -> int:
        return getattr(self._stream, "torch_bytes", 0)

    def seek(self, cursor: Cursor, *, prefetch: bool = True) -> EpochSize:
        """Have a stream whose next batch is the one at `cursor`."""
        is_outdated = getattr(self._stream, "is_outdated", lambda: False)
        if self._stream is None or self._at != cursor.place or is_outdated():
            with self.building():
                try:
                    with uninterrupted():
                        self._close_for_spares()
                    self._stream = self._source.open(self._placement, cursor, self.spares)
                finally:
                    close_spares(self.spares)
                if prefetch:
                    self._stream.start()
                    self._at = cursor.place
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
        valid = getattr(self._stream, "last_valid", None)
        return Fetched(batch, bookmark, valid or size.valid_in_batch(cursor.position))

    def keep_peeked(self, cursor: Cursor, fetched: Fetched) -> None:
        """But an epoch that has not begun must still see what the script changes until it does."""
        if cursor.position or not getattr(self._stream, "sees_changes", False):
            self.peeked = cursor, fetched

    def close_pipelines(self, keep: SpareParts | None) -> None:
        self._at = self.peeked = None
        if self._stream is not None:
            for stage, seconds in self._stream.busy_seconds().items():
                if seconds:
                    self._busy_seconds[stage] += seconds
            self._stream.close(keep)
            self._stream = None
