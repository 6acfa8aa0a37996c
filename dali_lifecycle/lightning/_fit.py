"""One call of `fit`: its hooks into Lightning's loop, what it saves, and how it resumes."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from .._core.buffers import changed_buffers, swap_buffers, unstacked
from .._core.generators import set_generators
from .._core.patching import patched, require
from ..manager import PipelineManager
from ._loaders import TrainingLoaders
from ._points import BATCHES, LOGGED_STEPS, OPTIMISER, ResumePoint, in_epoch
from ._ranks import own_generators
from ._requeue import RequeueSignal
from ._tracker import FitTracker

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LOOP_ATTRIBUTES = (
    "advance", "batch_progress", "on_advance_end", "on_iteration_done", "on_run_start",
    "on_save_checkpoint", "scheduler_progress", "update_lr_schedulers", "val_loop",
)  # fmt: skip
_SAVED = ("epoch_progress", "epoch_loop.state_dict", BATCHES, OPTIMISER)


class Fit:
    """Made in `on_train_start`. It outlives the fit, because users also save after one."""

    def __init__(self, trainer: "Trainer", manager: PipelineManager, leads: dict[int, int]) -> None:
        self.trainer = trainer
        self.running = True
        self._manager = manager
        self._loop = loop = trainer.fit_loop.epoch_loop
        require(loop, *_LOOP_ATTRIBUTES)
        require(loop, LOGGED_STEPS, has=lambda it, key: key in it.on_save_checkpoint())
        require(trainer.fit_loop, *_SAVED, has=lambda it, key: key in it.state_dict())
        self._cleanup = ExitStack()
        self.tracker = FitTracker(trainer, manager, self._cleanup)
        self.requeue = RequeueSignal(trainer, self._cleanup)
        self.loaders = TrainingLoaders(trainer, leads)
        # Lightning keeps this dict up to date. Asking for it after an exception can fail.
        self._metrics = trainer.callback_metrics
        self._resuming = self._validation_due = False
        # No callback runs just before a batch is fetched, or just after the last hook of a batch.
        self._lightning_advance, self._lightning_start = loop.advance, loop.on_run_start
        self._cleanup.enter_context(
            patched(loop, advance=self._advance, on_run_start=self._start_epoch)
        )

    def close(self) -> None:
        """Remove the hooks from Lightning's loop. Calling it again does nothing."""
        self.running = False
        self._cleanup.close()

    def describe(self, point: ResumePoint) -> dict[str, Any]:
        """What `resume` needs beyond Lightning's own checkpoint, as plain data."""
        metrics = {k: v.detach().cpu() for k, v in self._metrics.items() if torch.is_tensor(v)}
        return {
            "buffers": changed_buffers(self.trainer.lightning_module, unstacked(point.buffers)),
            "updates_due": list(point.updates_due),
            "validation_due": point.validation_due,
            "leads": dict(self.loaders.leads),
            "metrics": metrics,
        }

    def resume(self, saved: dict[str, Any]) -> None:
        """Restore a checkpoint's `ResumePoint`. If it has none, Lightning's own rules apply."""
        self.loaders.resume(self._manager, saved["ranks"])
        trainer, device = self.trainer, self.trainer.strategy.root_device
        epochs = trainer.fit_loop.epoch_progress.current
        if (point := saved.get("point")) is None:
            self._resuming = not epochs.ready  # It was saved before training began.
            return
        self._resuming, self._validation_due = True, point["validation_due"]
        self.loaders.leads = point["leads"]
        swap_buffers(trainer.lightning_module, point["buffers"])
        if generators := own_generators(saved["generators"]):
            set_generators(generators, device)
        # Schedulers, early stopping and checkpoints may monitor a metric from before the save.
        self._metrics.update({name: value.to(device) for name, value in point["metrics"].items()})
        # An update that is due between epochs belongs to the one that has ended.
        with patched(epochs, completed=epochs.completed - (0 if in_epoch(trainer) else 1)):
            for interval, on_plateau in point["updates_due"]:
                self._loop.update_lr_schedulers(interval, update_plateau_schedulers=on_plateau)
        if in_epoch(trainer):
            self.tracker.resumed_in_epoch(self._validation_due)
        else:
            self.tracker.epoch_starts()

    def _start_epoch(self, fetcher: Any) -> None:
        self._lightning_start(fetcher)
        self.loaders.epoch_starts()
        if self._resuming:
            self._resuming = False
            # While its loops are restarting, Lightning guesses what was left to do, and skips
            # validations and plateau schedulers. The point says what was left.
            for loop in (self.trainer.fit_loop, self._loop, self._loop.val_loop):
                loop.on_iteration_done()
            if self._validation_due:
                self.tracker.validation_may_start()
                self._loop.on_advance_end(fetcher)

    def _advance(self, fetcher: Any) -> None:
        self.tracker.batch_starts()
        self.requeue.handle_if_received()
        self._lightning_advance(fetcher)
        self.tracker.validation_may_start()
