"""The thread that plans batches, feeds the decoders, and runs DALI on what they deliver."""

import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from ..._core.interrupts import unpin
from ..._dali.failures import GOES_ON, translated
from ..decoding.config import DecoderConfig, Demand
from ..decoding.driver import side_copier, use_device
from ..decoding.pool import DecoderPool, Event
from ..decoding.staging import DecodedFrames
from ..planning.requests import DecodeRequest
from ..sampling.clips import BatchPlan
from .assembler import Assembler
from .finished import FinishedBatch

WATCH_SECONDS = 0.5
"""How often the decoders are checked for one that hangs."""
SAMPLE_WAIT_SECONDS = 1.0
"""A teardown waits no longer for a user's function."""

log = logging.getLogger("dali_lifecycle")


class BatchPrefetcher:
    """Batches leave it in order. An error waits its turn, as a batch would, and ends the thread."""

    def __init__(
        self,
        name: str,
        plans: Iterator[tuple[BatchPlan, int]],
        pool: DecoderPool,
        assembler: Assembler,
        demand: Demand,
        config: DecoderConfig,
    ) -> None:
        self._name = name
        self._plans: Iterator[tuple[BatchPlan, int]] | None = plans
        self._pool = pool
        self._assembler = assembler
        self._demand = demand
        self._config = config
        self._events: deque[Event] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._awaited: set[DecodeRequest] = set()
        self._unconverted = 0
        self._ready: queue.SimpleQueue[FinishedBatch | BaseException] = queue.SimpleQueue()
        self._asked = self._begun = 0
        self._planning_error: Exception | None = None
        self._stopping = self._in_recipe = False
        self._closing = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, name="dali-lifecycle batches", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def take(self) -> dict[str, Any]:
        self._asked += 1
        self._wake.put(None)
        batch = self._ready.get()
        if isinstance(batch, BaseException):
            raise batch
        return batch.delivered(self._pool.device)

    def close(self) -> None:
        self._stopping = True
        self._wake.put(None)
        if self._thread.ident is not None:
            self._thread.join(SAMPLE_WAIT_SECONDS)
            while self._thread.is_alive() and not self._in_recipe:
                self._thread.join(SAMPLE_WAIT_SECONDS)
        if self._thread.is_alive():
            log.warning(
                'Loader "%s" is torn down while a call to its sample function has yet to return. '
                "That thread ends when it does.", self._name,
            )  # fmt: skip
            self._close_assembler()
        while not self._ready.empty():
            self._ready.get()

    def forget_frames(self) -> None:
        """Once the decoders have ended: what they reported last holds the staging area."""
        self._events.clear()

    def _run(self) -> None:
        try:
            with translated(self._name, "could not make a batch", GOES_ON):
                device = self._pool.device
                use_device(device)
                if device.type == "cuda":
                    torch.cuda.set_stream(
                        torch.cuda.ExternalStream(side_copier(device).handle, device)
                    )
                self._pool.start(self._report)
                # The decoders are made while DALI builds.
                self._plan()
                if not self._stopping:
                    self._assembler.build(self._demand, self._config)
                    self._work()
        except BaseException as error:
            unpin(error)
            self._ready.put(error)
        finally:
            self._planning_error = self._plans = None
            self._close_assembler()

    def _close_assembler(self) -> None:
        with self._closing:
            self._assembler.close()

    def _work(self) -> None:
        assembler, pool = self._assembler, self._pool
        decoded: list[DecodedFrames] = []
        watch = time.monotonic() + WATCH_SECONDS
        while not self._stopping:
            self._plan()
            if self._stopping:
                return
            if self._planning_error is not None and not len(assembler):
                raise self._planning_error
            for event in self._wait():
                if isinstance(event, DecodedFrames):
                    decoded.append(event)
                else:
                    assembler.note_decoded(event)
            due = len(decoded) >= self._config.ready or assembler.next_is_decoded
            if decoded and (due or pool.staging.is_full) and not self._stopping:
                self._unconverted -= len(decoded)
                assembler.fill(decoded)
                pool.staging.give_back([frames.memory for frames in decoded])
                decoded.clear()
            if assembler.next_is_decoded and not self._stopping:
                self._ready.put(assembler.finish_next())
            if time.monotonic() > watch:
                watch = time.monotonic() + WATCH_SECONDS
                pool.replace_stalled()

    def _report(self, event: Event) -> None:
        """On a worker's thread. Waking this one costs the model time, so it is done sparingly."""
        self._events.append(event)
        if not isinstance(event, DecodedFrames):
            self._awaited.discard(event)
        self._unconverted += isinstance(event, DecodedFrames)
        due = self._unconverted >= self._config.ready or self._pool.staging.is_full
        if due or not self._awaited:
            self._wake.put(None)

    def _wait(self) -> Iterator[Event]:
        """What has happened. With no batch under way, only the consumer can wake it."""
        self._awaited = self._assembler.awaited
        if not self._events and not self._assembler.next_is_decoded:
            with suppress(queue.Empty):
                self._wake.get(timeout=WATCH_SECONDS if len(self._assembler) else None)
        while not self._wake.empty():
            self._wake.get()
        while self._events:
            yield self._events.popleft()

    def _plan(self) -> None:
        config = self._config
        while self._plans is not None and not self._stopping:
            room = self._asked + config.ahead - self._begun
            if room < config.together and self._begun >= self._asked:
                return
            count, plans = min(room, config.together), []
            self._in_recipe = True
            try:
                for plan in itertools.islice(self._plans, count):
                    plans.append(plan)  # Those before an error are good.
            except Exception as error:
                self._planning_error = error
            self._in_recipe = False
            if self._stopping:
                return
            if len(plans) < count:
                self._plans = None
            self._begun += len(plans)
            self._pool.submit(self._assembler.begin(plans))
