"""Glue for Lightning, under either of its names: `lightning` and `pytorch_lightning`."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from ._core.devices import process_group
from ._core.report import SessionReport
from ._core.state import VERSION, check_version
from .callbacks import Callback
from .loader import Loader
from .manager import PipelineManager
from .memory.usage import explain_out_of_memory

__all__ = ["LifecycleCallback", "LifecycleDataModule"]


def _base(name: str) -> type:
    """Each package accepts only its own classes, and either may be imported after this module."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    bases = [getattr(import_module(path), name) for top, path in packages.items() if find_spec(top)]
    if not bases:
        raise ImportError("dali_lifecycle.lightning needs Lightning: pip install lightning")
    return type(name, tuple(bases), {"__module__": __name__})


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
    from lightning.pytorch import LightningDataModule as _DataModule
    from lightning.pytorch import LightningModule, Trainer
else:
    _Callback, _DataModule = _base("Callback"), _base("LightningDataModule")


class _Inbox(Callback):
    """Keeps reports until a trainer's hook can log them."""

    def __init__(self) -> None:
        self.reports: list[SessionReport] = []

    def on_teardown(self, loader: Loader, report: SessionReport) -> None:
        self.reports.append(report)


class LifecycleCallback(_Callback):
    """Frees the loaders after each phase and on exceptions, and logs their reports.

    It also puts every rank's positions into checkpoints, so that no rank has to replay an epoch.
    Under a `memory_budget`, loaders stay live until `fit` ends.
    """

    def __init__(self, manager: PipelineManager) -> None:
        self.manager = manager
        self._inbox = _Inbox()
        self._saved: list[dict[str, Any]] = []

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if self._inbox not in self.manager.callbacks:
            self.manager.callbacks.append(self._inbox)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._release(trainer)
        if self._inbox in self.manager.callbacks:
            self.manager.callbacks.remove(self._inbox)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        explain_out_of_memory(exception)
        self.teardown(trainer, pl_module, "")

    def on_train_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        self._log(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._pause(trainer)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._pause(trainer)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._release(trainer)

    on_test_end = on_predict_end = on_train_end

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and keeps what rank 0 returns."""
        states: list[Any] = [self.manager.state_dict()]
        if (group := process_group()) is not None:
            own, states = states[0], [None] * group[1]
            torch.distributed.all_gather_object(states, own)
        return {"version": VERSION, "ranks": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("LifecycleCallback", state_dict)
        self._saved = state_dict["ranks"]

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Lightning has by now given rank 0's state to the training loaders of every rank."""
        saved, self._saved = self._saved, []
        rank, ranks = process_group() or (0, 1)
        if len(saved) == ranks:
            for name, state in saved[rank]["loaders"].items():
                if name in self.manager and 0 < self.manager[name].position == state["position"]:
                    self.manager[name].load_state_dict(state)
        elif saved and isinstance(loader := trainer.train_dataloader, Loader):
            # Lightning counts batches of the old size, and would end this epoch at the wrong one.
            progress = trainer.fit_loop.epoch_loop.batch_progress.current
            if trainer.fit_loop.restarting and progress.ready:
                shift = loader.position - progress.ready
                for counter, value in asdict(progress).items():
                    setattr(progress, counter, max(0, value + shift))

    def _pause(self, trainer: "Trainer") -> None:
        if self.manager.memory_budget is None:
            self.manager.teardown()
        self._log(trainer)

    def _release(self, trainer: "Trainer") -> None:
        self.manager.teardown()
        self._log(trainer)

    def _log(self, trainer: "Trainer") -> None:
        while self._inbox.reports:
            figures = asdict(self._inbox.reports.pop(0))
            prefix = f"dali/{figures.pop('name')}/"
            metrics = {prefix + key: value for key, value in figures.items() if value is not None}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)


class LifecycleDataModule(_DataModule):
    """Serves a manager's loaders by name. Each name defaults to its stage's, if that exists."""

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
        return self._loaders("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        if self._names["val"] is None and "val" not in self.manager:
            return []
        return self._loaders("val")

    def test_dataloader(self) -> Loader | list[Loader]:
        return self._loaders("test")

    def predict_dataloader(self) -> Loader | list[Loader]:
        return self._loaders("predict")

    def _loaders(self, stage: str) -> Loader | list[Loader]:
        names = self._names[stage] or stage
        return self.manager[names] if isinstance(names, str) else [self.manager[n] for n in names]
