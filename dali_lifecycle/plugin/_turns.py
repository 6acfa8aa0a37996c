"""Giving a drop-in iterator its managers, and running its calls within their turns."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from nvidia.dali import Pipeline

from .._core import tally
from .._core.devices import on_device, resolve_device
from .._core.report import SessionReport
from .._core.source import SpareParts
from .._dali.failures import translated
from .._dali.private.video_operators import is_installed
from .._runtime.gate import one_at_a_time
from .._runtime.managed import TRIAL_BATCHES, Managed
from .._runtime.residency import Residency
from .._runtime.samples import BatchLayout, first_sample
from .._runtime.session import Session, close_spares
from ..errors import ConfigurationError, DeviceError, UsageError
from ..manager import PipelineManager
from ..memory.pools import release_dali
from ..pipelines.iterator_driver import Driver
from ..pipelines.iterator_epochs import Place, RestartablePipeline, adopt_factory, adopt_object
from ..pipelines.runner import BuildContext

_numbers = itertools.count(1)
_default_managers: dict[torch.device, PipelineManager] = {}


class IteratorSession(Session):
    """The iterator takes its batches from the pipelines, which know their own places."""

    def __init__(
        self, name: str, residency: Residency, pipelines: Sequence[RestartablePipeline]
    ) -> None:
        device = resolve_device(residency.device)
        super().__init__(name, device, residency.spares, residency.empty_torch_cache)
        self._pipelines = pipelines
        self.before_trial: dict[RestartablePipeline, Place] = {}
        """The places to which the pipelines go back when the session ends."""

    @property
    def torch_bytes(self) -> int:
        return sum(pipeline.torch_bytes for pipeline in self._pipelines)

    def end(self, *, keep_spares: bool) -> SessionReport:
        report = super().end(keep_spares=keep_spares)
        tally.note_freed(report.freed_bytes)
        return report

    def close_pipelines(self, keep: SpareParts | None) -> None:
        with ExitStack() as steps:
            while self.before_trial:
                pipeline, place = self.before_trial.popitem()
                steps.callback(pipeline.rewind, place)
            for pipeline in self._pipelines:
                steps.callback(pipeline.park, keep if pipeline is self._pipelines[0] else None)


class IteratorHandle(Managed[IteratorSession]):
    """What a `Callback` is given in place of a loader when the event is an iterator's."""

    def __init__(
        self, name: str, manager: PipelineManager, driver: Driver, own: list[RestartablePipeline]
    ) -> None:
        super().__init__(manager.residency, name)
        self.manager, self._driver, self._pipelines = manager, driver, own
        for pipeline in own:
            pipeline.wake = self.wake

    @property
    def epoch(self) -> int:
        return self._driver.epoch

    @property
    def position(self) -> int:
        return self._driver.position

    @one_at_a_time
    def build(self) -> None:
        self._go_live()

    def wake(self) -> None:
        """Be live when this returns, even if a hook tears the iterator down at once."""
        self.build()
        if self._session is None:
            self._open()

    def abandon(self) -> None:
        """Free the memory of an iterator that the script has dropped."""
        shared = self._residency
        if self.name in shared.live:
            shared.gate.run_from_finalizer(partial(shared.teardown, self.name, hooks=False))

    def __len__(self) -> int:
        return self._driver.batches

    def __repr__(self) -> str:
        return f"<{self.name}: epoch {self.epoch}, position {self.position}>"

    @property
    def _takes_spares(self) -> bool:
        return any(pipeline.has_readers for pipeline in self._pipelines)

    def _new_session(self) -> IteratorSession:
        return IteratorSession(self.name, self._residency, self._pipelines)

    def _start(self, session: IteratorSession) -> None:
        budget = self._residency.budget
        with session.building():
            for pipeline in self._pipelines:
                pipeline.budget = budget and budget // len(self._pipelines)
                if not _runs_outside_turns(self._driver):
                    pipeline.resume(session.spares)
            close_spares(session.spares)
        session.epoch_batches = self._driver.batches or TRIAL_BATCHES

    def _read_trial(self, session: IteratorSession) -> None:
        self._start(session)
        free = [each for each in self._pipelines if not each.stays and not each.peeking]
        session.before_trial = {pipeline: pipeline.place for pipeline in free}
        for _ in range(min(TRIAL_BATCHES, session.epoch_batches)):
            for pipeline in free:
                with session.waiting(), suppress(StopIteration):
                    pipeline.share_outputs()
                    pipeline.release_outputs()


class Turns:
    """One iterator under its managers, of which it has one for each device.

    `next`, `reset`, `checkpoints` and `peek_sample` are the iterator's calls, each within a turn.
    """

    def __init__(self, iterator: Any, base: Any, given: Any, manager: Any, prepare: bool) -> None:
        if not (manager is None or isinstance(manager, PipelineManager)):
            raise ConfigurationError(f"manager must be a PipelineManager or None, not {manager!r}.")
        given = list(given) if isinstance(given, list | tuple) else [given]
        if not given:
            raise ConfigurationError("pipelines is empty. Pass at least one pipeline.")
        self.name = f"{type(iterator).__name__} {next(_numbers)}"
        pipelines = [_adopt(self.name, each, manager) for each in given]
        managers = [_manager_for(pipeline, manager) for pipeline in pipelines]
        self.driver = Driver(iterator, base, pipelines, bool(prepare))
        tally.note_replaced(base.__name__)
        self.handles = []
        # Gates are always entered in the order of their devices, so threads cannot deadlock.
        for shared in sorted(set(managers), key=lambda each: str(each.device)):
            own = [p for p, its in zip(pipelines, managers, strict=True) if its is shared]
            self.handles.append(handle := IteratorHandle(self.name, shared, self.driver, own))
            weakref.finalize(iterator, handle.abandon).atexit = False
        self._residencies = [handle.manager.residency for handle in self.handles]
        self.next = self._in_turn(self._next)
        self.reset = self._in_turn(self._reset)
        self.peek_sample = self._in_turn(self._peek_sample)
        self.checkpoints = self._in_turn(self.driver.checkpoints, moves=False)

    def start(self, *arguments: Any) -> None:
        """Call DALI's constructor, whose `arguments` follow the pipelines."""
        driver, counters = self.driver, self.driver.counters
        base, iterator = driver.base, driver.iterator()
        base.__init__(iterator, driver.pipelines, *arguments, prepare_first_batch=False)
        counters.check_compatible()
        driver.batches = base.__len__(iterator) if counters.size > 0 else 0
        # A checkpoint from an epoch's end moves on to the next epoch while it is prepared.
        if driver.restored and (counters.size < 0 or counters.epoch_is_over):
            self._in_turn(self._prepare_unseen)()

    def _in_turn(self, call: Callable[[], Any], *, moves: bool = True) -> Callable[[], Any]:
        """A call that moves nothing still works once a manager is closed."""
        if moves and self.driver.pipelines[0].wants_checkpoints:
            call = partial(self.driver.moving, call)
        for handle in reversed(self.handles):
            gate = handle.manager.residency.gate
            call = partial(gate.run, call, handle, even_if_closed=not moves)
        return call

    def _next(self) -> Any:
        driver = self.driver
        driver.follow_epochs()
        if not driver.counters.epoch_is_over:
            for handle in self.handles:
                handle.build()
            if driver.before_call == []:
                driver.remember_checkpoints()
            self._announce("on_epoch_start")
        with self._undone_on_failure():
            with self._letting_others_run():
                driver.prepare()
            sessions = [live for each in self._residencies if (live := each.session(self.name))]
            with ExitStack() as timers, self._letting_others_run():
                for session in sessions:
                    timers.enter_context(session.waiting())
                batch = driver.fetch()
            if batch is not None:
                for session in sessions:
                    session.batches += 1
                # A teardown that a signal asked for comes first, so that it costs no batch.
                for residency in self._residencies:
                    residency.gate.run_deferred()
                driver.position += 1
            if driver.position and (batch is None or driver.counters.epoch_is_over):
                driver.before_call = None  # The hook sees the iterator after this batch.
                self._announce("on_epoch_end")
        if batch is None:
            driver.follow_epochs()
            raise StopIteration
        return batch

    def _reset(self) -> None:
        with self._undone_on_failure(), self._letting_others_run():
            self.driver.reset()

    def _prepare_unseen(self) -> None:
        with self._temporarily_live(report=False), self._undone_on_failure():
            self.driver.prepare()

    def _peek_sample(self) -> Any:
        with self._temporarily_live(report=True), self._undone_on_failure():
            iterator, batch = self.driver.iterator(), self.driver.peek()
            layout = BatchLayout(iterator.output_map)
            sample = first_sample(batch, iterator.batch_size, layout) if batch else None
            del batch  # The teardown that may follow can then return its memory.
        if sample is None:
            raise UsageError(
                f'"{self.name}" has no batch to peek at. Check last_batch_policy and the size of '
                "the data. If its pipeline stays on the GPU, call reset() at an epoch's end first."
            )
        return sample

    @contextmanager
    def _letting_others_run(self) -> Iterator[None]:
        with ExitStack() as gates:
            if _runs_outside_turns(self.driver):
                for residency in reversed(self._residencies):
                    gates.enter_context(residency.gate.stepping_aside())
            yield

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        undo = self.driver.undoing()
        try:
            with ExitStack() as teardowns:
                for residency in self._residencies:
                    teardowns.enter_context(residency.teardown_on_error(self.name))
                yield
        except BaseException:
            if self.driver.can_rewind:
                undo()
            raise

    @contextmanager
    def _temporarily_live(self, *, report: bool) -> Iterator[None]:
        with ExitStack() as visits:
            for residency in self._residencies:
                visits.enter_context(residency.temporarily_live(self.name, report=report))
            yield

    def _announce(self, hook: str) -> None:
        """Call a hook, once in an epoch."""
        if hook not in self.driver.announced:
            self.driver.announced |= {hook}
            for handle in self.handles:
                handle.manager.residency.notify(hook, handle)


def _runs_outside_turns(driver: Driver) -> bool:
    """An unedited script's Python source may wait for an iterator on another thread.

    A pipeline object with such a source stays on the GPU, where no teardown touches it.
    """
    return is_installed() and all(pipeline.stays for pipeline in driver.pipelines)


def _adopt(name: str, given: Any, manager: PipelineManager | None) -> RestartablePipeline:
    # Asking torch for the current device would start CUDA, after which DALI cannot fork workers.
    asked = (manager.device if manager else None) or torch.device("cpu")
    with on_device(asked), translated(name, "could not be built", "Correct the pipeline."):
        if isinstance(given, Pipeline):
            pipeline = adopt_object(name, given)
        elif callable(given):
            device = resolve_device(manager.device if manager else None)
            rank, ranks = (manager or _default_manager(device)).data_rank
            seed = manager.residency.seed if manager else 0
            pipeline = adopt_factory(name, given, BuildContext(device.index, seed, rank, ranks))
        else:
            raise ConfigurationError(
                "pipelines must be a DALI pipeline, a factory that returns one, or a list of "
                f"those, not {type(given).__name__}. A video source goes to PipelineManager.add."
            )
    release_dali()
    return pipeline


def _manager_for(pipeline: RestartablePipeline, manager: PipelineManager | None) -> PipelineManager:
    """The manager that was asked for, if the pipeline is on its device, or the device's own."""
    index = pipeline.device_id
    if manager is None:
        return _default_manager(torch.device("cpu" if index is None else f"cuda:{index}"))
    if index not in (None, (device := resolve_device(manager.device)).index):
        raise DeviceError(
            f'A pipeline of "{pipeline.runner.name}" has device_id={index}, but its manager is on '
            f"{device}. Pass a manager of that device, or none."
        )
    return manager


def _default_manager(device: torch.device) -> PipelineManager:
    manager = _default_managers.get(device)
    if manager is None or manager.residency.gate.closed or manager.residency.gate.forked:
        manager = _default_managers[device] = PipelineManager(device)
    manager.residency.switches.adapts = is_installed()
    return manager
