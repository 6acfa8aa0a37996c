"""Running the methods of DALI's iterator within the managers' turns."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from .._dali.private.iterator import Counters
from .._runtime.samples import BatchLayout, first_sample
from ..errors import ConfigurationError, UsageError
from ..manager import PipelineManager
from ._adoption import adopt, manager_for
from ._handle import IteratorHandle

T = TypeVar("T")

_numbers = itertools.count(1)


class Driver:
    """One iterator's pipelines and handles. It refers to the iterator only weakly.

    `base` is DALI's own class, whose methods decide what a batch and an epoch are.
    """

    def __init__(
        self, iterator: Any, base: Any, pipelines: Any, manager: Any, prepare_first_batch: bool
    ) -> None:
        if not (manager is None or isinstance(manager, PipelineManager)):
            raise ConfigurationError(f"manager must be a PipelineManager or None, not {manager!r}.")
        given = list(pipelines) if isinstance(pipelines, list | tuple) else [pipelines]
        if not given:
            raise ConfigurationError("pipelines is empty. Pass at least one pipeline.")
        self.name = f"{type(iterator).__name__} {next(_numbers)}"
        self.pipelines = list(map(partial(adopt, self.name, manager=manager), given))
        managers = [manager_for(pipeline, manager) for pipeline in self.pipelines]
        self.handles = []
        # Gates are always entered in the order of their devices, so threads cannot deadlock.
        for shared in sorted(set(managers), key=lambda each: str(each.device)):
            own = [p for p, its in zip(self.pipelines, managers, strict=True) if its is shared]
            self.handles.append(handle := IteratorHandle(self.name, shared, own))
            weakref.finalize(iterator, handle.abandon).atexit = False
            for pipeline in own:
                pipeline.wake = handle.wake
        self._iterator = weakref.ref(iterator)
        self._base = base
        self._unprepared = bool(prepare_first_batch)
        self._resets = self.pipelines[0].resets
        self._announced: set[str] = set()
        self._before_call: list[bytes] | None = None
        """While a call moves the iterator: its checkpoints from before, if there were any."""
        self.copies_unordered = False
        """DALI copies lists of samples without regard to torch's stream."""

    def start(self) -> None:
        """Finish what DALI's constructor began."""
        counters = self._counters
        counters.check_compatible()
        for handle in self.handles:
            handle.batches = self._base.__len__(self._iterator()) if counters.size > 0 else 0
        # A checkpoint from an epoch's end moves on to the next epoch while it is prepared.
        if self._restored and (counters.size < 0 or counters.epoch_is_over):
            self._in_turn(self._prepare_unseen)

    def next(self) -> Any:
        return self._in_turn(partial(self._moving, self._next))

    def reset(self) -> None:
        self._in_turn(partial(self._moving, self._reset))

    def checkpoints(self) -> Any:
        return self._in_turn(self._checkpoints, even_if_closed=True)

    def peek_sample(self) -> Any:
        return self._in_turn(partial(self._moving, self._peek))

    @property
    def _counters(self) -> Counters:
        return Counters(self._iterator())

    @property
    def _restored(self) -> bool:
        return any(pipeline.is_restored_from_checkpoint for pipeline in self.pipelines)

    def _in_turn(self, call: Callable[[], T], *, even_if_closed: bool = False) -> T:
        for handle in reversed(self.handles):
            gate = handle.manager.residency.gate
            call = partial(gate.run, call, handle, even_if_closed=even_if_closed)
        return call()

    def _moving(self, call: Callable[[], T]) -> T:
        """Run a call during which DALI's counters and the pipelines are out of step."""
        if self._before_call is not None or not self.pipelines[0].wants_checkpoints:
            return call()
        try:
            self._remember_checkpoints()
            return call()
        finally:
            self._before_call = None

    def _remember_checkpoints(self) -> None:
        before = []
        if all(pipeline.has_checkpoint_at_hand for pipeline in self.pipelines):
            with suppress(RuntimeError):  # The call will meet the same error, and explain it.
                before = self._base.checkpoints(self._iterator())
        self._before_call = before

    def _checkpoints(self) -> Any:
        if self._before_call == []:
            raise UsageError(
                f'"{self.name}" is reading its way back to its place, and has no checkpoint until '
                "this batch has come. In a signal handler, set a flag and save after the batch."
            )
        return self._before_call or self._base.checkpoints(self._iterator())

    def _next(self) -> Any:
        self._follow_epochs()
        over = self._counters.epoch_is_over
        if not over:
            for handle in self.handles:
                handle.build()
            if self._before_call == []:
                self._remember_checkpoints()
            self._announce("on_epoch_start")
        with self._undone_on_failure():
            self._prepare()
            batch = self._timed_fetch()
            if batch is not None:
                for handle in self.handles:
                    # A teardown that a signal asked for comes first, so that it costs no batch.
                    handle.manager.residency.gate.run_deferred()
                    handle.position += 1
            if self.handles[0].position and (batch is None or self._counters.epoch_is_over):
                self._before_call = None  # The hook sees the iterator after this batch.
                self._announce("on_epoch_end")
        if batch is None:
            self._follow_epochs()
            raise StopIteration
        return batch

    def _timed_fetch(self) -> Any:
        sessions = [
            s for handle in self.handles if (s := handle.manager.residency.session(self.name))
        ]
        with ExitStack() as timers:
            for session in sessions:
                timers.enter_context(session.waiting())
            batch = self._fetch_or_none()
        for session in sessions:
            session.batches += batch is not None
        return batch

    def _fetch_or_none(self) -> Any:
        try:
            return self._fetch()
        except StopIteration:
            return None

    def _fetch(self) -> Any:
        if self.copies_unordered:
            for pipeline in self.pipelines:
                if pipeline.device_id is not None:
                    torch.cuda.current_stream(pipeline.device_id).synchronize()
        return self._base.__next__(self._iterator())

    def _reset(self) -> None:
        with self._undone_on_failure():
            # A prepared first batch changes what reset() does only near an epoch's end.
            if self._restored or len(self.handles[0]) <= 1:
                self._prepare()
            self._base.reset(self._iterator())

    def _prepare(self) -> None:
        if self._unprepared:
            self._unprepared = False
            self._counters.prepare_first_batch(self._fetch)

    def _prepare_unseen(self) -> None:
        with self._visit(report=False), self._undone_on_failure():
            self._prepare()

    def _peek(self) -> Any:
        with self._visit(report=True), self._undone_on_failure():
            batch = self._counters.prepared_batch or self._look_ahead() or self._look_past_the_end()
            iterator: Any = self._iterator()
            sample = (
                first_sample(batch, iterator.batch_size, BatchLayout(iterator.output_map))
                if batch
                else None
            )
            del batch  # The teardown that may follow can then return its memory.
        if sample is None:
            raise UsageError(
                f'"{self.name}" has no batch to peek at. Check last_batch_policy and the size of '
                "the data. If its pipeline stays on the GPU, call reset() at an epoch's end first."
            )
        return sample

    def _look_ahead(self) -> Any:
        """The next batch of this epoch, or None. The pipelines keep it for the real call."""
        counters = self._counters
        if counters.epoch_is_over:
            return None
        for handle in self.handles:
            handle.wake()
        state = counters.save()
        try:
            counters.suspend_auto_reset()
            for pipeline in self.pipelines:
                pipeline.peeking = True
            return self._fetch_or_none()
        finally:
            counters.restore(state)
            for pipeline in self.pipelines:
                pipeline.peeking = False

    def _look_past_the_end(self) -> Any:
        """The first batch of the next epoch, or None. The pipelines are rewound afterwards."""
        if any(pipeline.stays for pipeline in self.pipelines):
            return None
        undo = self._undoing()
        try:
            self._unprepared = False
            self._base.reset(self._iterator())
            self._counters.suspend_auto_reset()
            return self._fetch_or_none()
        finally:
            undo()

    def _undoing(self) -> Callable[[], None]:
        """A function that takes the iterator and its pipelines back to where they are now."""
        counters, unprepared = self._counters, self._unprepared
        state, announced = counters.save(), set(self._announced)
        places = [(pipeline, pipeline.place, pipeline.resets) for pipeline in self.pipelines]
        positions = [(handle, handle.position) for handle in self.handles]

        def undo() -> None:
            counters.restore(state)
            self._unprepared, self._announced = unprepared, announced
            for handle, position in positions:
                handle.position = position
            for pipeline, place, resets in places:
                pipeline.resets = resets
                pipeline.rewind(place)

        return undo

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        undo = self._undoing()
        try:
            with ExitStack() as cleanups:
                for handle in self.handles:
                    cleanups.enter_context(handle.manager.residency.teardown_on_error(self.name))
                yield
        except BaseException:
            if not any(pipeline.stays for pipeline in self.pipelines):
                undo()
            raise

    @contextmanager
    def _visit(self, *, report: bool) -> Iterator[None]:
        with ExitStack() as visits:
            for handle in self.handles:
                visits.enter_context(
                    handle.manager.residency.temporarily_live(self.name, report=report)
                )
            yield

    def _follow_epochs(self) -> None:
        if (resets := self.pipelines[0].resets) != self._resets:
            self._resets = resets
            self._announced = set()
            for handle in self.handles:
                handle.epoch, handle.position = handle.epoch + bool(handle.position), 0

    def _announce(self, hook: str) -> None:
        """Call a hook, once in an epoch."""
        if hook not in self._announced:
            self._announced.add(hook)
            for handle in self.handles:
                handle.manager.residency.notify(hook, handle)
