"""The points of a fit from which a run can go on exactly, and how Lightning counts them."""

from dataclasses import dataclass, field
from typing import Any

from .._core.buffers import StackedBuffers
from .._core.generators import Generators

BATCHES = "epoch_loop.batch_progress"
OPTIMISER = "epoch_loop.automatic_optimization.optim_progress"
LOGGED_STEPS = "_batches_that_stepped"
"""The key under which Lightning saves the step number that loggers see."""

SchedulerUpdate = tuple[str, bool]
"""An interval, "step" or "epoch", and whether the update is that of `ReduceLROnPlateau`."""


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
    updates_due: tuple[SchedulerUpdate, ...] = ()
    validation_due: bool = False
    """Lightning has yet to decide whether to validate after the last batch."""


def epoch_of(trainer: Any) -> int:
    """The epoch that is under way or comes next. `current_epoch` lags in an epoch's last hooks."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def in_epoch(trainer: Any) -> bool:
    """Whether an epoch is under way."""
    return bool(trainer.fit_loop.epoch_progress.current.started > epoch_of(trainer))


def between_batches(loops: dict[str, Any], epoch: int) -> dict[str, Any]:
    """Change a fit loop's state so that `epoch` is under way, and no batch is half done."""
    counts = {"ready": epoch + 1, "started": epoch + 1, "processed": epoch, "completed": epoch}
    loops["epoch_progress"] = {"total": counts, "current": dict(counts)}
    optimiser = loops[OPTIMISER]["optimizer"]
    for progress in (loops[BATCHES], optimiser["step"]):
        for span in ("total", "current"):
            progress[span] = dict.fromkeys(progress[span], progress[span]["ready"])
    return loops


def before_epoch(loops: dict[str, Any], epoch: int) -> dict[str, Any]:
    """Change a fit loop's state so that every epoch before `epoch` is done, and it is next."""
    loops = between_batches(loops, epoch)
    for counts in loops["epoch_progress"].values():
        counts.update(ready=epoch, started=epoch)
    batches = loops[BATCHES]
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return loops
