"""The loader: a cursor over a source's epochs, which outlives any pipeline."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ._core.arguments import whole_number
from ._core.cursor import Bookmark, Cursor
from ._core.devices import resolve_device
from ._core.estimate import Estimate, from_trial
from ._core.interrupts import unpin
from ._core.ranks import DataGroup
from ._core.seeds import derive
from ._core.shards import EpochSize
from ._core.sizes import format_size
from ._core.source import Placement, Source
from ._core.state import LoaderState
from ._runtime.batches import Transform, first_sample
from ._runtime.passes import Pass, Sampler
from ._runtime.residency import Residency
from ._runtime.session import Session
from .errors import LifecycleWarning, UsageError
from .memory.usage import explain_out_of_memory

TRIAL_BATCHES = 5
"""Enough to fill DALI's queues at their usual depths."""


class Loader:
    """Delivers one source's batches. `PipelineManager.add` makes it."""

    batch_sampler = None
    """Lightning reads this from whatever has a `sampler`."""

    def __init__(
        self,
        residency: Residency,
        source: Source,
        placement: Placement,
        transform: Transform | None,
    ) -> None:
        self._residency = residency
        self._source = source
        self._placement = placement
        self._placed = False
        self._transform = transform
        self._cursor = Cursor()
        self._size: EpochSize | None = None
        self._estimate: Estimate | None = None
        self._warned_of_budget = False
        self._pass = 0
        self._announced: Cursor | None = None

    @property
    def name(self) -> str:
        return self._placement.name

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def position(self) -> int:
        """Batches delivered in this epoch."""
        return self._cursor.position

    @property
    def batch_size(self) -> int:
        return self._measure().batch_size

    @property
    def num_samples(self) -> int:
        """Samples that this rank delivers in an epoch."""
        return self._measure().samples

    @property
    def sampler(self) -> Sampler:
        """Where trainers look for `set_epoch`."""
        return Sampler(self.set_epoch)

    @property
    def placement(self) -> Placement:
        """Internal: the device, rank and settings that the trainer glue must agree with."""
        return self._placement

    @property
    def data_group(self) -> Any:
        """The manager's `data_group`. Setting it here sets it for all of the manager's loaders."""
        return self._residency.data_group.given

    @data_group.setter
    def data_group(self, group: Any) -> None:
        self._residency.data_group = DataGroup(group)

    @property
    def data_rank(self) -> tuple[int, int]:
        """Internal: this process's rank in the data group, and the size of that group."""
        return self._residency.data_group.place() or (self._placement.rank, self._placement.ranks)

    @property
    def live_since(self) -> float | None:
        """Internal: the `time.perf_counter()` at which the loader went live, if it is live."""
        session = self._residency.session(self.name)
        return session.began if session else None

    def __len__(self) -> int:
        return self._measure().batches

    def __bool__(self) -> bool:
        # Without this, `if loader:` would build a pipeline to learn the length.
        return True

    def __repr__(self) -> str:
        status = "live" if self.name in self._residency.live else "not live"
        return f"<Loader {self.name!r}: epoch {self.epoch}, position {self.position}, {status}>"

    def __iter__(self) -> Pass:
        with self._residency.gate:
            self._cursor = self._cursor.for_new_pass()
            self._pass += 1
            return Pass(partial(self._next, self._pass))

    def run(self) -> Any:
        """The next batch. Raises `StopIteration` once at an epoch's end, then starts the next."""
        with self._residency.gate:
            if self._cursor.ended:
                iter(self)
            return self._next(self._pass)

    def peek_sample(self) -> Any:
        """The first sample of the next batch, which is not consumed."""
        with self._residency.gate, self._residency.visit(self.name, report=True):
            self._place()
            self._go_live()
            if len(self) == 0:
                raise UsageError(
                    f'Loader "{self.name}" has no batch to peek at: its epoch is empty on this '
                    "rank. Check drop_last, pad_shards and the size of the data."
                )
            cursor = self._cursor.upcoming(len(self))
            session, batch, bookmark = self._fetch(cursor)
            session.peeked = cursor, batch, bookmark
            sample = first_sample(batch)
            del batch  # The teardown that may follow can then return its memory.
            return sample

    def reset(self) -> None:
        """Go back to this epoch's first batch."""
        with self._residency.gate:
            self._cursor = Cursor(self.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, keeping a position just loaded for it."""
        with self._residency.gate:
            self._cursor = self._cursor.for_epoch(whole_number("epoch", epoch, 0))

    def build(self) -> None:
        """Go live now, and start to prefetch."""
        with self._residency.gate:
            self._place()
            self._go_live()

    def teardown(self) -> None:
        """Give everything back and keep the cursor."""
        if not self._residency.gate.closed:
            with self._residency.gate:
                self._residency.teardown(self.name)

    def estimate(self) -> Estimate:
        """The GPU memory that this loader takes when live. A factory is built for a trial."""
        with self._residency.gate:
            self._place()
            if self._estimate is None:
                with self._residency.visit(self.name, report=False):
                    self._run_trial()
            assert self._estimate is not None
            return self._estimate

    def state_dict(self) -> dict[str, Any]:
        """The cursor as small plain data. It builds nothing, and works after `close()` too."""
        cursor, size = self._cursor, self._size
        return LoaderState(
            kind=self._source.kind,
            seed=self._placement.seed,
            data_size=size.data_size if size else None,
            batch_size=size.batch_size if size else None,
            batches=size.batches if size else None,
            ranks=self._placement.ranks if size else None,
            epoch=cursor.epoch,
            position=cursor.position,
            ended=cursor.ended,
            bookmark=cursor.bookmark,
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move the cursor to a saved place. A state that does not fit changes nothing."""
        with self._residency.gate:
            self._cursor = self._cursor_from(state)

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Internal: raise the `StateError` that `load_state_dict` would, and load nothing."""
        with self._residency.gate:
            self._cursor_from(state)

    def _cursor_from(self, state: Mapping[str, Any]) -> Cursor:
        saved = LoaderState.parse(self.name, state)
        saved.require(self.name, kind=self._source.kind, seed=self._placement.seed)
        if saved.ranks is None:
            return saved.cursor
        self._place()
        cursor: Cursor | None = saved.cursor
        if saved.ranks != self._placement.ranks:
            cursor = self._source.reshard(self._placement, saved.cursor, saved.ranks)
            if cursor is None:
                saved.require(self.name, ranks=self._placement.ranks)
        assert cursor is not None
        size = self._measure()
        saved.require(self.name, data_size=size.data_size, batch_size=size.batch_size)
        if cursor.ended or cursor.position > size.batches:
            # With pad_shards=False, the rank that saved may have had a batch more or fewer.
            return replace(cursor, position=size.batches, bookmark=None)
        return cursor

    def _place(self) -> None:
        """Read device and rank at the first use, and again if a process group starts later."""
        old = self._placement
        rank, ranks = self._residency.data_group.place() or (old.rank, old.ranks)
        regrouped = (rank, ranks) != (old.rank, old.ranks)
        if self._placed and not regrouped:
            return
        self._residency.clear([self.name])
        device = resolve_device(self._residency.device)
        placement = replace(old, device=device, rank=rank, ranks=ranks)
        size, estimate = self._source.size(placement), self._source.estimate(placement)
        if regrouped and self.position:
            moved = self._source.reshard(placement, self._cursor, old.ranks)
            self._cursor = moved or Cursor(self.epoch)
        if regrouped or size is not None:
            self._size = size
        self._placement, self._estimate, self._placed = placement, estimate, True

    def _measure(self) -> EpochSize:
        if self._size is not None and self._residency.gate.closed:
            return self._size
        with self._residency.gate:
            self._place()
            if self._size is None:
                with self._residency.visit(self.name, report=False), self._cleaning_up():
                    self._residency.make_room(None)
                    self._size = self._admit(None).seek(Cursor(self.epoch), prefetch=False)
            return self._size

    def _next(self, number: int) -> Any:
        """The next batch of pass `number`."""
        with self._residency.gate:
            if number != self._pass:
                raise UsageError(
                    f'This iterator over loader "{self.name}" was replaced by a newer pass. A '
                    "loader has one cursor: use the newest iterator, or add the source twice."
                )
            self._place()
            if self._size is None or self.position < self._size.batches:
                self._go_live()
                if self.position == 0 < len(self) and self._announced is not self._cursor:
                    self._announced = self._cursor
                    self._residency.notify("on_epoch_start", self)
            cursor = self._cursor
            if cursor.position >= len(self):
                self._cursor = cursor.after_stop()
                raise StopIteration
            session, batch, bookmark = self._fetch(cursor)
            try:
                self._cursor = cursor.after_batch(bookmark)
                session.batches += 1
                if self.position == len(self):
                    self._residency.notify("on_epoch_end", self)
            except BaseException:
                # The user never got this batch.
                self._cursor = cursor
                session.batches -= 1
                raise
            return batch

    def _fetch(self, cursor: Cursor) -> tuple[Session, Any, Bookmark | None]:
        """The transformed batch at `cursor`."""
        # A hook may have torn the loader down since it went live.
        session = self._residency.session(self.name) or self._open()
        peeked, session.peeked = session.peeked, None
        if peeked and (peeked[0].epoch, peeked[0].position) == (cursor.epoch, cursor.position):
            return session, peeked[1], peeked[2]
        del peeked
        with self._cleaning_up():
            return session, *self._read(session, cursor)

    def _read(self, session: Session, cursor: Cursor) -> tuple[Any, Bookmark | None]:
        batch, bookmark = session.read(cursor)
        if self._transform is not None:
            at = self._placement
            seed = derive("transform", at.seed, at.rank, cursor.epoch, cursor.position)
            batch = self._transform(batch, seed)
        return batch, bookmark

    def _go_live(self) -> None:
        if self._residency.session(self.name) is None:
            self._open()
            self._residency.notify("on_build", self)

    def _open(self) -> Session:
        if self._estimate is None and self._placement.budget is not None:
            self._run_trial()
        footprint = self._estimate.ceiling if self._estimate else None
        with self._residency.switching():
            hand_over = getattr(self._source, "takes_spares", False)
            self._residency.make_room(footprint, hand_over=hand_over)
            with self._cleaning_up():
                # Another loader's on_teardown hook may have built this one.
                session = self._residency.session(self.name) or self._admit(footprint)
                known = self._size.batches if self._size else 0
                self._size = session.seek(self._cursor.upcoming(known) if known else self._cursor)
        return session

    def _admit(self, footprint: int | None) -> Session:
        shared = self._residency
        session = Session(self._source, self._placement, shared.spares, shared.empty_torch_cache)
        self._residency.admit(self.name, self, session, footprint)
        return session

    def _run_trial(self) -> None:
        """Measure a factory alone on the card, over a few batches that nobody receives."""
        self._residency.make_room(None)
        with self._cleaning_up():
            session = self._admit(None)
            self._size = session.seek(Cursor(self.epoch))
            batch = None
            for position in range(min(TRIAL_BATCHES, self._size.batches)):
                batch = session.read(Cursor(self.epoch, position))[0]
        self._residency.teardown(self.name, report=False)
        self._estimate = from_trial(batch)
        self.record_footprint(session.meter.freed_outside_torch)

    def record_footprint(self, measured: int) -> None:
        """Internal: raise a factory's footprint to what a teardown has just freed."""
        if self._estimate is None or not self._estimate.measured:
            return
        self._estimate = self._estimate.at_least(measured)
        budget = self._placement.budget
        if budget is not None and measured > budget and not self._warned_of_budget:
            self._warned_of_budget = True
            warnings.warn(
                f'Loader "{self.name}" holds {format_size(measured)}, more than the '
                f"memory_budget of {format_size(budget)}. It will run alone. Lower its batch_size "
                "or prefetch_queue_depth, or use a VideoSource, which fits itself to a budget.",
                LifecycleWarning,
                stacklevel=2,
            )

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        """A pipeline that failed is of no more use. The cursor stays, so nothing is lost."""
        try:
            yield
        except BaseException as error:
            explain_out_of_memory(error)
            unpin(error)
            self._residency.teardown(self.name)
            raise

    def __getstate__(self) -> dict[str, Any]:
        # The process that unpickles has a device and a rank of its own.
        return {**self.__dict__, "_placed": False}
