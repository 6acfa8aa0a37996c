"""Making one source live on the device, and measuring its epoch size and its memory."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.cursor import Cursor
from .._core.estimate import Estimate, from_trial
from .._core.interrupts import unpin
from .._core.shards import EpochSize
from .._core.sizes import format_size
from .._core.source import Placement, Source
from ..errors import LifecycleWarning, UsageError
from ..memory.usage import explain_out_of_memory
from .residency import LiveLoader, Residency
from .session import Session

TRIAL_BATCHES = 5
"""A trial reads this many batches, which fills DALI's queues at their usual depths."""


class SourceRunner:
    """Opens the sessions of a loader or a plugin's iterator. Call it only inside `Gate.run`.

    `owner` is that loader or iterator, which the hooks receive. It is passed to each method and
    not stored, because a reference cycle would keep a dropped loader's memory alive.
    """

    def __init__(self, residency: Residency, source: Source, placement: Placement) -> None:
        self._residency = residency
        self.source = source
        self.placement = placement
        self.size: EpochSize | None = None
        self.estimate: Estimate | None = None
        self.removed = False
        self._warned_of_budget = False

    @property
    def name(self) -> str:
        return self.placement.name

    @property
    def session(self) -> Session | None:
        """The live session, if any. Asking counts as a use of the loader."""
        return None if self.removed else self._residency.session(self.name)

    def require_present(self) -> None:
        if self.removed:
            raise UsageError(
                f'Loader "{self.name}" was removed from its manager. Add its source again, and '
                "use the loader that add() returns."
            )

    def go_live(self, owner: LiveLoader, cursor: Cursor) -> None:
        """Open a session unless there is one, and tell the hooks."""
        if self.session is None:
            self.open(owner, cursor)
            self._residency.notify("on_build", owner)

    def open(self, owner: LiveLoader, cursor: Cursor) -> Session:
        """Make room, and start to prefetch the first batch at or after `cursor`."""
        self.require_present()
        residency = self._residency
        if self.estimate is None and self.placement.budget is not None:
            self.run_trial(owner, cursor.epoch)
        footprint = self.estimate.ceiling if self.estimate else None
        with residency.switching():
            residency.make_room(footprint, hand_over=self.source.takes_spares)
            residency.switches.warn_if_wasteful()
            with self.cleaning_up():
                # Another loader's on_teardown hook may have built this one.
                session = self.session or self._admit(owner, footprint)
                known = self.size.batches if self.size else 0
                self.size = session.seek(cursor.upcoming(known) if known else cursor)
        return session

    def measure(self, owner: LiveLoader, epoch: int) -> EpochSize:
        """The size of an epoch, from a brief build if it is not known yet."""
        if self.size is None:
            shared = self._residency
            with shared.visit(self.name, report=False), shared.switching(), self.cleaning_up():
                shared.make_room(None, hand_over=self.source.takes_spares)
                self.size = self._admit(owner, None).seek(Cursor(epoch), prefetch=False)
        return self.size

    def run_trial(self, owner: LiveLoader, epoch: int) -> None:
        """Measure a pipeline alone on the card, over a few batches that nobody receives."""
        self._residency.make_room(None)
        with self.cleaning_up():
            session = self._admit(owner, None)
            self.size = session.seek(Cursor(epoch))
            batch = None
            for position in range(min(TRIAL_BATCHES, self.size.batches)):
                batch = session.read(Cursor(epoch, position))[0]
        self._residency.teardown(self.name, report=False)
        self.estimate = from_trial(batch)
        self._record_footprint(session.meter.freed_outside_torch)

    @contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Tear down if the block fails, since DALI cannot go on. The position is not lost."""
        try:
            yield
        except BaseException as error:
            explain_out_of_memory(error)
            unpin(error)
            self._residency.teardown(self.name)
            raise

    def _admit(self, owner: LiveLoader, footprint: int | None) -> Session:
        self.require_present()
        shared = self._residency
        session = Session(self.source, self.placement, shared.spares, shared.empty_torch_cache)
        shared.admit(self.name, owner, session, footprint, self._record_footprint)
        return session

    def _record_footprint(self, measured: int) -> None:
        """Raise the estimate from a trial if a teardown has freed more than that."""
        if self.estimate is None or not self.estimate.measured:
            return
        self.estimate = self.estimate.at_least(measured)
        budget = self.placement.budget
        if budget is not None and measured > budget and not self._warned_of_budget:
            self._warned_of_budget = True
            warnings.warn(
                f'Loader "{self.name}" holds {format_size(measured)}, more than the '
                f"memory_budget of {format_size(budget)}. It will run alone. Lower its batch_size "
                "or prefetch_queue_depth, or use a VideoSource, which fits itself to a budget.",
                LifecycleWarning,
                stacklevel=2,
            )
