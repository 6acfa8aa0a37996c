"""The callback and the data module, whose hooks Lightning calls."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .._core.patching import require
from .._core.report import SessionReport
from .._core.state import check_version
from .._trainers.ranks import follow_trainer, from_all_ranks, from_data_ranks
from ..callbacks import Callback
from ..loader import Loader
from ..manager import PipelineManager
from ..memory.usage import explain_out_of_memory
from ._fit import Fit

VERSION = 2
"""Of the callback's part of a checkpoint. The loaders' states in it have their own."""

_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_PACKAGES = [import_module(path) for top, path in _NAMES.items() if find_spec(top)]
if not _PACKAGES:
    raise ImportError("dali_lifecycle.lightning needs Lightning: pip install lightning")
_SIGTERM = tuple(package.utilities.exceptions.SIGTERMException for package in _PACKAGES)

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
    from lightning.pytorch import LightningDataModule as _DataModule
    from lightning.pytorch import LightningModule, Trainer
else:
    # Each package accepts only its own classes, so ours derive from those of both.
    _Callback, _DataModule = (
        type(name, tuple(getattr(it, name) for it in _PACKAGES), {"__module__": __name__})
        for name in ("Callback", "LightningDataModule")
    )


class _ReportQueue(Callback):
    """Keeps reports until a trainer's hook can log them."""

    def __init__(self) -> None:
        self._reports: list[SessionReport] = []

    def on_teardown(self, loader: Loader, report: SessionReport) -> None:
        self._reports.append(report)

    def log(self, trainer: "Trainer") -> None:
        while self._reports:
            figures = asdict(self._reports.pop(0))
            prefix = f"dali/{figures.pop('name')}/"
            busy = figures.pop("busy_seconds")
            figures |= {f"busy_seconds/{stage}": seconds for stage, seconds in busy.items()}
            metrics = {prefix + key: value for key, value in figures.items() if value is not None}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)


class LifecycleCallback(_Callback):
    """Makes Lightning's runs over a manager's loaders exact, and frees the loaders between phases.

    - A checkpoint resumes with the batches, weights and validations of an undisturbed run, also
      one that is saved in mid-step, on an exception or on SLURM's signal.
    - Ranks that share a model replica get the same batches, unless the manager has a `data_group`
      of its own.
    - A short loader that cycles beside a longer one makes new draws in each cycle.
    - Loaders are torn down after each phase and on exceptions. Under a `memory_budget`, they stay
      live until `fit` ends.
    - Their reports are logged as `dali/<loader>/<field>` and `dali/<loader>/busy_seconds/<stage>`.

    Its methods are Lightning's hooks, which the trainer calls.

    Args:
        manager: The manager whose loaders the trainer is given.
    """

    def __init__(self, manager: PipelineManager) -> None:
        self.manager = manager
        self._reports = _ReportQueue()
        self._loaded: dict[str, Any] | None = None
        self._fit: Fit | None = None
        self._will_fit = True
        self._interrupted = False

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Take the data group from the strategy, and begin to collect reports."""
        _follow_strategy(self.manager, trainer)
        self._loaded, self._interrupted, self._will_fit = None, False, stage == "fit"
        if self._fit and self._fit.trainer is not trainer:
            self._fit = None
        # This callback goes first, because another one may save a checkpoint in any hook.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda it: it is not self)  # type: ignore[attr-defined]
        if self._reports not in self.manager.callbacks:
            self.manager.callbacks.append(self._reports)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Free the loaders, and stop collecting reports."""
        if self._fit:
            self._fit.close()
        self._release(trainer)
        if self._reports in self.manager.callbacks:
            self.manager.callbacks.remove(self._reports)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        """Free the loaders, since Lightning skips `teardown` after an exception."""
        explain_out_of_memory(exception)
        # Lightning raises SIGTERM's exception on all ranks. Any other may be this rank's alone.
        self._interrupted = not isinstance(exception, _SIGTERM)
        if (fit := self._running_fit()) and trainer.world_size == 1:
            fit.requeue.handle_if_received()
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Begin to follow the fit, from where a loaded checkpoint left it."""
        loaded, self._loaded = self._loaded, None
        leads = self._fit.leads if self._fit and loaded is None else {}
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
            fit.batch_trained()
        self._reports.log(trainer)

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
        self._release(trainer, unless_budget=True)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Note that the epoch is done, and free the loaders unless there is a budget."""
        if fit := self._running_fit():
            fit.requeue.step_can_be_redone = False
            fit.tracker.epoch_ended()
        self._release(trainer, unless_budget=True)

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
        ranks, generators = [positions], [point.generators if point else None]
        if not self._interrupted:
            ranks = from_data_ranks(self.manager, positions)
            generators = from_all_ranks(generators[0])
        state = {"version": VERSION, "ranks": ranks}
        if self._fit and point:
            state |= {"generators": generators, "point": self._fit.describe(point)}
        return state

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        """Set Lightning's counters in the checkpoint to the point from which it must resume."""
        if self._loaded is None and self._fit and (point := self._fit.tracker.point()):
            require(trainer, "fit_loop", has=lambda _, key: key in checkpoint["loops"])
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

    def _release(self, trainer: "Trainer", *, unless_budget: bool = False) -> None:
        if not unless_budget or self.manager.memory_budget is None:
            self.manager.teardown()
        self._reports.log(trainer)


class LifecycleDataModule(_DataModule):
    """Serves a manager's loaders by name, sharded as the trainer's strategy needs.

    Its methods are Lightning's hooks. They raise `UnknownLoaderError` for a name that the manager
    does not have.

    Args:
        manager: The manager that holds the loaders.
        train: The name of the training loader.
        val: The name of the validation loader, or several. None is "val", if the manager has it.
        test: The name of the test loader, or several. None is "test".
        predict: The name of the loader to predict on, or several. None is "predict".
    """

    def __init__(
        self,
        manager: PipelineManager,
        *,
        train: str = "train",
        val: str | Sequence[str] | None = None,
        test: str | Sequence[str] | None = None,
        predict: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.manager = manager
        self._names = {"train": train, "val": val, "test": test, "predict": predict}

    def train_dataloader(self) -> Loader | list[Loader]:
        """The loader that `train` names."""
        return self._loaders("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        """The loaders that `val` names. None at all, if it was left out and there is no "val"."""
        if self._names["val"] is None and "val" not in self.manager:
            return []
        return self._loaders("val")

    def test_dataloader(self) -> Loader | list[Loader]:
        """The loaders that `test` names."""
        return self._loaders("test")

    def predict_dataloader(self) -> Loader | list[Loader]:
        """The loaders that `predict` names."""
        return self._loaders("predict")

    def _loaders(self, stage: str) -> Loader | list[Loader]:
        if self.trainer is not None:
            _follow_strategy(self.manager, self.trainer)
        names = self._names[stage] or stage
        return self.manager[names] if isinstance(names, str) else [self.manager[n] for n in names]


def _follow_strategy(manager: PipelineManager, trainer: "Trainer") -> None:
    """Shard the manager's loaders as the strategy would shard a `DataLoader`."""
    if layout := trainer.distributed_sampler_kwargs:
        follow_trainer(manager, layout["rank"], layout["num_replicas"])
