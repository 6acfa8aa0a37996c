"""The callback that ties a manager to Lightning's trainer."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from .._core.report import SessionReport
from .._core.state import check_version
from ..callbacks import Callback
from ..loader import Loader
from ..manager import PipelineManager
from ..memory.usage import explain_out_of_memory
from ._bases import CallbackBase
from ._fit import Fit
from ._ranks import follow_strategy, gather_states

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

VERSION = 2
"""Of the callback's part of a checkpoint. The loaders' states in it have their own."""


class _ReportQueue(Callback):
    """Keeps reports until a trainer's hook can log them."""

    def __init__(self) -> None:
        self.reports: list[SessionReport] = []

    def on_teardown(self, loader: Loader, report: SessionReport) -> None:
        self.reports.append(report)


class LifecycleCallback(CallbackBase):
    """Makes Lightning's runs over a manager's loaders exact, and frees the loaders between phases.

    - A checkpoint resumes with the batches, weights and validations of an undisturbed run, also
      one that is saved in mid-step, on an exception or on SLURM's signal.
    - Ranks that share a model replica get the same batches, unless the manager has a `data_group`
      of its own.
    - A short loader that cycles beside a longer one makes new draws in each cycle.
    - Loaders are torn down after each phase and on exceptions, and their reports are logged as
      `dali/<loader>/<field>`. Under a `memory_budget`, they stay live until `fit` ends.

    Its methods are Lightning's hooks, which the trainer calls.

    Args:
        manager: The manager whose loaders the trainer is given.
    """

    def __init__(self, manager: PipelineManager) -> None:
        self.manager = manager
        self._queue = _ReportQueue()
        self._loaded: dict[str, Any] | None = None
        self._fit: Fit | None = None
        self._will_fit = True
        self._interrupted = False

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Take the data group from the strategy, and begin to collect reports."""
        follow_strategy(self.manager, trainer)
        self._loaded, self._interrupted = None, False
        if self._fit is not None and self._fit.trainer is not trainer:
            self._fit = None
        self._will_fit = stage == "fit"
        # This callback goes first, because another one may save a checkpoint in any hook.
        others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        if self._queue not in self.manager.callbacks:
            self.manager.callbacks.append(self._queue)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Free the loaders, and stop collecting reports."""
        if self._fit is not None:
            self._fit.close()
        self._release(trainer)
        if self._queue in self.manager.callbacks:
            self.manager.callbacks.remove(self._queue)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        """Free the loaders, since Lightning skips `teardown` after an exception."""
        explain_out_of_memory(exception)
        # Lightning raises SIGTERMException on all ranks. Any other may be this rank's alone.
        self._interrupted = type(exception).__name__ != "SIGTERMException"
        if (fit := self._running_fit()) and trainer.world_size == 1:
            fit.requeue.handle_if_received()
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Begin to follow the fit, from where a loaded checkpoint left it."""
        loaded, self._loaded = self._loaded, None
        leads = self._fit.loaders.leads if self._fit and loaded is None else {}
        self._fit = Fit(trainer, self.manager, leads)
        if loaded is not None:
            self._fit.resume(loaded)

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Note that a checkpoint now resumes with this epoch."""
        if fit := self._running_fit():
            fit.tracker.epoch_starts()

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", *args: Any, **kwargs: Any
    ) -> None:
        """Note that the step can be done again, until its optimiser runs."""
        if fit := self._running_fit():
            fit.requeue.step_can_be_redone = pl_module.automatic_optimization

    def on_before_optimizer_step(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        """Hold SLURM's signal back while the weights change."""
        if fit := self._running_fit():
            fit.requeue.step_can_be_redone = False

    def on_train_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        """Note that the batch is trained, and log new reports."""
        if fit := self._running_fit():
            fit.requeue.step_can_be_redone = False
            fit.loaders.note_cycles()
            fit.tracker.batch_trained()
        self._log(trainer)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Find the batches at which all ranks can answer SLURM's signal."""
        if fit := self._running_fit():
            fit.requeue.validation_starts()

    def on_validation_batch_start(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        """Answer SLURM's signal, if it has come."""
        if fit := self._running_fit():
            fit.requeue.validation_batch_starts()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Note that the validation is done, and free the loaders unless there is a budget."""
        if fit := self._running_fit():
            fit.tracker.validation_ended()
        self._pause(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Note that the epoch is done, and free the loaders unless there is a budget."""
        if fit := self._running_fit():
            fit.requeue.step_can_be_redone = False
            fit.tracker.epoch_ended()
        self._pause(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Free the loaders."""
        if fit := self._running_fit():
            fit.requeue.handle_if_received()
            fit.close()
        self._release(trainer)

    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Free the loaders."""
        self._release(trainer)

    on_predict_end = on_test_end

    def state_dict(self) -> dict[str, Any]:
        """This callback's part of a checkpoint. Every rank must call it, as Lightning does.

        Returns:
            The loaders' positions on each data rank and, once a fit has begun, what else is
            needed to go on exactly. After an exception, only this rank's: others may be gone.
        """
        if self._loaded is not None:
            return self._loaded  # Nothing has been trained since that checkpoint.
        point = self._fit.tracker.point() if self._fit else None
        positions = point.positions if point else self.manager.state_dict()
        own = point.generators if point else None
        ranks, generators = [positions], [own]
        if not self._interrupted:
            ranks, generators = gather_states(self.manager.data_rank[0], positions, own)
        state = {"version": VERSION, "ranks": ranks}
        if self._fit and point:
            state |= {"generators": generators, "point": self._fit.describe(point)}
        return state

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        """Set Lightning's counters in the checkpoint to the point from which it must resume."""
        if self._loaded is None and self._fit and (point := self._fit.tracker.point()):
            checkpoint["loops"]["fit_loop"] = point.loops

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's state until training starts.

        Args:
            state_dict: What `state_dict` returned, in this release or an earlier one.

        Raises:
            StateError: The state is not this callback's, or comes from a later release.
        """
        check_version("LifecycleCallback", state_dict)
        # Lightning also loads checkpoints to evaluate them, and its tuners do so during a fit.
        if self._will_fit and not self._running_fit():
            self._loaded = state_dict

    def __getstate__(self) -> dict[str, Any]:
        # A fit belongs to the trainer of this process.
        return {**self.__dict__, "_fit": None}

    def _running_fit(self) -> Fit | None:
        """The fit that is under way. Validation's hooks also run outside of one."""
        return self._fit if self._fit and self._fit.running else None

    def _pause(self, trainer: "Trainer") -> None:
        if self.manager.memory_budget is None:
            self.manager.teardown()
        self._log(trainer)

    def _release(self, trainer: "Trainer") -> None:
        self.manager.teardown()
        self._log(trainer)

    def _log(self, trainer: "Trainer") -> None:
        while self._queue.reports:
            figures = asdict(self._queue.reports.pop(0))
            prefix = f"dali/{figures.pop('name')}/"
            metrics = {prefix + key: value for key, value in figures.items() if value is not None}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)
