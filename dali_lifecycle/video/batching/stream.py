"""Batches in planned order, from lanes that decode side by side."""

import itertools
import logging
from collections import deque
from collections.abc import Callable

import torch

from ..._core.cursor import Bookmark, Cursor
from ..._core.interrupts import uninterrupted
from ..._core.shards import EpochSize
from ..._core.source import Placement
from ...errors import VideoError
from ..decoding.pool import DecoderPool
from ..decoding.results import DecodedFrames, FileHealth
from ..index.catalog import Video
from ..planning.epoch import plan_endlessly, plan_epoch, seen_before
from ..planning.reads import BatchPlan, Cutting, DecodeRequest, plan_reads
from ..planning.windows import next_window, window_batches
from ..sampling.recipe import Recipe
from .assembly import place
from .prefetcher import Batch, BatchPrefetcher

PLAN_AHEAD_CLIPS = 256

log = logging.getLogger("dali_lifecycle")


class VideoStream:
    """Meets the `Stream` protocol."""

    def __init__(
        self,
        source: Recipe,
        placement: Placement,
        extent: EpochSize,
        cursor: Cursor,
        cutting: Cutting,
        crew: DecoderPool,
        findings: FileHealth,
        on_hardware: Callable[[Video], bool],
        works_ahead: bool,
    ) -> None:
        self.size = extent
        # Under a budget the loader may stay live, and then its next pass should start warm.
        self.spans_epochs = placement.budget is not None
        self._source = source
        self._placement = placement
        self._cursor = cursor
        self._cutting = cutting
        self._crew = crew
        self._findings = findings
        self._on_hardware = on_hardware
        plan = plan_endlessly if self.spans_epochs else plan_epoch
        self._unplanned = (
            BatchPlan(number, clips, cursor.epoch + (cursor.position + number) // extent.batches)
            for number, clips in enumerate(plan(source, placement, extent, cursor))
        )
        self._window_batches = window_batches(extent.batch_size, extent.batches)
        self._plan_ahead = min(PLAN_AHEAD_CLIPS / extent.batch_size, self._window_batches / 2)
        self._planned: deque[BatchPlan] = deque()
        self._kept: dict[DecodeRequest, DecodedFrames] = {}
        self._left = extent.batches - cursor.position
        """Batches to deliver in the epoch in which the stream was opened."""
        self._works_ahead = works_ahead
        self._ahead: BatchPrefetcher | None = None

    def start(self) -> None:
        self._plan_window()
        if self._works_ahead and self._planned:
            turns = itertools.count() if self.spans_epochs else range(self._left)
            with uninterrupted():
                self._ahead = BatchPrefetcher(self._assemble, turns, self._placement.device)

    def read(self) -> tuple[Batch, Bookmark | None]:
        batch = self._ahead.take() if self._ahead else self._assemble()
        seen = seen_before(self._cursor) if self._left > 0 else 0
        self._left -= 1
        return batch, {"seen": seen} if seen else None

    def close(self) -> None:
        try:
            self._crew.dismiss()
            if self._ahead is not None:
                self._ahead.close()
            if self._placement.device.type == "cuda":
                # Copies from the lanes' buffers may still be queued.
                torch.cuda.synchronize(self._placement.device)
        finally:
            self._kept.clear()
            self._planned.clear()
            self._crew.close()

    def _assemble(self) -> Batch:
        if len(self._planned) <= self._plan_ahead:
            self._plan_window()
        plan = self._planned.popleft()
        clips, pixels, device = plan.clips, self._source.pixels, self._placement.device
        video, canvas = pixels.empty(len(clips), len(clips[0].frames), clips[0].view.size, device)
        damaged = set()
        for read, uses in plan.uses.items():
            kept = self._kept.pop(read, None)
            piece = kept or self._crew.take(read)
            for use in uses:
                if not place(canvas[use.clip], clips[use.clip], use, read, piece):
                    self._report(read.video, piece.fault)
                    damaged.add(use.clip)
            if read.last_batch > plan.number:
                self._kept[read] = kept or piece.copy()
        for slot in damaged:
            canvas[slot] = 0
        pixels.normalise(canvas)

        facts = {
            "label": [clip.video.label for clip in clips],
            "index": [clip.video.row for clip in clips],
            "start": [clip.frames[0] for clip in clips],
            "valid": [clip.valid and slot not in damaged for slot, clip in enumerate(clips)],
        }
        batch = {key: torch.tensor(row).to(device, non_blocking=True) for key, row in facts.items()}
        self._crew.give_back()
        return {"video": video, **batch}

    def _plan_window(self) -> None:
        window = next_window(self._unplanned, self._window_batches, self._crew.lanes)
        self._crew.submit(plan_reads(window, self._cutting, self._on_hardware))
        self._planned += window

    def _report(self, video: Video, fault: str) -> None:
        if not self._source.skip_bad:
            raise VideoError(
                f'"{video.path}" {fault}. Mend or remove it, or pass skip_bad=True to have its '
                "clips marked as not valid."
            )
        if video.path not in self._findings.reported:
            self._findings.reported.add(video.path)
            log.warning('"%s" %s. Black clips, marked not valid, stand in.', video.path, fault)
