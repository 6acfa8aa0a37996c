"""One epoch of a user's pipeline."""

import base64
from collections.abc import Callable
from typing import Any

import nvidia.dali
import torch
from nvidia.dali import Pipeline

from .._core.cursor import Bookmark, Cursor
from .._core.shards import EpochSize
from .._core.source import Placement, SpareParts
from .._dali import private
from .._dali.failures import GOES_ON, translated
from ..errors import PipelineError
from .batch_format import BatchFormat
from .fingerprints import Fingerprints


def checkpoint_in(bookmark: Bookmark | None, rank: int) -> bytes | None:
    """DALI's checkpoint, if this rank took it with this release of DALI."""
    if bookmark and (bookmark.get("rank"), bookmark.get("dali")) == (rank, nvidia.dali.__version__):
        try:
            return base64.b64decode(bookmark["checkpoint"], validate=True)
        except (KeyError, TypeError, ValueError):
            return None
    return None


def seeds_in(bookmark: Bookmark | None, rank: int) -> list[int]:
    """The seeds with which this rank began the epoch. Another rank's may differ."""
    match bookmark:
        case {"rank": saved_by, "seeds": [*seeds]} if saved_by == rank:
            return seeds
    return []


def other_release_in(bookmark: Bookmark | None) -> str | None:
    """The release of DALI under which the bookmark was made, unless it is this one."""
    release: str | None = bookmark.get("dali") if bookmark else None
    return None if release == nvidia.dali.__version__ else release


class FactoryStream:
    """Runs a built pipeline, and cuts its endless stream of samples at the epoch's end."""

    spans_epochs = False

    def __init__(
        self,
        pipeline: Pipeline,
        placement: Placement,
        size: EpochSize,
        batch_format: BatchFormat,
        cursor: Cursor,
        *,
        restored: bool,
        checkpoints: bool,
        seeds: list[int],
        files: int | None,
        fed: Fingerprints,
        on_different_data: Callable[[], None],
    ) -> None:
        self.size = size
        self._pipeline = pipeline
        self._readers = private.fed_half(pipeline)
        self.hands_over = self._readers is not None
        self._placement = placement
        self._format = batch_format
        self._first = cursor.position
        self._position = self._built_at = cursor.position if restored else 0
        self._came_from = cursor.bookmark or {}
        self._seeds = seeds
        self._files = files
        self._fed = fed
        self._on_different_data = on_different_data
        self._calls_python = private.calls_python(pipeline)
        self._checkpoints = checkpoints
        self._scheduled = False
        self._deferred: Exception | None = None
        self._copied: torch.cuda.Event | None = None

    @property
    def torch_bytes(self) -> int:
        return self._readers.torch_bytes if self._readers else 0

    def busy_seconds(self) -> dict[str, float]:
        return self._readers.busy_seconds() if self._readers else {}

    def open_readers(self, spares: SpareParts | None) -> None:
        """Give our video readers, if there are any, the budget and the last stream's decoders."""
        if self._readers:
            self._readers.gives_torch = True
            self._readers.open(self._placement.budget, spares)

    def start(self) -> None:
        with self._translated():
            # Without a checkpoint, the way to a position leads through the batches before it.
            while self._position < self._first:
                self._take()
                self._finish()
            if self._pipeline.exec_async and self._position < self.size.batches:
                self._schedule()
        match self._came_from:
            case {"rank": self._placement.rank, "fed": [int(start), int(stop), int(earlier)]}:
                if self._fed.contradict(start - self._built_at, stop - self._built_at, earlier):
                    self._on_different_data()

    def read(self) -> tuple[Any, Bookmark | None]:
        with self._translated():
            batch = self._format.copy(self._take(), self.size.size_of_batch(self._position))
            if self._placement.device.type == "cuda":
                self._copied = torch.cuda.current_stream(self._placement.device).record_event()
            bookmark = self._bookmark()
            self._finish()
            return batch, bookmark

    def close(self, keep: SpareParts | None = None) -> None:
        self._deferred = None
        readers, self._readers = self._readers, None
        try:
            if readers:
                readers.close(keep)
            if self._copied is not None:
                # The last copy may still be reading DALI's buffers.
                self._copied.synchronize()
        finally:
            private.destroy(self._pipeline)

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._pipeline.schedule_run()

    def _take(self) -> Any:
        if self._deferred is not None and self._pipeline.empty():
            raise self._deferred
        self._schedule()
        wanted = self.size.size_of_batch(self._position)
        try:
            outputs = private.share_outputs(self._pipeline, interruptible=self._calls_python)
            found = min(len(output) for output in outputs)
        except StopIteration:
            found = 0
        if found < wanted:
            raise PipelineError(
                f'The pipeline of loader "{self._placement.name}" gave {found} samples for batch '
                f"{self._position}, where an epoch of {self.size.samples} needs {wanted}. Check "
                "epoch_size=, and that only the source's last batch is short."
            )
        return outputs

    def _finish(self) -> None:
        self._pipeline.release_outputs()
        self._position += 1
        if self._deferred is not None:
            return
        self._scheduled = False
        if self._pipeline.exec_async and self._position < self.size.batches:
            try:
                self._schedule()
            except Exception as error:
                # A callback failed for a later batch. The ones before it are good.
                self._deferred = error

    def _bookmark(self) -> Bookmark | None:
        following = self._position + 1
        if following == self.size.batches:
            return None
        bookmark: Bookmark = {"rank": self._placement.rank, "dali": nvidia.dali.__version__}
        bookmark["seeds"] = list(self._seeds)
        if self._files is not None:
            bookmark["files"] = self._files
        if self._checkpoints:
            bookmark["checkpoint"] = base64.b64encode(self._pipeline.checkpoint()).decode()
        # A rebuild is fed some batches again: the prefetched one or, in a replay, all so far.
        start, stop = (following, following + 1) if self._checkpoints else (0, following)
        fingerprint = self._fed.of(start - self._built_at, stop - self._built_at)
        if fingerprint is not None:
            bookmark["fed"] = [start, stop, fingerprint]
        return bookmark

    def _translated(self) -> Any:
        return translated(
            self._placement.name,
            f"failed at batch {self._position}",
            GOES_ON,
        )
