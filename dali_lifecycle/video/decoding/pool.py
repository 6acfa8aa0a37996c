"""All the decoders of one stream. Which of them takes a task decides speed, and never a pixel."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from ..planning.requests import DecodeRequest
from .assignment import DecoderSpec, Routes
from .config import DecoderConfig
from .files import VideoFiles
from .hardware import HardwareDecoder
from .health import FileHealth
from .staging import Cancelled, DecodedFrames, Staging
from .worker import DecodeWorker, HardwareWorker, SoftwareWorker, Task

STALL_SECONDS = 60.0

log = logging.getLogger("dali_lifecycle")

Event = DecodedFrames | DecodeRequest
"""Frames that are ready, or a request whose frames have all been reported."""


class DecoderPool:
    """Hands out tasks, makes each decoder once it has work, and replaces one that hangs."""

    staging: Staging

    def __init__(
        self, device: torch.device, config: DecoderConfig, routes: Routes, health: FileHealth
    ) -> None:
        self.device = device
        self.health = health
        self.files = VideoFiles()
        self.call_bytes = config.call_bytes
        self.least_frames = config.clip_frames
        self._config = config
        self._routes = routes
        self._report: Callable[[Event], None] = lambda event: None
        self._lock = threading.Lock()
        self._hardware = [HardwareWorker(self, specs) for specs in config.decoders]
        self._software = [SoftwareWorker(self) for _ in range(config.threads)]
        self._waiting: dict[bool, list[Task]] = {True: [], False: []}
        """By whether they are for the card."""
        self._open_tasks: Counter[DecodeRequest] = Counter()
        self._closing = False

    def adopt(self, spares: dict[str, Any], larger: bool) -> None:
        """Take over the decoders that fit, and `larger` ones too if no budget counts them."""
        for worker in self._hardware:
            for key, spare in spares.items():
                if isinstance(spare, HardwareDecoder) and any(
                    spare.spec[:3] == spec[:3] or (larger and spare.spec.covers(spec))
                    for spec in worker.specs
                ):
                    worker.decoder, worker.is_warm = spares.pop(key), True
                    break

    def start(self, report: Callable[[Event], None]) -> None:
        """Allocate on the current stream. `report` is called on the workers' threads."""
        self.staging = Staging(self.device, self._config.slots, self._config.slot_bytes)
        self._report = report

    def submit(self, requests: Sequence[DecodeRequest]) -> None:
        self.files.expect(request.video for request in requests)
        tasks = [Task(request, request.frames, self._needs(request)) for request in requests]
        with self._lock:
            for task in tasks:
                self._open_tasks[task.request] += 1
                self._waiting[task.needs is not None].append(task)
            self._dispatch()

    def add_urgent(self, worker: DecodeWorker, task: Task) -> None:
        with self._lock:
            if worker.stopped:
                raise Cancelled
            self._open_tasks[task.request] += 1
            self._waiting[task.needs is not None].insert(0, task)
            self._dispatch()

    def publish(self, worker: DecodeWorker) -> None:
        """Take the slot that a worker has filled."""
        with self._lock:
            if worker.stopped or worker.filling is None:
                raise Cancelled
            frames, worker.filling = worker.filling, None
            self._report(frames)

    def finish(self, worker: DecodeWorker, task: Task) -> None:
        with self._lock:
            if not worker.stopped:
                worker.task = None
                self._close_task(task)
                self._dispatch()

    def decoder_made(self, worker: DecodeWorker) -> None:
        with self._lock:
            self._dispatch()

    def replace_stalled(self) -> None:
        """Give up the decoders that hang, and have the CPU do their work."""
        for place, worker in enumerate(self._hardware):
            decoder, task = worker.decoder, worker.task
            since = decoder.calling_since if decoder else None
            if since is None or task is None or time.monotonic() - since < STALL_SECONDS:
                continue
            self.health.refuse(task.request.video.path, f"no frames came in {STALL_SECONDS:.0f} s")
            with self._lock:
                if worker.task is task:
                    filling = worker.filling
                    _abandon(worker)
                    self.staging.give_back([filling.memory] if filling else [])
                    self._hardware[place] = HardwareWorker(self, worker.specs)
                    self._waiting[False].insert(0, replace(task, needs=None))
                    self._dispatch()

    def stop(self) -> None:
        """Tell all workers at once, so that they wind down side by side."""
        with self._lock:
            self._closing = True
            for worker in (*self._hardware, *self._software):
                worker.stop()
        self.files.stop_waiting()
        if hasattr(self, "staging"):
            self.staging.wake_all()

    def close(self, keep: dict[str, Any] | None = None) -> None:
        """Free everything but the decoders, if there is a `keep` to put them in."""
        self.stop()
        deadline = time.monotonic() + STALL_SECONDS
        with ExitStack() as steps:
            steps.callback(self.files.close)
            if hasattr(self, "staging"):
                steps.callback(self.staging.close)
            for worker in (*self._software, *self._hardware):
                ended = worker.join(max(0, deadline - time.monotonic()))
                if not isinstance(worker, HardwareWorker):
                    continue
                if not ended:
                    _abandon(worker)
                elif (decoder := worker.decoder) is not None:
                    worker.decoder = None
                    if keep is None:
                        steps.callback(decoder.close)
                    else:
                        decoder.copier.synchronize()
                        keep[f"decoder {id(decoder)}"] = decoder
        self._hardware, self._software = [], []
        self._report = lambda event: None

    def _needs(self, request: DecodeRequest) -> DecoderSpec | None:
        info = request.video.info
        if self._routes.card.cpu_reason(info) or self.health.is_refused(request.video.path):
            return None
        needs = DecoderSpec.least(info)
        fits = any(spec.covers(needs) for specs in self._config.decoders for spec in specs)
        return needs if fits else None

    def _close_task(self, task: Task) -> None:
        self._open_tasks[task.request] -= 1
        if not self._open_tasks[task.request]:
            del self._open_tasks[task.request]
            self._report(task.request)

    def _dispatch(self) -> None:
        if self._closing:
            return
        fast, slow = self._waiting[True], self._waiting[False]
        idle = [worker for worker in self._hardware if worker.task is None] if fast else []
        for worker in reversed(idle):
            if worker.is_warm and (task := next(filter(worker.can_take, fast), None)):
                fast.remove(task)
                self._give(worker, task)
        # The driver makes one decoder at a time, so the others are better spent on waiting work.
        if fast and idle and all(w.is_warm or w.task is None for w in self._hardware):
            self._start_decoder(fast, [worker for worker in idle if not worker.is_warm])
        for thread in self._software if slow else ():
            if slow and thread.task is None:
                self._give(thread, slow.pop(0))

    def _give(self, worker: DecodeWorker, task: Task) -> None:
        try:
            worker.give(task)
        except RuntimeError as error:
            task.request.error = error
            self._close_task(task)

    def _start_decoder(self, tasks: list[Task], cold: list[HardwareWorker]) -> None:
        """Only for a task that no decoder can take, or for more than the present ones soon will."""
        warm = [worker for worker in self._hardware if worker.is_warm]
        for task in tasks:
            worker = next((worker for worker in cold if worker.can_take(task)), None)
            if worker and (len(tasks) > len(warm) / 2 or not any(w.can_take(task) for w in warm)):
                tasks.remove(task)
                return self._give(worker, task)


def _abandon(worker: HardwareWorker) -> None:
    worker.abandoned = True
    worker.stop()
    log.warning("A GPU decoder is stuck. Its memory stays in use until its call returns.")
