"""Keeps the training loaders at the epochs and positions that Lightning's loop stands for."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..loader import Loader
from ..manager import PipelineManager
from ._points import epoch_of, in_epoch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainingLoaders:
    """The loaders among a fit's training data, which may be one, or nested lists and dicts."""

    def __init__(self, trainer: "Trainer", leads: Mapping[int, int]) -> None:
        self.leads = dict(leads)
        """How many epochs each loader is ahead of Lightning, by its place in the training data.

        Under `max_size_cycle`, a short loader goes through several epochs in one of Lightning's.
        """
        self._trainer = trainer
        self._resumed: list[dict[str, Any]] = []

    def resume(self, manager: PipelineManager, saved: list[dict[str, Any]]) -> None:
        """Give each loader its own rank's state. Lightning has given rank 0's to all ranks."""
        rank, ranks = manager.data_rank
        own = [loader for loader in self._loaders() if _is_of(manager, loader)]
        for loader in own:
            state = saved[rank]["loaders"].get(loader.name) if len(saved) == ranks else None
            if state and 0 < loader.position == state["position"]:
                loader.load_state_dict(state)
        if in_epoch(self._trainer):
            self._resumed = [loader.state_dict() for loader in self._loaders()]
            if any(_is_resharded(loader, saved[0]["loaders"].get(loader.name)) for loader in own):
                self._count_from(max(own, key=len))
            for loader in own:  # Lightning's count is right now, so none is marked as resharded.
                loader.load_state_dict(loader.state_dict())

    def epoch_starts(self) -> None:
        """Lightning has just set every loader to its epoch. Correct those that are ahead of it."""
        resumed, self._resumed = self._resumed, []
        # Lightning says that it turns shuffling off to overfit, but can only for a DataLoader.
        overfits = self._trainer.overfit_batches > 0  # type: ignore[attr-defined]
        for place, loader in enumerate(self._loaders()):
            if resumed:
                if overfits or resumed[place]["epoch"] > loader.epoch:
                    loader.load_state_dict(resumed[place])
            elif overfits:
                loader.set_epoch(0)
            elif lead := self.leads.get(place):
                loader.set_epoch(epoch_of(self._trainer) + lead)

    def note_cycles(self) -> None:
        """After each batch, record how many epochs each loader is ahead of Lightning."""
        for place, loader in enumerate(self._loaders()):
            self.leads[place] = max(0, loader.epoch - epoch_of(self._trainer))

    def _count_from(self, loader: Loader) -> None:
        """Set Lightning's batch counter to the loader's position, which counts other batches."""
        batches = self._trainer.fit_loop.epoch_loop.batch_progress
        if batches.current.ready or loader.position < len(loader):
            shift = loader.position - batches.current.ready
            for counter, value in asdict(batches.current).items():
                setattr(batches.current, counter, max(0, value + shift))

    def _loaders(self) -> list[Loader]:
        return list(_loaders_in(self._trainer.train_dataloader))


def _is_of(manager: PipelineManager, loader: Loader) -> bool:
    return loader.name in manager and manager[loader.name] is loader


def _is_resharded(loader: Loader, state: dict[str, Any] | None) -> bool:
    return state is not None and loader.check_state(state).resharded


def _loaders_in(data: Any) -> Iterator[Loader]:
    if isinstance(data, Loader):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for part in data.values() if isinstance(data, Mapping) else data:
            yield from _loaders_in(part)
