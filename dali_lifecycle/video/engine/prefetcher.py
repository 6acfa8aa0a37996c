"""The thread that plans batches, hands their clips to the decoders, and passes them on in order."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator

from ..._core.interrupts import unpin
from ..._dali.failures import GOES_ON, translated
from ..decoding.config import DecoderConfig
from ..decoding.driver import use_side_stream
from ..sampling.plans import BatchPlan
from .assembler import Assembler
from .finished import FinishedBatch
from .pool import DecoderPool

SAMPLE_WAIT_SECONDS = 1.0
"""A teardown waits no longer for a user's function."""
HELPED_BATCHES = 4
"""By default, the CPU helps the GPU's decoders for so many batches after the loop had to wait."""
LEAST_AHEAD_TO_YIELD = 4
"""With so many batches in hand, this thread can wait a step for a pause of the training thread."""

log = logging.getLogger("dali_lifecycle")


class BatchPrefetcher:
    """Batches leave it in order. An error waits its turn, as a batch would, and ends the thread."""

    def __init__(
        self,
        name: str,
        plans: Iterator[tuple[BatchPlan, int]],
        pool: DecoderPool,
        assembler: Assembler,
        batch_size: int,
        config: DecoderConfig,
    ) -> None:
        self._name = name
        self._plans: Iterator[tuple[BatchPlan, int]] | None = plans
        self._pool = pool
        self._assembler = assembler
        self._batch_size = batch_size
        self._config = config
        self._ready: queue.SimpleQueue[FinishedBatch | BaseException] = queue.SimpleQueue()
        self._asked = self._requested = self._begun = self._last_wait = 0
        self._trainer = 0
        self._planning_error: Exception | None = None
        self._stopping = self._in_recipe = False
        self._thread = threading.Thread(
            target=self._run, name="dali-lifecycle batches", daemon=True
        )
        self.busy_seconds = {"planning": 0.0, "augmenting": 0.0}

    def start(self) -> None:
        self._pool.set_helpers(self._helpers())
        self._thread.start()

    def request(self) -> None:
        self._requested = self._asked + 1
        self._pool.wake()

    def take(self) -> FinishedBatch:
        self._asked += 1
        if self._config.ahead >= LEAST_AHEAD_TO_YIELD:
            self._trainer = time.pthread_getcpuclockid(threading.get_ident())
        if self._ready.empty():
            self._last_wait = self._asked
        self._pool.set_helpers(self._helpers())
        if self._has_room():
            self._pool.wake()
        batch = self._ready.get()
        if isinstance(batch, BaseException):
            raise batch
        return batch

    def close(self) -> None:
        """Afterwards the thread uses neither the pool nor the assembler."""
        self._stopping = True
        self._pool.stop()
        if self._thread.ident is not None:
            self._thread.join(SAMPLE_WAIT_SECONDS)
            while self._thread.is_alive() and not self._in_recipe:
                self._thread.join(SAMPLE_WAIT_SECONDS)
        if self._thread.is_alive():
            log.warning(
                'Loader "%s" is torn down while a call to its sample function has yet to return. '
                "That thread ends when it does.", self._name,
            )  # fmt: skip
        self._assembler.close()
        while not self._ready.empty():
            self._ready.get()

    def _helpers(self) -> int:
        if self._config.helpers is not None:
            return self._config.helpers
        return self._config.threads if self._asked - self._last_wait < HELPED_BATCHES else 0

    def _run(self) -> None:
        try:
            with translated(self._name, "could not make a batch", GOES_ON):
                use_side_stream(self._pool.device)
                self._plan()  # The first clips are decoded while DALI builds an `augment`.
                if not self._stopping:
                    self._assembler.build(self._batch_size)
                    self._work()
        except BaseException as error:
            unpin(error)
            self._ready.put(error)
        finally:
            self._planning_error = self._plans = None

    def _work(self) -> None:
        while not self._stopping:
            self._pass_on()
            self._plan()
            if self._stopping or self._assembler.next_is_decoded:
                continue
            if not len(self._assembler) and self._plans is None:
                if self._planning_error is not None:
                    raise self._planning_error
                return
            self._wait()

    def _wait(self) -> None:
        for request in self._pool.wait(self._trainer):
            self._assembler.note_decoded(request)

    def _pass_on(self) -> None:
        started = time.perf_counter()
        while self._assembler.next_is_decoded and not self._stopping:
            if requests := self._assembler.begin_stand_ins():
                self._pool.submit(requests)
            else:
                self._ready.put(self._assembler.finish_next())
        if self._assembler.augments:
            self.busy_seconds["augmenting"] += time.perf_counter() - started

    def _has_room(self) -> bool:
        return self._room() >= self._config.together or self._begun < self._asked

    def _room(self) -> int:
        return max(self._asked + self._config.ahead, self._requested) - self._begun

    def _plan(self) -> None:
        while self._plans is not None and self._has_room() and not self._stopping:
            started, plans = time.perf_counter(), []
            count = min(self._room(), self._config.together)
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
            self.busy_seconds["planning"] += time.perf_counter() - started
