"""The loaders' positions in Accelerate's checkpoints.

`register_for_checkpointing` would keep only rank 0's, but a pipeline's state is each rank's own.
"""

import json
import logging
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..errors import ConfigurationError
from ..loader import Loader

_PLACE = ("epoch", "position", "ranks", "batch_size")

log = logging.getLogger("dali_lifecycle")


class Checkpoints:
    """An accelerator's hooks. They wait for no other rank, since scripts may save on one alone."""

    def __init__(self, process: int) -> None:
        self._process = process
        self._loaders: list[Loader] = []

    def add(self, loader: Loader) -> None:
        others = [other for other in self._present() if other is not loader]
        if any(other.name == loader.name for other in others):
            raise ConfigurationError(
                f'Another loader named "{loader.name}" was prepared, and checkpoints tell loaders '
                "apart by name. Give this one another name, or remove() the other from its manager."
            )
        self._loaders = [*others, loader]

    def save(self, models: Any, weights: Any, folder: str) -> None:
        for loader in self._present():
            # Ranks that share a replica write the same file.
            draft = Path(folder, f"dali_lifecycle_{self._process}.part")
            draft.write_text(json.dumps(loader.state_dict()))
            draft.replace(_state_file(folder, loader, loader.data_rank[0]))

    def load(self, models: Any, folder: str) -> None:
        states = [(loader, _read_state(folder, loader)) for loader in self._present()]
        for loader, state in states:
            if state is None:
                log.warning('%s has no position for loader "%s", which stays where it is.',
                            folder, loader.name)  # fmt: skip
            else:
                loader.load_state_dict(state)

    def _present(self) -> list[Loader]:
        return [loader for loader in self._loaders if not loader.removed]


def _read_state(folder: str, loader: Loader) -> dict[str, Any] | None:
    """This rank's state, or rank 0's where its own is missing or left from an earlier save."""
    files = [_state_file(folder, loader, rank) for rank in (loader.data_rank[0], 0)]
    states = [json.loads(file.read_text()) for file in files if file.exists()]
    if not states:
        return None
    own, first = states[0], states[-1]
    state: dict[str, Any] = own if all(own[key] == first[key] for key in _PLACE) else first
    loader.check_state(state)
    return state


def _state_file(folder: str, loader: Loader, data_rank: int) -> Path:
    return Path(folder, f"dali_lifecycle_{quote(loader.name, safe='')}_{data_rank}.json")
