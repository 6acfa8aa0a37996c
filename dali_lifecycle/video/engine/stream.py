"""A loader's live stream of video batches. `_work` runs the stages, on a thread of its own."""

import itertools
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._core.epochs import Bookmark, Cursor
from ..._core.interrupts import clear_frames, uninterrupted
from ..._core.seeds import derive
from ..._core.source import Placement, SpareParts
from ..._dali.failures import GOES_ON, translated
from ..decoding.config import CARD_SHARE
from ..decoding.driver import use_side_stream
from ..planning.epoch import EpochOrder
from ..planning.requests import DecodeRequest
from ..sampling.custom import CustomRecipe, Planner
from ..sampling.plans import Draw, Recipe
from ..scanning.info import VideoInfo
from ..workers import check_cancelled, is_cancelled
from . import decode
from .ahead import Planned, ReadAhead
from .augmenter import Augmenter
from .batch import Batch, Outage, requests_of
from .context import Context
from .read import Readers
from .supply import Supply

HELPED_BATCHES = 4
"""By default, the CPU helps the GPU's decoders for so many batches after the loop had to wait.

Where batches come in bursts, or the look-ahead has grown, it does so for as many times longer.
"""
PREFETCHED_BATCHES = 3
"""A trainer or a DALI graph may take so many at once when it starts, and never wait again."""
LEAST_AHEAD_TO_YIELD = 4
"""With so many batches in hand, the thread can wait a step for a pause of the training thread."""


class VideoStream:
    """Meets the `Stream` protocol. An error waits its turn, as a batch would, and ends it."""

    def __init__(
        self,
        context: Context,
        placement: Placement,
        cursor: Cursor,
        recipe: Recipe,
        order: EpochOrder,
        outage: Outage,
        refit: Callable[[Counter[VideoInfo]], bool],
    ) -> None:
        """`refit` is shown the kinds of recent clips, and says if they call for other decoders."""
        self.size = order.epoch_size(placement)
        is_read_anew = isinstance(recipe, CustomRecipe) and recipe.sees_changes
        self.sees_changes = is_read_anew or context.options.augment is not None
        """Then none of the user's code runs before the epoch's first batch is asked for."""
        # Under a budget the loader may stay live, and then its next pass should start warm.
        self.spans_epochs = placement.budget is not None and not self.sees_changes
        self.last_valid: list[bool] = []
        self._context, self._config = context, context.config
        self._name = placement.name
        self._outage, self._refit = outage, refit
        self._bookmark = cursor.bookmark
        self._left = self.size.batches - cursor.position
        """Batches to deliver in the epoch in which the stream was opened."""
        # An `epoch_size` may be far more, or far less, than the source has.
        self._whole = self.size.samples if self.size.data_size == order.size else order.size
        self._batch_size = min(order.batch_size, self.size.data_size)

        self._thread = context.threads("batches", 1)
        self._ahead = ReadAhead(context)
        endless = self.spans_epochs and self.size.batches > 0
        batches = _batches(placement, cursor, order, endless)
        self.decoders = decode.Decoders(context)
        self._supply: Supply | None = None
        self._plans: Iterator[Planned] | None
        if isinstance(recipe, CustomRecipe):
            planner = Planner(recipe, placement.seed, recipe.workers)
            thread = context.threads("plans", 1)
            self._supply = Supply(planner, batches, self._ahead, thread, self.decoders.wake)
            self._plans = self._supply.plans()
        else:
            self._plans = self._ahead.over(
                (recipe.plan(placement.seed, epoch, draws), seed) for epoch, draws, seed in batches
            )
        self._readers = Readers(context, self._ahead, then=self.decoders.start)
        self._augmenter: Augmenter | None = None
        self._under_way: deque[Batch] = deque()
        self._ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()

        self._asked = self._requested = self._begun = self._last_wait = 0
        self._further = 0
        """By how many batches the look-ahead has grown."""
        self._last_paths: set[str] = set()
        self._trainer = 0
        self._planning_error: Exception | None = None
        self._busy_seconds = {"planning": 0.0, "augmenting": 0.0}

    def start(self) -> None:
        if not self.sees_changes:
            self._start()

    def _start(self) -> None:
        if self._supply:
            self._supply.planner.start()
        with uninterrupted():
            self._set_helpers()
            self._thread.submit(self._run)
        if self._supply:
            self._supply.fill(0, self._config.ahead, lambda: False)

    def is_outdated(self) -> bool:
        """Whether the clips call for other decoders, and so for a new stream."""
        return self._supply is not None and self._refit(self._supply.recent_kinds())

    def request(self, batches: int = 1) -> None:
        """Begin what the next calls of `read` give. Any thread may ask, even in a finaliser."""
        self._requested = self._asked + batches
        self.decoders.wake()

    def read(self) -> tuple[Any, Bookmark | None]:
        if self.sees_changes and not self._asked:
            self._start()
        self._asked += 1
        if self._config.ahead >= LEAST_AHEAD_TO_YIELD:
            self._trainer = time.pthread_getcpuclockid(threading.get_ident())
        self._adapt(waits=self._ready.empty())
        self._set_helpers()
        if self._batches_to_begin():
            self.decoders.wake()
        if self._supply:
            self._supply.fill(self._asked, self._depth, self._ready.empty)
        batch = self._ready.get()
        if isinstance(batch, BaseException):
            raise batch
        self._outage.note(batch, self._whole)
        self._left -= 1
        self.last_valid = batch.valid
        return batch.delivered(), self._bookmark if self._left >= 0 else None

    def busy_seconds(self) -> dict[str, float]:
        own = self._busy_seconds | {"reading": self._readers.busy_seconds()}
        own["planning"] += self._supply.busy_seconds if self._supply else 0
        return own | self.decoders.busy_seconds()

    def close(self, keep: SpareParts | None = None) -> None:
        with uninterrupted():
            try:
                self._stop()
            finally:
                deadline = time.monotonic() + decode.STALL_SECONDS
                self.decoders.close(keep)
                for pool in self._context.pools:
                    if pool is not self._thread:
                        pool.close(deadline)
                if self._supply:
                    self._supply.close()
                self._context.files.close()

    def _stop(self) -> None:
        """All threads are told at once, so that they wind down side by side."""
        for pool in self._context.pools:
            pool.cancel()
        self.decoders.stop()
        if self._supply:
            self._supply.planner.kill()
        self._thread.close()
        self._ahead.clear()
        self._under_way.clear()
        while not self._ready.empty():
            self._ready.get()
        augmenter, self._augmenter = self._augmenter, None
        if augmenter is not None:
            augmenter.close()

    def _run(self) -> None:
        try:
            with translated(self._name, "could not make a batch", GOES_ON):
                use_side_stream(self._context.device)
                self._work()
        except BaseException as error:
            clear_frames(error)
            if not is_cancelled():
                self._ready.put(error)
        finally:
            self._planning_error = self._plans = None

    def _work(self) -> None:
        """Each step is a method, so that no local variable here keeps a delivered batch alive."""
        while self._under_way or self._plans is not None:
            # Plan, and have the readers read. They hand their packets to the decoders.
            while count := self._batches_to_begin():
                started = time.perf_counter()
                self._readers.submit(self._plan(count))
                self._busy_seconds["planning"] += time.perf_counter() - started
            self._build_augmenter()  # Only now, so that the first clips are decoded meanwhile.
            self._wait_for_decoders()
            while self._under_way and not self._under_way[0].awaited:
                self._finish_oldest()
        if self._planning_error is not None:
            raise self._planning_error

    @property
    def _depth(self) -> int:
        return self._config.ahead + self._further

    def _adapt(self, waits: bool) -> None:
        """Look further ahead while the loop waits and workers lack jobs, and less once it rests."""
        config = self._config
        if waits:
            self._last_wait = self._asked
            has_started = self._asked > config.ahead + PREFETCHED_BATCHES
            starves = has_started and self.decoders.open_jobs < config.enough_jobs
            if starves and self._further < config.further and has_room(self._context.device):
                self._further = min(config.further, self._further + 1 + self._depth // 4)
        elif self._further and self._asked - self._last_wait > 2 * self._depth:
            self._further -= 1

    def _batches_to_begin(self) -> int:
        """Those that share what is decoded are begun together, unless the consumer waits."""
        room = max(self._asked + self._depth, self._requested) - self._begun
        room = int(min(room, self._supply.made - self._begun)) if self._supply else room
        is_due = room >= self._config.together or self._begun < self._asked
        return min(room, self._config.together) if is_due and self._plans is not None else 0

    def _plan(self, count: int) -> list[DecodeRequest]:
        plans = []
        check_cancelled()
        try:
            for plan in itertools.islice(self._plans or (), count):
                plans.append(plan)  # Those before an error are good.
        except Exception as error:
            self._planning_error = error
        check_cancelled()
        if len(plans) < count:
            self._plans = None
        batches = [Batch(self._context, *plan, n) for n, plan in enumerate(plans, self._begun)]
        self._begun += len(batches)
        self._under_way += batches
        requests = requests_of(batches)
        if batches and self._config.in_order:
            self._mark_going_on(requests, batches[-1])
        return requests

    def _mark_going_on(self, requests: list[DecodeRequest], last: Batch) -> None:
        """The videos of the last sample, if a sample before it has used them too."""
        stacks = (s for s in last.videos if s.first_row + len(s.clips) == len(last.valid))
        before, self._last_paths = self._last_paths, {s.clips[-1].video.path for s in stacks}
        for request in requests:
            if (path := request.video.path) in self._last_paths:
                request.goes_on = path in before or len(request.destinations) > 1

    def _build_augmenter(self) -> None:
        options = self._context.options
        if options.augment is not None and self._augmenter is None:
            check_cancelled()
            device = self._context.device
            self._augmenter = Augmenter(device, options, self._batch_size)
            self._augmenter.build()

    def _wait_for_decoders(self) -> None:
        """With no batch under way, it waits for the consumer to make room."""
        batches = self._under_way
        if batches[0].awaited if batches else self._plans is not None:
            for request in self.decoders.wait(self._trainer):
                for batch in batches:
                    if request in batch.awaited:
                        batch.note_decoded(request)
        check_cancelled()

    def _finish_oldest(self) -> None:
        check_cancelled()
        if requests := self._under_way[0].plan_stand_ins():
            self._readers.submit(requests)
            return
        batch, started = self._under_way.popleft(), time.perf_counter()
        batch.finish(self._augmenter)
        self._ready.put(batch)
        if self._augmenter is not None:
            self._busy_seconds["augmenting"] += time.perf_counter() - started

    def _set_helpers(self) -> None:
        helpers = self._config.helpers
        if helpers is None:
            helped = HELPED_BATCHES * (self._config.together + self._further)
            helpers = self._config.threads if self._asked - self._last_wait < helped else 0
        self.decoders.set_helpers(helpers)


def has_room(device: torch.device) -> bool:
    """Whether the look-ahead may grow. On a card that a model has filled, it must not."""
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    return free >= 2 * CARD_SHARE * total


def _batches(
    placement: Placement, cursor: Cursor, order: EpochOrder, endless: bool
) -> Iterator[tuple[int, list[Draw], int]]:
    """The epoch and the draws of each batch from `cursor` on, with the seed for its `augment`."""
    while True:
        for position, draws in enumerate(order.batches(placement, cursor), cursor.position):
            seed = derive("augment", placement.seed, placement.rank, cursor.epoch, position)
            yield cursor.epoch, draws, seed
        if not endless:
            return
        cursor = cursor.next_epoch()
