"""The loader: a cursor over a source's epochs, which outlives any pipeline."""

import traceback
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch

from ._core.arguments import whole_number
from ._core.containers import map_leaves
from ._core.cursor import Cursor
from ._core.devices import resolve_device
from ._core.estimate import Estimate
from ._core.ranks import DataGroup
from ._core.seeds import derive
from ._core.shards import EpochSize
from ._core.source import Placement
from ._core.state import LoaderState, Reshards
from ._runtime.gate import one_at_a_time
from ._runtime.iterator import EpochIterator, Sampler
from ._runtime.residency import Residency
from ._runtime.runner import SourceRunner
from ._runtime.samples import BatchLayout, first_sample
from ._runtime.session import Fetched, Session
from ._runtime.stand_ins import StandInWatch
from ._runtime.transform import Transform
from .errors import LifecycleWarning, StateError, UsageError


class Loader:
    """Delivers one source's batches. `PipelineManager.add` makes it.

    Each loop over it is the next epoch. It goes live when a batch is needed, and keeps its place
    through teardowns.
    """

    batch_sampler = None
    """Lightning reads this from whatever has a `sampler`."""

    def __init__(
        self,
        residency: Residency,
        runner: SourceRunner,
        collate: Transform | None,
        transform: Transform | None,
        batch_layout: BatchLayout,
    ) -> None:
        """Internal: use `PipelineManager.add`."""
        self._residency = residency
        self._runner = runner
        self._placed = False
        self._collate = collate
        self._collates_valid_only = False
        self._last_valid: list[bool] = []
        self._transform = transform
        self._batch_layout = batch_layout
        self._stand_ins: StandInWatch | None = None
        self._cursor = Cursor()
        self._pass = 0
        self._announced: Cursor | None = None
        """The cursor for which `on_epoch_start` was last called."""
        self._resets = (0, 0), 0
        """The epoch and position of the last `reset`, and how often in a row it was from there."""
        self._warned_of_resets = False

    @property
    def name(self) -> str:
        """Its name in the manager."""
        return self._runner.name

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._cursor.epoch

    @property
    def position(self) -> int:
        """Batches delivered in this epoch."""
        return self._cursor.position

    @property
    def batch_size(self) -> int:
        """Samples in the largest full batch. A factory may be built briefly to learn it."""
        return self._measure().batch_size

    @property
    def num_samples(self) -> int:
        """Samples that this rank delivers in an epoch."""
        return self._measure().samples

    @property
    def data_size(self) -> int:
        """Internal: samples in an epoch over all ranks, without padding."""
        return self._measure().data_size

    @property
    def sampler(self) -> Sampler:
        """Where trainers look for `set_epoch`."""
        return Sampler(self._set_epoch_as_sampler)

    @property
    def placement(self) -> Placement:
        """Internal: the device, rank and settings that the trainer glue must agree with."""
        return self._runner.placement

    @property
    def batch_layout(self) -> BatchLayout:
        """Internal: which lists in a batch have an entry for each sample."""
        return self._batch_layout

    @property
    def last_valid(self) -> list[bool]:
        """Internal: for each sample of the batch that was delivered last, whether it counts."""
        return self._last_valid

    @property
    def removed(self) -> bool:
        """Internal: whether its manager has forgotten it."""
        return self._runner.removed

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
        return self._residency.data_group.place() or (self.placement.rank, self.placement.ranks)

    @property
    def live_since(self) -> float | None:
        """Internal: the `time.perf_counter()` at which the loader went live, if it is live."""
        return self._residency.live_since(self.name)

    def __len__(self) -> int:
        """Batches that this rank delivers in an epoch."""
        return self._measure().batches

    def __bool__(self) -> bool:
        # Without this, `if loader:` would build a pipeline to learn the length.
        return True

    def __getitem__(self, index: object) -> NoReturn:
        """Raise a `UsageError`: code that indexes a loader takes it for a `Dataset`."""
        raise UsageError(
            f'Loader "{self.name}" gives whole batches in order, and cannot be indexed like a '
            "Dataset. Loop over it in place of a DataLoader, and not inside one. In place of "
            "transformers.Trainer, use dali_lifecycle.transformers.LifecycleTrainer. To see one "
            "sample, call peek_sample()."
        )

    def __repr__(self) -> str:
        status = "live" if self.name in self._residency.live else "not live"
        return f"<Loader {self.name!r}: epoch {self.epoch}, position {self.position}, {status}>"

    def __iter__(self) -> EpochIterator:
        """Start a pass: the next epoch or, right after a load, the rest of the saved one."""
        return self.start_pass()

    @one_at_a_time
    def start_pass(self, position: int | None = None, *, valid_only: bool = False) -> EpochIterator:
        """Internal: `iter`, for trainers.

        The pass begins at `position`. With `valid_only`, `collate` is given only the valid samples
        of a batch that has any, since nobody could take the others out of what it makes.
        """
        self._cursor = self._cursor.for_new_pass()
        if position is not None and position != self.position:
            self.check_skip(position)
            self._cursor = Cursor(self.epoch, min(position, len(self)), lead=self._cursor.lead)
        if self._collate and valid_only != self._collates_valid_only:
            self._collates_valid_only = valid_only
            if session := self._runner.session:
                session.peeked = None
        self._pass += 1
        return EpochIterator(partial(self._next_of_pass, self._pass))

    @one_at_a_time
    def run(self) -> Any:
        """Deliver one batch, without an iterator.

        Returns:
            The next batch.

        Raises:
            StopIteration: Once at an epoch's end. The call after that starts the next epoch.
            PipelineError: The pipeline failed. The next call tries the same batch again.
        """
        if self._cursor.ended:
            iter(self)
        return self._next()

    @one_at_a_time
    def peek_sample(self) -> Any:
        """Look at the next batch without consuming it. What was live before is live after.

        Returns:
            A copy of its first sample, in the structure of the batch. Where a `collate` has packed
            the samples into a tensor without a row for each, that tensor comes whole.

        Raises:
            UsageError: This rank's epoch is empty.
        """
        with self._residency.visit(self.name, report=True):
            self.build()
            size = self._measure()
            if size.batches == 0:
                raise UsageError(
                    f'Loader "{self.name}" has no batch to peek at: its epoch is empty on this '
                    "rank. Check drop_last, pad_shards and the size of the data."
                )
            cursor = self._cursor.upcoming(size.batches)
            session, fetched = self._fetch(cursor)
            session.peeked = cursor, fetched
            sample = first_sample(fetched.batch, len(fetched.valid), self._batch_layout)
            del fetched  # The teardown that may follow can then return its memory.
            return sample

    @one_at_a_time
    def reset(self) -> None:
        """Go back to this epoch's first batch, to repeat it. A new loop needs no reset."""
        if self.position and self._resets_every_epoch():
            warnings.warn(
                f'Loader "{self.name}" is reset() after every epoch, so it repeats epoch '
                f"{self.epoch} with the same order and draws. Remove the reset(): "
                "a new loop is a new epoch. To repeat one on purpose, call set_epoch().",
                LifecycleWarning,
                stacklevel=6,
            )
        self._cursor = self._cursor.top_of(self.epoch)

    @one_at_a_time
    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, keeping a position just loaded for it.

        Args:
            epoch: Counted from 0.

        Raises:
            ConfigurationError: It is not a whole number of at least 0.
        """
        self._cursor = self._cursor.for_epoch(whole_number("epoch", epoch, 0))

    @one_at_a_time
    def build(self) -> None:
        """Go live now, and start to prefetch.

        Raises:
            PipelineError: The pipeline could not be built.
        """
        self._place()
        self._runner.go_live(self, self._cursor)

    def teardown(self) -> None:
        """Give everything back and keep the cursor.

        In a signal handler, this is done when the call that the signal interrupted ends.
        """
        if not self._runner.removed:
            self._residency.release([self.name])

    @one_at_a_time
    def estimate(self) -> Estimate:
        """Tell the GPU memory that this loader takes when live. A factory is built for a trial.

        Returns:
            The bytes, part by part.
        """
        self._place()
        if self._runner.estimate is None:
            with self._residency.visit(self.name, report=False):
                self._runner.run_trial(self, self.epoch)
        assert self._runner.estimate is not None
        return self._runner.estimate

    def state_dict(self) -> dict[str, Any]:
        """Save the cursor. This builds nothing, and works in signal handlers and after `close()`.

        Returns:
            Small plain data, which JSON and `torch.load(weights_only=True)` accept.
        """
        return self._state().to_dict()

    @one_at_a_time
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move the cursor to a saved place.

        A video source goes on under another batch size or number of ranks. At an epoch's end, any
        loader does.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateError: The state does not fit this loader. Nothing is changed.
        """
        self._cursor = self._cursor_from(state)

    @one_at_a_time
    def check_state(self, state: Mapping[str, Any]) -> Cursor:
        """Internal: the cursor or the `StateError` of `load_state_dict`. Nothing is loaded."""
        return self._cursor_from(state)

    def check_skip(self, batches: int) -> None:
        """Internal: refuse a count of batches that dates from before a change of their size."""
        if self._cursor.resharded and batches != self.position:
            raise StateError(
                f'Loader "{self.name}" has resumed at batch {self.position} under another batch '
                "size or number of ranks, so skipping to another would lose or repeat samples. "
                "Leave skip_first_batches out: the loader goes on from its state."
            )

    def expect_valid(self) -> None:
        """Internal: the trainer relies on `valid`, so warn if the transform drops that key."""
        self._stand_ins = self._stand_ins or StandInWatch(self._runner)

    def _set_epoch_as_sampler(self, epoch: int) -> None:
        """Lightning would end a resumed epoch by its old count of batches, unless that is reset."""
        self.set_epoch(epoch)
        if self._cursor.resharded and (state := self._state()).begun and not state.finished:
            callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if any(str(module).endswith(".loops.fit_loop") for module in callers):
                raise StateError(
                    f'Loader "{self.name}" resumes in mid-epoch under another batch size or number '
                    "of ranks, so Lightning would miscount its batches. Add "
                    "LifecycleCallback(manager) to the trainer that saves and the one that resumes."
                )

    def _resets_every_epoch(self) -> bool:
        """Count a reset, and tell the first time that the user seems to reset after each epoch."""
        place, size = (self.epoch, self.position), self._runner.size
        count = self._resets[1] + 1 if self._resets[0] == place else 1
        self._resets = place, count
        finished = size is not None and self.position >= size.batches
        # A loop may also end after a fixed number of steps. A reset after one batch is harmless.
        habit = count >= 2 if finished else count >= 3 and self.position > 1
        if not habit or self._warned_of_resets:
            return False
        self._warned_of_resets = True
        return True

    def _state(self) -> LoaderState:
        cursor, size = self._cursor, self._runner.size
        lead = {"lead": list(cursor.lead)} if cursor.lead else {}
        return LoaderState(
            kind=self._runner.source.kind,
            seed=self.placement.seed,
            data_size=size.data_size if size else None,
            batch_size=size.batch_size if size else None,
            batches=size.batches if size else None,
            ranks=self.placement.ranks if size else None,
            epoch=cursor.epoch,
            position=cursor.position,
            ended=cursor.ended,
            bookmark=(cursor.bookmark or {}) | lead or None,
            identity=dict(self._runner.source.identity),
        )

    def _cursor_from(self, state: Mapping[str, Any]) -> Cursor:
        saved, source = LoaderState.parse(self.name, state), self._runner.source
        saved.require(self.name, kind=source.kind, seed=self.placement.seed)
        if saved.ranks is None:
            return saved.cursor
        self._place()
        size, ranks = self._measure(), self.placement.ranks
        # An epoch_size is each rank's, so the size of the data may follow the number of ranks.
        if (saved.data_size or 0) * ranks != size.data_size * saved.ranks:
            saved.require(self.name, data_size=size.data_size)
        saved.require_identity(self.name, source.identity)
        cursor = saved.cursor
        if not saved.is_split_like(self._state()):
            if moved := self._reshard(saved):
                return replace(moved, resharded=True)
            saved.require(self.name, ranks=ranks, batch_size=size.batch_size)
        if cursor.ended or cursor.position > size.batches:
            # With pad_shards=False, the rank that saved may have had a batch more or fewer.
            return replace(cursor, position=size.batches, bookmark=None)
        return cursor

    def _reshard(self, saved: LoaderState) -> Cursor | None:
        """Translate a state of another batch size or number of ranks, if that can be done."""
        if isinstance(source := self._runner.source, Reshards):
            return source.reshard(self.placement, saved)
        if saved.finished:
            return replace(saved.cursor, position=len(self), bookmark=None)
        return None if saved.begun else saved.cursor

    def _place(self) -> None:
        """Read device and rank at the first use, and again if a process group starts later."""
        runner, old = self._runner, self.placement
        runner.require_present()
        rank, ranks = self.data_rank
        regrouped = (rank, ranks) != (old.rank, old.ranks)
        if self._placed and not regrouped:
            return
        self._residency.clear([self.name])
        device = resolve_device(self._residency.device)
        placement = replace(old, device=device, rank=rank, ranks=ranks)
        size, estimate = runner.source.size(placement), runner.source.estimate(placement)
        before, loaded = self._state(), self._cursor.loaded
        if regrouped or size is not None:
            runner.size = size
        runner.placement, runner.estimate, self._placed = placement, estimate, True
        if regrouped and before.ranks and (self.position or loaded):
            moved = self._reshard(before) or self._cursor.top_of(self.epoch)
            self._cursor = replace(moved, loaded=loaded)

    def _measure(self) -> EpochSize:
        if self._runner.size is not None and self._residency.gate.closed:
            return self._runner.size
        return self._measure_now()

    @one_at_a_time
    def _measure_now(self) -> EpochSize:
        self._place()
        return self._runner.measure(self, self.epoch)

    @one_at_a_time
    def _next_of_pass(self, number: int) -> Any:
        if number != self._pass:
            raise UsageError(
                f'This iterator over loader "{self.name}" was replaced by a newer pass. A '
                "loader has one cursor: use the newest iterator, or add the source twice."
            )
        return self._next()

    def _next(self) -> Any:
        self._place()
        size = self._runner.size
        if size is None or self.position < size.batches:
            self._runner.go_live(self, self._cursor)
            if self.position == 0 < len(self) and self._announced is not self._cursor:
                self._announced = self._cursor
                self._residency.notify("on_epoch_start", self)
        cursor, batches = self._cursor, len(self)
        if cursor.position >= batches:
            self._cursor = cursor.after_stop()
            raise StopIteration
        session, (batch, bookmark, self._last_valid) = self._fetch(cursor)
        try:
            session.batches += 1
            # Run deferred teardowns before the cursor moves, so that a failure loses no batch.
            self._residency.gate.run_deferred()
            self._cursor = cursor.after_batch(bookmark)
            if self.position == batches:
                self._residency.notify("on_epoch_end", self)
        except BaseException:
            # The user never got this batch.
            self._cursor = cursor
            session.batches -= 1
            raise
        return batch

    def _fetch(self, cursor: Cursor) -> tuple[Session, Fetched]:
        """The transformed batch at `cursor`."""
        # A hook may have torn the loader down since it went live.
        session = self._runner.session or self._runner.open(self, self._cursor)
        peeked, session.peeked = session.peeked, None
        if peeked and peeked[0].place == cursor.place:
            return session, peeked[1]
        del peeked
        with self._runner.cleaning_up():
            return session, self._read(session, cursor)

    def _read(self, session: Session, cursor: Cursor) -> Fetched:
        batch, bookmark, valid = session.read(cursor)
        at = self.placement
        place = at.seed, at.rank, cursor.epoch, cursor.position
        if self._collate is not None:
            if self._collates_valid_only and any(valid):
                batch, valid = list(compress(batch, valid)), [True] * sum(valid)
            with session.waiting("collate"):
                batch = self._collate(batch, derive("collate", *place), at.device)
                batch = map_leaves(partial(_moved_to, at.device), batch)
        if self._transform is not None:
            marks = batch.get("valid") if isinstance(batch, dict) and not self._collate else None
            with session.waiting("transform"):
                batch = self._transform(batch, derive("transform", *place), at.device)
            if self._stand_ins is not None and marks is not None:
                self._stand_ins.check(marks, batch, cursor)
        return Fetched(batch, bookmark, valid)

    def __getstate__(self) -> dict[str, Any]:
        # The process that unpickles has a device and a rank of its own.
        return {**self.__dict__, "_placed": False}


def _moved_to(device: torch.device, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # A copy to the CPU that does not block would be read before it is there.
    return value.to(device, non_blocking=device.type == "cuda")
