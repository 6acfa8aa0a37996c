"""Calling the methods of DALI's iterator so that a step can be looked ahead to, or taken back."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .._dali.private.iterator import Counters
from ..errors import UsageError
from .iterator_epochs import RestartablePipeline


class Driver:
    """Drives one iterator, to which it refers only weakly, and counts its epochs for the hooks.

    Attributes:
        base: DALI's own class, whose methods decide what a batch and an epoch are.
        epoch: How often the iterator has been reset at an epoch's end.
        position: Batches delivered since then.
        batches: In an epoch, or 0 where only the pipeline knows.
        announced: The hooks that have been called in this epoch.
        copies_unordered: DALI copies lists of samples without regard to torch's stream.
        before_call: While a call moves the iterator, its checkpoints from before, or an empty
            list if a pipeline has none without a build.
    """

    def __init__(
        self, iterator: Any, base: Any, pipelines: list[RestartablePipeline], prepare: bool
    ) -> None:
        self.iterator: Callable[[], Any] = weakref.ref(iterator)
        self.base, self.pipelines = base, pipelines
        self.counters = Counters(self.iterator)
        self.restored = any(pipeline.is_restored_from_checkpoint for pipeline in pipelines)
        self.can_rewind = not any(pipeline.stays for pipeline in pipelines)
        self.epoch = self.position = self.batches = 0
        self.announced: frozenset[str] = frozenset()
        self.copies_unordered = False
        self.before_call: list[bytes] | None = None
        self._unprepared = prepare
        self._resets = pipelines[0].resets

    def follow_epochs(self) -> None:
        """Begin a new epoch if DALI has reset the pipelines."""
        if (resets := self.pipelines[0].resets) != self._resets:
            self._resets, self.announced = resets, frozenset()
            self.epoch, self.position = self.epoch + bool(self.position), 0

    def fetch(self) -> Any:
        """The next batch, or None at an epoch's end."""
        if self.copies_unordered:
            for pipeline in self.pipelines:
                if pipeline.device_id is not None:
                    torch.cuda.current_stream(pipeline.device_id).synchronize()
        try:
            return self.base.__next__(self.iterator())
        except StopIteration:
            return None

    def prepare(self) -> None:
        """Have the effect of `prepare_first_batch=True`, at the first use."""
        if self._unprepared:
            self._unprepared = False
            self.counters.set_prepared_batch(self.fetch())

    def reset(self) -> None:
        # A prepared first batch changes what reset() does only near an epoch's end.
        if self.restored or self.batches <= 1:
            self.prepare()
        self.base.reset(self.iterator())

    def peek(self) -> Any:
        """The next batch, of this epoch or the next, or None. It is not consumed."""
        return self.counters.prepared_batch or self._look_ahead() or self._look_past_the_end()

    def undoing(self) -> Callable[[], None]:
        """A function that takes the iterator and its pipelines back to where they are now."""
        counters, own = self.counters.save(), (self._unprepared, self.announced, self.position)
        places = [(pipeline, pipeline.place, pipeline.resets) for pipeline in self.pipelines]

        def undo() -> None:
            self.counters.restore(counters)
            self._unprepared, self.announced, self.position = own
            for pipeline, place, resets in places:
                pipeline.resets = resets
                pipeline.rewind(place)

        return undo

    def moving(self, call: Callable[[], Any]) -> Any:
        """Run a call during which DALI's counters and the pipelines are out of step."""
        if self.before_call is not None:
            return call()
        try:
            self.remember_checkpoints()
            return call()
        finally:
            self.before_call = None

    def remember_checkpoints(self) -> None:
        before = []
        if all(pipeline.has_checkpoint_at_hand for pipeline in self.pipelines):
            with suppress(RuntimeError):  # The call will meet the same error, and explain it.
                before = self.base.checkpoints(self.iterator())
        self.before_call = before

    def checkpoints(self) -> Any:
        if self.before_call == []:
            raise UsageError(
                f'"{self.pipelines[0].runner.name}" is reading its way back to its place, and has '
                "no checkpoint until this batch has come. In a signal handler, set a flag and "
                "save after the batch."
            )
        return self.before_call or self.base.checkpoints(self.iterator())

    def _look_ahead(self) -> Any:
        """The next batch of this epoch, or None. The pipelines keep it for the real call."""
        if self.counters.epoch_is_over:
            return None
        for pipeline in self.pipelines:
            pipeline.wake()
        counters = self.counters.save()
        try:
            self.counters.suspend_auto_reset()
            for pipeline in self.pipelines:
                pipeline.peeking = True
            return self.fetch()
        finally:
            self.counters.restore(counters)
            for pipeline in self.pipelines:
                pipeline.peeking = False

    def _look_past_the_end(self) -> Any:
        """The first batch of the next epoch, or None. The pipelines are rewound afterwards."""
        if not self.can_rewind:
            return None
        undo = self.undoing()
        try:
            self._unprepared = False
            self.base.reset(self.iterator())
            self.counters.suspend_auto_reset()
            return self.fetch()
        finally:
            undo()
