"""One call of `fit`: its hooks into Lightning's loop, what it saves, and how it resumes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from .._core.devices import process_group
from .._core.generators import set_generators
from .._core.patching import patched, require
from .._trainers.buffers import changed_buffers, swap_buffers, unstacked
from .._trainers.ranks import refuse_whole_videos
from ..loader import Loader
from ..manager import PipelineManager
from ._requeue import RequeueSignal
from ._tracker import FitTracker, ResumePoint


class Fit:
    """Made in `on_train_start`. It outlives the fit, because users also save after one."""

    def __init__(self, trainer: Any, manager: PipelineManager, leads: dict[int, int]) -> None:
        self.trainer = trainer
        self.running = True
        self.leads = leads
        """How many epochs each loader is ahead of Lightning, by its place in the training data.

        Under `max_size_cycle`, a short loader goes through several epochs in one of Lightning's.
        """
        self._manager = manager
        for loader in self._loaders():
            refuse_whole_videos(loader)
        require(trainer.fit_loop, "epoch_loop", "epoch_progress", "on_iteration_done")
        self._loop = loop = trainer.fit_loop.epoch_loop
        require(loop, "advance", "on_advance_end", "on_iteration_done", "on_run_start")
        require(loop, "batch_progress", "update_lr_schedulers", "val_loop")
        self._cleanup = ExitStack()
        self.tracker = FitTracker(trainer, manager, self._cleanup)
        self.requeue = RequeueSignal(trainer, self._cleanup)
        # Lightning keeps this dict up to date. Asking for it after an exception can fail.
        self._metrics = trainer.callback_metrics
        self._resuming = self._validation_due = False
        self._resumed_states: list[dict[str, Any]] = []
        # No callback runs just before a batch is fetched, or just after the last hook of a batch.
        self._lightning_advance, self._lightning_start = loop.advance, loop.on_run_start
        hooks = patched(loop, advance=self._advance, on_run_start=self._start_epoch)
        self._cleanup.enter_context(hooks)

    def close(self) -> None:
        """Remove the hooks from Lightning's loop. Calling it again does nothing."""
        self.running = False
        self._cleanup.close()

    def batch_trained(self) -> None:
        self.requeue.step_can_be_redone = False
        for place, loader in enumerate(self._loaders()):
            self.leads[place] = max(0, loader.epoch - self.tracker.epoch)
        self.tracker.batch_trained()

    def describe(self, point: ResumePoint) -> dict[str, Any]:
        """What `resume` needs beyond Lightning's own checkpoint, as plain data."""
        metrics = {k: v.detach().cpu() for k, v in self._metrics.items() if torch.is_tensor(v)}
        return {
            "buffers": changed_buffers(self.trainer.lightning_module, unstacked(point.buffers)),
            "updates_due": list(point.updates_due),
            "validation_due": point.validation_due,
            "leads": dict(self.leads),
            "metrics": metrics,
        }

    def resume(self, saved: dict[str, Any]) -> None:
        """Restore a checkpoint's `ResumePoint`. If it has none, Lightning's own rules apply."""
        self._resume_loaders(saved["ranks"])
        trainer, device = self.trainer, self.trainer.strategy.root_device
        epochs = trainer.fit_loop.epoch_progress.current
        if (point := saved.get("point")) is None:
            self._resuming = not epochs.ready  # It was saved before training began.
            return
        self._resuming, self._validation_due = True, point["validation_due"]
        self.leads = point["leads"]
        swap_buffers(trainer.lightning_module, point["buffers"])
        rank, ranks = process_group() or (0, 1)
        if len(generators := saved["generators"]) == ranks:
            set_generators(generators[rank], device)
        elif generators[0]["seed"] == torch.initial_seed():
            set_generators(generators[0], device)  # This rank was seeded as rank 0 was.
        # Schedulers, early stopping and checkpoints may monitor a metric from before the save.
        self._metrics.update({name: value.to(device) for name, value in point["metrics"].items()})
        # An update that is due between epochs belongs to the one that has ended.
        with patched(epochs, completed=epochs.completed - (0 if self.tracker.in_epoch else 1)):
            for interval, on_plateau in point["updates_due"]:
                self._loop.update_lr_schedulers(interval, update_plateau_schedulers=on_plateau)
        self.tracker.resumed(self._validation_due)

    def _resume_loaders(self, saved: list[dict[str, Any]]) -> None:
        """Give each loader its own rank's state. Lightning has given rank 0's to all ranks."""
        manager, (rank, ranks) = self._manager, self._manager.data_rank
        own = [it for it in self._loaders() if it.name in manager and manager[it.name] is it]
        for loader in own:
            state = saved[rank]["loaders"].get(loader.name) if len(saved) == ranks else None
            if state and 0 < loader.position == state["position"]:
                loader.load_state_dict(state)
        if not self.tracker.in_epoch:
            return
        self._resumed_states = [loader.state_dict() for loader in self._loaders()]
        first = saved[0]["loaders"]
        if any(it.name in first and it.check_state(first[it.name]).resharded for it in own):
            self._count_from(max(own, key=len))
        for loader in own:  # Lightning's count is right now, so none is marked as resharded.
            loader.load_state_dict(loader.state_dict())

    def _count_from(self, loader: Loader) -> None:
        """Set Lightning's batch counter to the loader's position, which counts other batches."""
        batches = self._loop.batch_progress.current
        if batches.ready or loader.position < len(loader):
            shift = loader.position - batches.ready
            for counter, value in asdict(batches).items():
                setattr(batches, counter, max(0, value + shift))

    def _start_epoch(self, fetcher: Any) -> None:
        self._lightning_start(fetcher)
        self._set_epochs()
        if self._resuming:
            self._resuming = False
            # While its loops are restarting, Lightning guesses what was left to do, and skips
            # validations and plateau schedulers. The point says what was left.
            for loop in (self.trainer.fit_loop, self._loop, self._loop.val_loop):
                loop.on_iteration_done()
            if self._validation_due:
                self.tracker.validation_may_start()
                self._loop.on_advance_end(fetcher)

    def _set_epochs(self) -> None:
        """Lightning has just set every loader to its epoch. Correct those that are ahead of it."""
        resumed, self._resumed_states = self._resumed_states, []
        # Lightning says that it turns shuffling off to overfit, but can only for a DataLoader.
        overfits = self.trainer.overfit_batches > 0
        for place, loader in enumerate(self._loaders()):
            if resumed:
                if overfits or resumed[place]["epoch"] > loader.epoch:
                    loader.load_state_dict(resumed[place])
            elif overfits:
                loader.set_epoch(0)
            elif lead := self.leads.get(place):
                loader.set_epoch(self.tracker.epoch + lead)

    def _advance(self, fetcher: Any) -> None:
        self.tracker.batch_starts()
        self.requeue.handle_if_received()
        self._lightning_advance(fetcher)
        self.tracker.validation_may_start()

    def _loaders(self) -> list[Loader]:
        return list(_loaders_in(self.trainer.train_dataloader))


def _loaders_in(data: Any) -> Iterator[Loader]:
    """The loaders among the training data, which may be one, or nested lists and dicts."""
    if isinstance(data, Loader):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for part in data.values() if isinstance(data, Mapping) else data:
            yield from _loaders_in(part)
