"""All the lanes of one stream."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from ..._core.interrupts import uninterrupted
from ..._core.source import Placement
from ..._dali.failures import GOES_ON, translated
from ..planning.reads import DecodeRequest
from ..planning.schedule import CREATE_SECONDS, hardware_lanes, software_lanes
from .footprint import DecoderConfig
from .hardware import HardwareDecoder, refuse
from .results import DecodedFrames, FileHealth
from .software import SoftwareDecoder
from .worker import DecodeWorker, Stalled

STALL_SECONDS = 60.0
"""DALI's reader waits forever for a frame that never comes."""
SOFTWARE_DEPTH = 2

log = logging.getLogger("dali_lifecycle")


class Dismissed(Exception):
    """The stream is closing, so the batch in hand is not wanted."""


class DecoderPool:
    """Starts each lane when it first has work, and replaces one that hangs."""

    def __init__(
        self, placement: Placement, layout: DecoderConfig, cores: int, findings: FileHealth
    ) -> None:
        self._placement = placement
        self._layout = layout
        self._cores = cores
        self._findings = findings
        self._lanes: dict[tuple[bool, int], DecodeWorker] = {}
        self._borrowed: list[DecodeRequest] = []
        self._windows = 0
        self._dismissed = False

    @property
    def lanes(self) -> int:
        return max(self._layout.lanes, 1)

    def submit(self, reads: Sequence[DecodeRequest]) -> None:
        fast = [read for read in reads if read.hardware]
        slow = [read for read in reads if not read.hardware]
        numbers = hardware_lanes(fast, self.lanes)
        if self._windows % 2:
            # The lanes that left the last window first are the first to be ready for this one.
            last = max(numbers, default=0)
            numbers = [last - number for number in numbers]
        shares: dict[tuple[bool, int], list[DecodeRequest]] = {}
        for read, number in zip(
            fast + slow, numbers + software_lanes(slow, self._cores), strict=True
        ):
            read.lane = number
            shares.setdefault((read.hardware, number), []).append(read)
        for key, share in shares.items():
            if key not in self._lanes:
                delay = 0 if self._windows else key[1] * CREATE_SECONDS
                self._start_lane(*key, delay)
            self._lanes[key].submit(share)
        self._windows += bool(reads)

    def take(self, read: DecodeRequest) -> DecodedFrames:
        """Wait for a read, whose piece is valid until the next call.

        Reads must be taken in the order in which they were submitted.
        """
        if self._dismissed:
            raise Dismissed
        if not self._lanes[read.hardware, read.lane].is_ready:
            # Otherwise lanes are left asleep, so that they do not slow a batch that is all there.
            self.give_back()
        piece = self._wait_for(read)
        self._borrowed.append(read)
        return piece

    def give_back(self) -> None:
        """Say that all copies from the pieces taken so far are queued on the current stream."""
        copied = None
        if any(read.hardware for read in self._borrowed):
            copied = torch.cuda.Event(blocking=True)
            copied.record(torch.cuda.current_stream(self._placement.device))
        for read in self._borrowed:
            self._lanes[read.hardware, read.lane].give_back(copied if read.hardware else None)
        self._borrowed.clear()

    def dismiss(self) -> None:
        """Have the next `take` raise, on whichever thread it is."""
        self._dismissed = True

    def close(self) -> None:
        # All are told first, so that they wind down side by side.
        for lane in self._lanes.values():
            lane.stop()
        deadline = time.monotonic() + STALL_SECONDS
        for lane in self._lanes.values():
            if not lane.join(deadline):
                _abandon(lane)
        self._lanes.clear()

    def _wait_for(self, read: DecodeRequest) -> DecodedFrames:
        lane = self._lanes[read.hardware, read.lane]
        watched = read.hardware and read.video.path not in self._findings.refused
        failure = f'could not decode "{read.video.path}"'
        with translated(self._placement.name, failure, GOES_ON), suppress(Stalled):
            return lane.take(STALL_SECONDS if watched else None)
        refuse(self._findings, read.video.path, f"no frames came in {STALL_SECONDS:.0f} s")
        lane.stop()
        _abandon(lane)
        self._start_lane(True, read.lane)
        self._lanes[True, read.lane].submit(list(lane.pending))
        return self._wait_for(read)

    def _start_lane(self, hardware: bool, number: int, delay: float = 0) -> None:
        # A lane that has started but is not listed would never be stopped.
        with uninterrupted():
            self._lanes[hardware, number] = (
                DecodeWorker(
                    HardwareDecoder(self._placement, self._layout, self._findings), 1, delay
                )
                if hardware
                else DecodeWorker(SoftwareDecoder(self._findings), SOFTWARE_DEPTH)
            )


def _abandon(lane: DecodeWorker) -> None:
    if isinstance(lane.decoder, HardwareDecoder):
        lane.decoder.abandon()
        log.warning("A GPU decoder is stuck. Its memory stays in use until the process ends.")
