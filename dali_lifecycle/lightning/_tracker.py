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

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch

from .._core.buffers import BufferCopier
from .._core.generators import Generators, read_generators
from ..errors import LifecycleWarning
from ..manager import PipelineManager
from ._points import (
    LOGGED_STEPS,
    ResumePoint,
    SchedulerUpdate,
    before_epoch,
    between_batches,
    epoch_of,
)

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Phase(Enum):
    IN_BATCH = auto()
    AFTER_BATCH = auto()
    VALIDATED = auto()
    EPOCH_END = auto()


class FitTracker:
    """The callback calls these methods as a fit goes on, and `point` tells where to resume."""

    def __init__(self, trainer: "Trainer", manager: PipelineManager, cleanup: ExitStack) -> None:
        self._trainer = trainer
        self._manager = manager
        self._loop = trainer.fit_loop.epoch_loop
        self._phase: _Phase | None = None
        self._redo_from: ResumePoint | None = None
        """Where the work began that has not reached the weights yet, if there is any."""
        self._buffers = BufferCopier()
        self._accumulating = False
        self._stepped: set[int] = set()
        """The optimisers that have stepped in this batch."""
        self._before_validation: Generators | None = None
        # The counters as they stood when the present batch began.
        self._epoch = self._global_step = self._logged_steps = 0
        self._scheduler_steps = 0
        """How often schedulers had stepped when the present phase began."""
        for optimiser in trainer.optimizers:
            if isinstance(optimiser, torch.optim.Optimizer):
                cleanup.enter_context(optimiser.register_step_post_hook(self._note_step))

    def epoch_starts(self) -> None:
        """Before any other `on_train_epoch_start` hook."""
        self._accumulating = False
        epoch = epoch_of(self._trainer)
        self._redo_from = self._current_point(before_epoch, epoch)

    def resumed_in_epoch(self, validation_due: bool) -> None:
        """A checkpoint from the middle of an epoch has been loaded."""
        self._read_counters()
        point = self._current_point(between_batches, self._epoch)
        self._redo_from = replace(point, validation_due=validation_due)

    def batch_starts(self) -> None:
        """Before the batch is fetched."""
        self._read_counters()
        self._stepped.clear()
        if not self._accumulating:
            point = self._current_point(between_batches, self._epoch)
            buffers = self._buffers.copy(self._trainer.lightning_module)
            self._redo_from = replace(point, buffers=buffers)
        self._phase = _Phase.IN_BATCH

    def batch_trained(self) -> None:
        """After the optimiser and the schedulers, before any other `on_train_batch_end` hook."""
        module = self._trainer.lightning_module
        self._accumulating = not (self._has_stepped() or self._loop.batch_progress.is_last_batch)
        if self._accumulating and not module.automatic_optimization:
            self._accumulating = any(weight.grad is not None for weight in module.parameters())
        self._before_validation = None
        self._enter(_Phase.AFTER_BATCH)

    def validation_may_start(self) -> None:
        """After every hook of the batch."""
        self._before_validation = read_generators(self._trainer.strategy.root_device)
        self._enter(_Phase.AFTER_BATCH)

    def validation_ended(self) -> None:
        """Before any other `on_validation_end` hook."""
        self._enter(_Phase.VALIDATED)

    def epoch_ended(self) -> None:
        """Before any other `on_train_epoch_end` hook."""
        # Lightning also ends the epoch in which `max_steps` or `max_time` stops it. A run that
        # resumes from there still has the rest of that epoch to train.
        if self._phase is _Phase.IN_BATCH or self._loop.batch_progress.is_last_batch:
            self._accumulating = False
            self._enter(_Phase.EPOCH_END)

    def point(self) -> ResumePoint | None:
        """Where a checkpoint that is saved now must resume. None before training has begun."""
        if self._phase is _Phase.IN_BATCH and self._has_stepped():
            return self._after_optimiser()
        if self._redo_from is not None or self._phase is None:
            return self._redo_from
        scheduled = self._loop.scheduler_progress.total.ready != self._scheduler_steps
        if self._phase is _Phase.EPOCH_END:
            point = self._current_point(before_epoch, self._epoch + 1)
            return replace(point, updates_due=() if scheduled else (("epoch", True),))
        point = self._current_point(between_batches, self._epoch)
        # Lightning counts the step for loggers after validation, as a resumed run will too.
        validation_due = self._phase is _Phase.AFTER_BATCH and not scheduled
        logged_steps = self._logged_steps + (0 if validation_due else 1)
        point.loops["epoch_loop.state_dict"][LOGGED_STEPS] = logged_steps
        if validation_due:
            generators = self._before_validation or point.generators
            return replace(point, generators=generators, validation_due=True)
        return replace(point, updates_due=() if scheduled else (("step", True),))

    def _after_optimiser(self) -> ResumePoint:
        """The weights have changed, so the batch counts as done although its step is not over."""
        trainer, batches = self._trainer, self._loop.batch_progress
        updates: tuple[SchedulerUpdate, ...] = ()
        if trainer.lightning_module.automatic_optimization:
            exact = self._loop.scheduler_progress.total.ready == self._scheduler_steps
            if exact:
                updates = (("step", False), ("epoch", False))[: 1 + batches.is_last_batch]
        else:
            exact = len(self._stepped) == len(trainer.optimizers)
            exact = exact and not trainer.lr_scheduler_configs
        if not exact:
            warnings.warn(
                "This checkpoint is saved in the middle of a step that has already changed the "
                "weights. A resumed run goes on with the next batch, and may miss an update of "
                "another optimiser or a scheduler. Save in on_train_batch_end to resume exactly.",
                LifecycleWarning,
                stacklevel=2,
            )
        point = self._current_point(between_batches, self._epoch)
        return replace(point, updates_due=updates, validation_due=True)

    def _current_point(
        self, count: Callable[[dict[str, Any], int], dict[str, Any]], epoch: int
    ) -> ResumePoint:
        return ResumePoint(
            count(self._trainer.fit_loop.state_dict(), epoch),
            self._manager.state_dict(),
            read_generators(self._trainer.strategy.root_device),
        )

    def _enter(self, phase: _Phase) -> None:
        self._scheduler_steps = self._loop.scheduler_progress.total.ready
        self._phase = phase
        if not self._accumulating:
            self._redo_from = None

    def _read_counters(self) -> None:
        self._epoch = epoch_of(self._trainer)
        self._global_step = self._trainer.global_step
        self._logged_steps = self._loop.on_save_checkpoint()[LOGGED_STEPS]
        self._scheduler_steps = self._loop.scheduler_progress.total.ready

    def _note_step(self, optimiser: torch.optim.Optimizer, *_: Any) -> None:
        self._stepped.add(id(optimiser))

    def _has_stepped(self) -> bool:
        return bool(self._stepped) or self._trainer.global_step != self._global_step
