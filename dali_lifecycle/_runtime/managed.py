"""Going live under a manager, which a `Loader` and a drop-in iterator do in the same way."""

from typing import Any, Generic, TypeVar, cast

from .._core.report import Footprint
from ..errors import UsageError
from .residency import Residency
from .session import Session, close_spares

TRIAL_BATCHES = 5
"""A trial reads this many batches, which fills DALI's queues at their usual depths."""

S = TypeVar("S", bound=Session)


class Managed(Generic[S]):
    """Takes turns on a manager's device. Call the private methods only inside `Gate.run`.

    A subclass fills in `build` and the four members that follow it.
    """

    def __init__(self, residency: Residency, name: str) -> None:
        self._residency = residency
        self._name = name
        self._footprint = Footprint(name, residency.budget)
        self.removed = False
        """Internal: whether its manager has forgotten it."""

    @property
    def name(self) -> str:
        """Its name in the manager."""
        return self._name

    @property
    def live_since(self) -> float | None:
        """Internal: the `time.perf_counter()` at which it went live, if it is live."""
        session = self._residency.session(self._name, use=False)
        return session.began if session else None

    def teardown(self) -> None:
        """Give everything back and keep the cursor.

        In a signal handler, this is done when the call that the signal interrupted ends.
        """
        if not self.removed:
            self._residency.request_teardown([self._name])

    def __bool__(self) -> bool:
        # Without this, `if loader:` would build a pipeline to learn the length.
        return True

    def build(self) -> None:
        """Go live now, and start to prefetch."""
        raise NotImplementedError

    def economise(self) -> None:
        """Internal: give up what memory it can do without, so that no loader need leave."""

    @property
    def _takes_spares(self) -> bool:
        """Whether its pipelines can reuse the video decoders of those that they replace."""
        raise NotImplementedError

    def _new_session(self) -> S:
        raise NotImplementedError

    def _start(self, session: S) -> None:
        """Build the pipelines, and start to prefetch the next batch."""
        raise NotImplementedError

    def _read_trial(self, session: S) -> Any:
        """Build the pipelines, read `TRIAL_BATCHES` that nobody receives, and return the last."""
        raise NotImplementedError

    @property
    def _session(self) -> S | None:
        """The live session, if any. Asking counts as a use, which puts its eviction off."""
        return None if self.removed else cast("S | None", self._residency.session(self._name))

    def _go_live(self) -> None:
        """Open a session unless there is one, and tell the hooks."""
        if self._session is None:
            self._open()
            self._residency.notify("on_build", self)

    def _open(self) -> S:
        """Make room, and start a session."""
        self._require_present()
        residency = self._residency
        if self._footprint.estimate is None and residency.budget is not None:
            self._run_trial()
        if others := residency.crowded_by(self._footprint.ceiling):
            for loader in (self, *others):
                loader.economise()
        with residency.switching():
            beside = residency.switches.companions.get(self._name, ())
            residency.make_room(self._footprint.ceiling, beside, keep_spares=self._takes_spares)
            residency.switches.notice_waste()
            with residency.teardown_on_error(self._name):
                # Another loader's on_teardown hook may have built this one.
                session = self._session or self._admit()
                self._start(session)
        return session

    def _run_trial(self) -> None:
        """Measure the pipelines alone on the card."""
        self._residency.make_room(None)
        with self._residency.teardown_on_error(self._name):
            session = self._admit()
            batch = self._read_trial(session)
        self._residency.teardown(self._name, report=False)
        self._footprint.record_trial(batch, session.meter.freed_outside_torch)

    def _admit(self) -> S:
        self._require_present()
        if not self._takes_spares:
            close_spares(self._residency.spares)
        session = self._new_session()
        self._residency.admit(self, session, self._footprint)
        return session

    def _require_present(self) -> None:
        if self.removed:
            raise UsageError(
                f'Loader "{self._name}" was removed from its manager. Add its source again, and '
                "use the loader that add() returns."
            )
