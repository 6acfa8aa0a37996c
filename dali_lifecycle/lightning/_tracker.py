"""Follows a fit, so as to know at any moment from where a checkpoint must resume.

Lightning saves its counters as they stand, which is exact only at a few moments. The rule here is
that work which has not reached the weights is done again, and work which has is not:

| a checkpoint is saved                         | the run goes on with                      |
|-----------------------------------------------|-------------------------------------------|
| before the optimiser has stepped              | the first batch that counts for that step |
| after that, until any validation has finished | the schedulers, then the whole validation |
| after that                                    | the next batch, or the epoch's end        |
| at an epoch's end or start                    | the start of the next epoch to train      |
"""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from .._core.generators import Generators, read_generators
from .._core.patching import require
from .._core.warn import warn
from .._trainers.buffers import BufferCopier, StackedBuffers
from ..manager import PipelineManager

# Keys in the saved state of Lightning's fit loop.
_EPOCHS = "epoch_progress"
_EPOCH_LOOP = "epoch_loop.state_dict"
_BATCHES = "epoch_loop.batch_progress"
_OPTIMISER = "epoch_loop.automatic_optimization.optim_progress"
_LOGGED_STEPS = "_batches_that_stepped"

_Phase = Literal["in batch", "after batch", "validated", "epoch end"]


@dataclass(frozen=True)
class ResumePoint:
    """A moment between two batches or two epochs, with the work that is still due at it."""

    loops: dict[str, Any]
    """The fit loop's state, with no batch half counted."""
    positions: dict[str, Any]
    """The manager's state."""
    generators: Generators
    buffers: StackedBuffers = field(default_factory=dict)
    """The model's buffers at this point, if they may have changed since."""
    updates_due: tuple[tuple[str, bool], ...] = ()
    """The schedulers' updates: "step" or "epoch", and whether it is `ReduceLROnPlateau`'s."""
    validation_due: bool = False
    """Lightning has yet to decide whether to validate after the last batch."""


class FitTracker:
    """The callback calls these methods as a fit goes on, and `point` tells where to resume."""

    def __init__(self, trainer: Any, manager: PipelineManager, cleanup: ExitStack) -> None:
        self._trainer = trainer
        self._manager = manager
        self._loop = trainer.fit_loop.epoch_loop
        require(self._loop, "on_save_checkpoint", "scheduler_progress")
        require(self._loop.batch_progress, "is_last_batch")
        epochs = trainer.fit_loop.epoch_progress.current
        require(epochs, "ready", "started", "processed", "completed")
        require(self._loop, _LOGGED_STEPS, has=lambda it, key: key in it.on_save_checkpoint())
        keys = _EPOCHS, _EPOCH_LOOP, _BATCHES, _OPTIMISER
        require(trainer.fit_loop, *keys, has=lambda it, key: key in it.state_dict())
        self._phase: _Phase | None = None
        self._redo_from: ResumePoint | None = None
        """Where the work began that has not reached the weights yet, if there is any."""
        self._buffers = BufferCopier()
        self._accumulating = False
        self._stepped: set[int] = set()
        """The optimisers that have stepped in this batch."""
        self._before_validation: Generators | None = None
        # The counters as they stood when the present batch began.
        self._batch_epoch = self._global_step = self._logged_steps = 0
        self._scheduler_steps = 0
        """How often schedulers had stepped when the present phase began."""
        for optimiser in trainer.optimizers:
            if isinstance(optimiser, torch.optim.Optimizer):
                hook = optimiser.register_step_post_hook(lambda it, *_: self._stepped.add(id(it)))
                cleanup.enter_context(hook)

    @property
    def epoch(self) -> int:
        """The epoch that is under way or next. `current_epoch` lags in an epoch's last hooks."""
        return int(self._trainer.fit_loop.epoch_progress.current.processed)

    @property
    def in_epoch(self) -> bool:
        return bool(self._trainer.fit_loop.epoch_progress.current.started > self.epoch)

    def resumed(self, validation_due: bool) -> None:
        """A checkpoint has been loaded, and the next one resumes where that one did."""
        self._read_counters()
        self._redo_from = self._now(self.epoch, self.in_epoch, validation_due=validation_due)

    def epoch_starts(self) -> None:
        """Before any other `on_train_epoch_start` hook."""
        self._accumulating = False
        self._redo_from = self._now(self.epoch, in_epoch=False)

    def batch_starts(self) -> None:
        """Before the batch is fetched."""
        self._read_counters()
        self._stepped.clear()
        if not self._accumulating:
            buffers = self._buffers.copy(self._trainer.lightning_module)
            self._redo_from = self._now(self._batch_epoch, buffers=buffers)
        self._phase = "in batch"

    def batch_trained(self) -> None:
        """After the optimiser and the schedulers, before any other `on_train_batch_end` hook."""
        module = self._trainer.lightning_module
        self._accumulating = not (self._has_stepped() or self._trainer.is_last_batch)
        if self._accumulating and not module.automatic_optimization:
            self._accumulating = any(weight.grad is not None for weight in module.parameters())
        self._before_validation = None
        self._enter("after batch")

    def validation_may_start(self) -> None:
        """After every hook of the batch."""
        self._before_validation = read_generators(self._trainer.strategy.root_device)
        self._enter("after batch")

    def validation_ended(self) -> None:
        """Before any other `on_validation_end` hook."""
        self._enter("validated")

    def epoch_ended(self) -> None:
        """Before any other `on_train_epoch_end` hook."""
        # Lightning also ends the epoch in which `max_steps` or `max_time` stops it. A run that
        # resumes from there still has the rest of that epoch to train.
        if self._phase == "in batch" or self._trainer.is_last_batch:
            self._accumulating = False
            self._enter("epoch end")

    def point(self) -> ResumePoint | None:
        """Where a checkpoint that is saved now must resume. None before training has begun."""
        scheduled = self._loop.scheduler_progress.total.ready != self._scheduler_steps
        if self._phase == "in batch" and self._has_stepped():
            return self._after_optimiser(scheduled)
        if self._redo_from is not None or self._phase is None:
            return self._redo_from
        if self._phase == "epoch end":
            updates = () if scheduled else (("epoch", True),)
            return self._now(self._batch_epoch + 1, in_epoch=False, updates_due=updates)
        validation_due = self._phase == "after batch" and not scheduled
        point = self._now(self._batch_epoch, validation_due=validation_due)
        # Lightning counts the step for loggers after validation, as a resumed run will too.
        point.loops[_EPOCH_LOOP][_LOGGED_STEPS] = self._logged_steps + (0 if validation_due else 1)
        if validation_due:
            return replace(point, generators=self._before_validation or point.generators)
        return replace(point, updates_due=() if scheduled else (("step", True),))

    def _after_optimiser(self, scheduled: bool) -> ResumePoint:
        """The weights have changed, so the batch counts as done although its step is not over."""
        trainer = self._trainer
        automatic = trainer.lightning_module.automatic_optimization
        all_stepped = len(self._stepped) == len(trainer.optimizers)
        updates: tuple[tuple[str, bool], ...] = ()
        if automatic and not scheduled:
            updates = (("step", False), ("epoch", False))[: 1 + trainer.is_last_batch]
        elif automatic or trainer.lr_scheduler_configs or not all_stepped:
            warn(
                "This checkpoint is saved in the middle of a step that has already changed the "
                "weights. A resumed run goes on with the next batch, and may miss an update of "
                "another optimiser or a scheduler. Save in on_train_batch_end to resume exactly."
            )
        return self._now(self._batch_epoch, updates_due=updates, validation_due=True)

    def _now(self, epoch: int, in_epoch: bool = True, **fields: Any) -> ResumePoint:
        """The present as a point in `epoch` or just before it, with no batch half done."""
        loops = self._trainer.fit_loop.state_dict()
        begun = epoch + in_epoch
        counts = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        loops[_EPOCHS] = {"total": counts, "current": dict(counts)}
        batches = loops[_BATCHES]
        for progress in (batches, loops[_OPTIMISER]["optimizer"]["step"]):
            for span in ("total", "current"):
                progress[span] = dict.fromkeys(progress[span], progress[span]["ready"])
        if not in_epoch:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        generators = read_generators(self._trainer.strategy.root_device)
        return ResumePoint(loops, self._manager.state_dict(), generators, **fields)

    def _enter(self, phase: _Phase) -> None:
        self._scheduler_steps = self._loop.scheduler_progress.total.ready
        self._phase = phase
        if not self._accumulating:
            self._redo_from = None

    def _read_counters(self) -> None:
        self._batch_epoch = self.epoch
        self._global_step = self._trainer.global_step
        self._logged_steps = self._loop.on_save_checkpoint()[_LOGGED_STEPS]
        self._scheduler_steps = self._loop.scheduler_progress.total.ready

    def _has_stepped(self) -> bool:
        return bool(self._stepped) or self._trainer.global_step != self._global_step
