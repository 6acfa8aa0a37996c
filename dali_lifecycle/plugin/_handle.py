"""An iterator's pipelines on one device, as their manager and its hooks see them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from .._core.cursor import Cursor
from .._core.devices import resolve_device
from .._core.shards import EpochSize
from .._core.source import Identity, Placement, SpareParts
from .._runtime.gate import one_at_a_time
from .._runtime.runner import TRIAL_BATCHES, SourceRunner
from ..manager import PipelineManager
from ._restartable import Place, RestartablePipeline


class IteratorHandle:
    """What a `Callback` is given in place of a loader when the event is an iterator's.

    Attributes:
        name: The iterator's name in `manager.live` and in reports.
        epoch: How often the iterator has been reset at an epoch's end.
        position: Batches delivered since then.
    """

    def __init__(
        self, name: str, manager: PipelineManager, pipelines: Sequence[RestartablePipeline]
    ) -> None:
        self.name = name
        self.epoch = self.position = 0
        self.manager = manager
        self._residency = shared = manager.residency
        self.source = _Pipelines(pipelines)
        device = resolve_device(shared.device)
        placement = Placement(name, device, 0, 1, shared.seed, False, False, shared.budget)
        self.runner = SourceRunner(shared, self.source, placement)

    @property
    def live_since(self) -> float | None:
        return self._residency.live_since(self.name)

    @one_at_a_time
    def build(self) -> None:
        """Go live now, and start to prefetch."""
        self.runner.go_live(self, Cursor())

    def teardown(self) -> None:
        """Give everything back, and keep the place."""
        self._residency.release([self.name])

    def wake(self) -> None:
        """Be live when this returns, even if a hook tears the iterator down at once."""
        self.build()
        if self.runner.session is None:
            self.runner.open(self, Cursor())

    def abandon(self) -> None:
        """Free the memory of an iterator that the script has dropped."""
        shared = self._residency
        if self.name in shared.live:
            shared.gate.run_unattended(partial(shared.teardown, self.name, hooks=False))

    def __len__(self) -> int:
        return self.source.batches

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{self.name}: epoch {self.epoch}, position {self.position}>"


class _Pipelines:
    """Meets the `Source` protocol. The pipelines know their own places, so cursors are unused."""

    kind = "iterator"

    def __init__(self, pipelines: Sequence[RestartablePipeline]) -> None:
        self._pipelines = pipelines
        self.identity: Identity = {}
        self.takes_spares = any(pipeline.has_readers for pipeline in pipelines)
        self.batches = 0
        """In an epoch, or 0 where only the pipeline knows."""

    def size(self, placement: Placement) -> None:
        return None

    def estimate(self, placement: Placement) -> None:
        return None

    def open(
        self, placement: Placement, cursor: Cursor, spares: SpareParts | None = None
    ) -> "_Stream":
        for pipeline in self._pipelines:
            pipeline.budget = placement.budget and placement.budget // len(self._pipelines)
        return _Stream(self._pipelines, self.batches or TRIAL_BATCHES, spares or {})


class _Stream:
    """The iterator takes its batches from the pipelines directly. Only a trial calls `read`."""

    spans_epochs = True

    def __init__(
        self, pipelines: Sequence[RestartablePipeline], batches: int, spares: SpareParts
    ) -> None:
        self.hands_over = pipelines[0].has_readers
        self._spares = {key: spares.pop(key) for key in list(spares)}
        """Kept until `start`, which is when the pipelines are built."""
        self.size = EpochSize(batches, 1, batches)
        self._pipelines = pipelines
        self._before_trial: dict[RestartablePipeline, Place] = {}

    @property
    def torch_bytes(self) -> int:
        return sum(pipeline.torch_bytes for pipeline in self._pipelines)

    def start(self) -> None:
        for pipeline in self._pipelines:
            pipeline.resume(self._spares)
        self._close_spares()

    def read(self) -> tuple[None, None]:
        for pipeline in self._pipelines:
            if not pipeline.stays and not pipeline.peeking:
                self._before_trial.setdefault(pipeline, pipeline.place)
                with suppress(StopIteration):
                    pipeline.share_outputs()
                    pipeline.release_outputs()
        return None, None

    def close(self, keep: SpareParts | None = None) -> None:
        with ExitStack() as steps:
            steps.callback(self._close_spares)
            while self._before_trial:
                pipeline, place = self._before_trial.popitem()
                steps.callback(pipeline.rewind, place)
            for pipeline in self._pipelines:
                steps.callback(pipeline.park, keep if pipeline is self._pipelines[0] else None)

    def _close_spares(self) -> None:
        while self._spares:
            self._spares.popitem()[1].close()
