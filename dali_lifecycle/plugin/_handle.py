"""An iterator's pipelines on one device, as their manager and its hooks see them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from .._core.devices import resolve_device
from .._core.source import SpareParts
from .._runtime.gate import one_at_a_time
from .._runtime.managed import TRIAL_BATCHES, Managed
from .._runtime.residency import Residency
from .._runtime.session import Session, close_spares
from ..manager import PipelineManager
from ..pipelines.iterator_driver import Driver
from ..pipelines.iterator_epochs import Place, RestartablePipeline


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
            shared.gate.run_unattended(partial(shared.teardown, self.name, hooks=False))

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
