"""A loader in the shape that Trainer expects of a DataLoader."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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


def read_state(checkpoint: str, loader: Loader) -> dict[str, Any] | None:
    """This data rank's state, or else rank 0's, checked against the loader."""
    rank, ranks = loader.data_rank
    file = next(filter(Path.exists, (_state_file(checkpoint, r) for r in (rank, 0))), None)
    if file is None:
        return None
    state: dict[str, Any] = json.loads(file.read_text())
    if state.get("ranks") not in (None, ranks):
        raise StateError(
            f"{checkpoint} was saved on {state['ranks']} ranks of data, and Trainer cannot tell "
            f"its place on {ranks}. Restore the number of ranks, or pass "
            "ignore_data_skip=True to start from the top of an epoch."
        )
    loader.check_state(state)
    return state


def _state_file(checkpoint: str, data_rank: int) -> Path:
    return Path(checkpoint, f"dali_lifecycle_{data_rank}.json")
