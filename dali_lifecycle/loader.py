"""The loader: a cursor over a source's epochs, which outlives any pipeline."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, compress, repeat
from typing import Any, NoReturn, cast

import torch

from ._core.arguments import whole_number
from ._core.containers import map_leaves
from ._core.devices import DataGroup, resolve_device
from ._core.epochs import Cursor, EpochSize
from ._core.report import Estimate
from ._core.seeds import derive
from ._core.source import Placement, Source
from ._core.state import LoaderState
from ._core.warn import Once
from ._runtime.gate import one_at_a_time
from ._runtime.managed import TRIAL_BATCHES, Managed
from ._runtime.residency import Residency
from ._runtime.samples import BatchLayout, first_sample
from ._runtime.session import Fetched, StreamSession
from ._runtime.transform import StandInWatch, Transform
from .errors import StateError, UsageError


class Sampler:
    """Stands where a `DataLoader` has its sampler, for code that calls `set_epoch` there."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch)


class Loader(Managed[StreamSession]):
    """Delivers one source's batches. `PipelineManager.add` makes it.

    Each loop over it is the next epoch. It goes live when a batch is needed, and keeps its place
    through teardowns.
    """

    batch_sampler = None
    """Internal: Lightning reads this from whatever has a `sampler`."""

    def __init__(
        self,
        residency: Residency,
        source: Source,
        placement: Placement,
        collate: Transform | None,
        transform: Transform | None,
        batch_layout: BatchLayout,
    ) -> None:
        """Internal: use `PipelineManager.add`."""
        super().__init__(residency, placement.name)
        self.placement = placement
        """Internal: the device, rank and settings that a trainer must agree with."""
        self.batch_layout = batch_layout
        """Internal: which lists in a batch have an entry for each sample."""
        self.last_valid: list[bool] = []
        """Internal: for each sample of the batch that was delivered last, whether it counts."""
        self._source = source
        self._size: EpochSize | None = None
        self._placed = False
        self._collate = collate
        self._collates_valid_only = False
        self._transform = transform
        self._stand_ins: StandInWatch | None = None
        self._cursor = Cursor()
        self._pass = 0
        """Counts the calls of `iter`. Only the newest iterator is valid."""
        self._announced: Cursor | None = None
        """The cursor for which `on_epoch_start` was last called."""
        self._resets = (0, 0), 0
        """The epoch and position of the last `reset`, and how often in a row it was from there."""
        self._once = Once()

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

    def __len__(self) -> int:
        """Batches that this rank delivers in an epoch."""
        return self._measure().batches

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

    def __iter__(self) -> Iterator[Any]:
        """Start a pass: the next epoch or, right after a load, the rest of the saved one."""
        return self.start_pass()

    @one_at_a_time
    def start_pass(self, position: int | None = None, *, valid_only: bool = False) -> Iterator[Any]:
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
            if session := self._session:
                session.peeked = None
        self._pass += 1
        # Unlike a generator, `map` can go on after an exception. `chain` keeps an ended pass ended.
        return chain(map(self._next_of_pass, repeat(self._pass)))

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
        with self._residency.temporarily_live(self.name, report=True):
            self.build()
            size = self._measure()
            if size.batches == 0:
                raise UsageError(
                    f'Loader "{self.name}" has no batch to peek at: its epoch is empty on this '
                    "rank. Check drop_last, pad_shards and the size of the data."
                )
            cursor = self._cursor.upcoming(size.batches)
            session, fetched = self._fetch(cursor)
            session.keep_peeked(cursor, fetched)
            sample = first_sample(fetched.batch, len(fetched.valid), self.batch_layout)
            del fetched  # The teardown that may follow can then return its memory.
            return sample

    @one_at_a_time
    def reset(self) -> None:
        """Go back to this epoch's first batch, to repeat it. A new loop needs no reset."""
        if self.position:
            self._warn_if_reset_every_epoch()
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

        A source with a data set, workers or `augment` prefetches only from its first batch on,
        since the script may still change them.

        Raises:
            PipelineError: The pipeline could not be built.
        """
        self._place()
        self._go_live()

    @one_at_a_time
    def estimate(self) -> Estimate:
        """Tell the GPU memory that this loader takes when live. A factory is built for a trial.

        Returns:
            The bytes, part by part.
        """
        self._place()
        if self._footprint.estimate is None:
            with self._residency.temporarily_live(self.name, report=False):
                self._run_trial()
        assert self._footprint.estimate is not None
        return self._footprint.estimate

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
        self._cursor = self.check_state(state)

    @one_at_a_time
    def check_state(self, state: Mapping[str, Any]) -> Cursor:
        """Internal: the cursor or the `StateError` of `load_state_dict`. Nothing is loaded."""
        saved, source = LoaderState.parse(self.name, state), self._source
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

    def check_skip(self, batches: int) -> None:
        """Internal: refuse a count of batches that dates from before a change of their size."""
        if self._cursor.resharded and batches != self.position:
            raise StateError(
                f'Loader "{self.name}" has resumed at batch {self.position} under another batch '
                "size or number of ranks, so skipping to another would lose or repeat samples. "
                "Leave skip_first_batches out: the loader goes on from its state."
            )

    def economise(self) -> None:
        """Internal: the next read opens a stream whose look-ahead does not grow."""
        if hasattr(self._source, "stop_growing") and self._source.stop_growing():
            if session := self._residency.session(self.name, use=False):
                session.close_pipelines(None)
            self._footprint.estimate = self._source.estimate(self.placement)

    def expect_valid(self) -> None:
        """Internal: the trainer relies on `valid`, so warn if the transform drops that key."""
        self._stand_ins = self._stand_ins or StandInWatch(self._source)

    def _set_epoch_as_sampler(self, epoch: int) -> None:
        """Lightning would end a resumed epoch by its old count of batches, unless that is reset."""
        self.set_epoch(epoch)
        state = self._state() if self._cursor.resharded else None
        if state and state.begun and not state.finished and _called_by_lightning_fit():
            raise StateError(
                f'Loader "{self.name}" resumes in mid-epoch under another batch size or number '
                "of ranks, so Lightning would miscount its batches. Add "
                "LifecycleCallback(manager) to the trainer that saves and the one that resumes."
            )

    def _warn_if_reset_every_epoch(self) -> None:
        place = self.epoch, self.position
        count = self._resets[1] + 1 if self._resets[0] == place else 1
        self._resets = place, count
        finished = self._size is not None and self.position >= self._size.batches
        # A loop may also end after a fixed number of steps. A reset after one batch is harmless.
        if count >= 2 if finished else count >= 3 and self.position > 1:
            self._once.warn(
                "reset",
                f'Loader "{self.name}" is reset() after every epoch, so it repeats epoch '
                f"{self.epoch} with the same order and draws. Remove the reset(): "
                "a new loop is a new epoch. To repeat one on purpose, call set_epoch().",
            )

    def _state(self) -> LoaderState:
        cursor, size = self._cursor, self._size
        lead = {"lead": list(cursor.lead)} if cursor.lead else {}
        return LoaderState(
            kind=self._source.kind,
            seed=self.placement.seed,
            data_size=size.data_size if size else None,
            batch_size=size.batch_size if size else None,
            batches=size.batches if size else None,
            ranks=self.placement.ranks if size else None,
            epoch=cursor.epoch,
            position=cursor.position,
            ended=cursor.ended,
            bookmark=(cursor.bookmark or {}) | lead or None,
            identity=dict(self._source.identity),
        )

    def _reshard(self, saved: LoaderState) -> Cursor | None:
        """Translate a state of another batch size or number of ranks, if that can be done."""
        if hasattr(self._source, "reshard"):
            return cast(Cursor | None, self._source.reshard(self.placement, saved))
        if saved.finished:
            return replace(saved.cursor, position=len(self), bookmark=None)
        return None if saved.begun else saved.cursor

    def _place(self) -> None:
        """Read device and rank at the first use, and again if a process group starts later."""
        self._require_present()
        old = self.placement
        rank, ranks = self.data_rank
        regrouped = (rank, ranks) != (old.rank, old.ranks)
        if self._placed and not regrouped:
            return
        self._residency.ensure_torn_down([self.name])
        device = resolve_device(self._residency.device)
        placement = replace(old, device=device, rank=rank, ranks=ranks)
        size, estimate = self._source.size(placement), self._source.estimate(placement)
        before, loaded = self._state(), self._cursor.loaded
        if regrouped or size is not None:
            self._size = size
        self.placement, self._footprint.estimate, self._placed = placement, estimate, True
        if regrouped and before.ranks and (self.position or loaded):
            moved = self._reshard(before) or self._cursor.top_of(self.epoch)
            self._cursor = replace(moved, loaded=loaded)

    def _measure(self) -> EpochSize:
        if self._size is not None and self._residency.gate.closed:
            return self._size
        return self._measure_now()

    @one_at_a_time
    def _measure_now(self) -> EpochSize:
        self._place()
        if self._size is None:
            shared = self._residency
            with (
                shared.temporarily_live(self.name, report=False),
                shared.switching(),
                shared.teardown_on_error(self.name),
            ):
                shared.make_room(None, keep_spares=self._takes_spares)
                self._size = self._admit().seek(Cursor(self.epoch), prefetch=False)
        return self._size

    @property
    def _takes_spares(self) -> bool:
        return self._source.takes_spares

    def _new_session(self) -> StreamSession:
        shared = self._residency
        return StreamSession(self._source, self.placement, shared.spares, shared.empty_torch_cache)

    def _start(self, session: StreamSession) -> None:
        known = self._size.batches if self._size else 0
        self._size = session.seek(self._cursor.upcoming(known) if known else self._cursor)

    def _read_trial(self, session: StreamSession) -> Any:
        self._size, batch = session.seek(Cursor(self.epoch)), None
        for position in range(min(TRIAL_BATCHES, self._size.batches)):
            batch = session.read(Cursor(self.epoch, position)).batch
        return batch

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
        size = self._size
        if size is None or self.position < size.batches:
            self._go_live()
            if self.position == 0 < len(self) and self._announced is not self._cursor:
                self._announced = self._cursor
                self._residency.notify("on_epoch_start", self)
        cursor, batches = self._cursor, len(self)
        if cursor.position >= batches:
            self._cursor = cursor.after_stop()
            raise StopIteration
        session, (batch, bookmark, self.last_valid) = self._fetch(cursor)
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

    def _fetch(self, cursor: Cursor) -> tuple[StreamSession, Fetched]:
        """The transformed batch at `cursor`."""
        # A hook may have torn the loader down since it went live.
        session = self._session or self._open()
        peeked, session.peeked = session.peeked, None
        if peeked and peeked[0].place == cursor.place:
            return session, peeked[1]
        del peeked
        with self._residency.teardown_on_error(self.name):
            return session, self._read(session, cursor)

    def _read(self, session: StreamSession, cursor: Cursor) -> Fetched:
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
                self._stand_ins.check(marks, batch, at, cursor)
        return Fetched(batch, bookmark, valid)

    def __getstate__(self) -> dict[str, Any]:
        # The process that unpickles has a device and a rank of its own.
        return {**self.__dict__, "_placed": False}


def _called_by_lightning_fit() -> bool:
    packages = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
    trainers = tuple(package.Trainer for package in packages)
    callers: Any = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return any(isinstance(caller, trainers) and caller.training for caller in callers)


def _moved_to(device: torch.device, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # A copy to the CPU that does not block would be read before it is there.
    return value.to(device, non_blocking=device.type == "cuda")
