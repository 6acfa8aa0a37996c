"""A loader in the shape that Trainer expects of a DataLoader."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from ..errors import ConfigurationError, StateError
from ..loader import Loader
from ._inputs import ModelInputs


class Batches:
    """Gives a model's inputs, and can start its next pass where a checkpoint left off."""

    def __init__(self, loader: Loader, prepare: Callable[[Any], ModelInputs]) -> None:
        ranks = loader.data_rank[1]
        if ranks > 1 and not loader.placement.pad_shards:
            raise ConfigurationError(
                f'Loader "{loader.name}" has pad_shards=False, but Trainer would hang on ranks of '
                "different lengths. Remove it: a VideoSource's padding is left out of the metrics."
            )
        loader.expect_valid()
        self.loader = loader
        self.batch_size = loader.batch_size
        self.dataset = range(loader.num_samples * ranks)
        self._prepare = prepare
        self._saved: dict[str, Any] | None = None
        self._skip = 0

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def resumed(self, skip: int, saved: dict[str, Any] | None) -> "Batches":
        """Make the next pass leave out its first `skip` batches."""
        self._skip, self._saved = skip, saved
        return self

    def __iter__(self) -> Iterator[ModelInputs]:
        loader, saved = self.loader, self._saved
        skip, self._skip = self._skip, 0
        if saved and skip and (saved["epoch"], saved["position"]) == (loader.epoch, skip):
            loader.load_state_dict(saved)
        # A checkpoint made without this class has no state, and then the number alone must do.
        batches = loader.start_pass(skip or None, valid_only=True)
        return map(self._prepare, batches)


def write_state(checkpoint: str, loader: Loader, state: dict[str, Any], process: int) -> None:
    """Ranks that share a replica write the same file, perhaps each on a disk of its own."""
    draft = Path(checkpoint, f"dali_lifecycle_{process}.part")
    draft.write_text(json.dumps(state))
    draft.replace(_state_file(checkpoint, loader.data_rank[0]))


def resume(checkpoint: str, loader: Loader, accumulated: int) -> dict[str, Any] | None:
    """Load this data rank's state, or else rank 0's, and return it in the loader's own terms.

    Trainer tells its place from its count of steps, each of `accumulated` batches. Under another
    batch size or number of ranks, that must still be where the state goes on.
    """
    rank = loader.data_rank[0]
    file = next(filter(Path.exists, (_state_file(checkpoint, r) for r in (rank, 0))), None)
    if file is None:
        return None
    state = json.loads(file.read_text())
    cursor = loader.check_state(state)
    steps = json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_text())["global_step"]
    epoch, step = divmod(steps, max(1, -(-len(loader) // accumulated)))
    if cursor.upcoming(len(loader)).place[:2] == (epoch, step * accumulated):
        loader.load_state_dict(state)
        return loader.state_dict()
    if cursor.resharded:
        raise StateError(
            f"{checkpoint} was saved on {state['ranks']} ranks of data with batches of "
            f"{state['batch_size']}, and Trainer cannot tell its place on {loader.data_rank[1]} "
            f"with batches of {loader.batch_size}. Keep the samples in a step the same, if need be "
            "through gradient_accumulation_steps, or pass ignore_data_skip=True to start from the "
            "top of an epoch."
        )
    return None


def _state_file(checkpoint: str, data_rank: int) -> Path:
    return Path(checkpoint, f"dali_lifecycle_{data_rank}.json")
