"""What Trainer does not restore from its own checkpoints: a loader's place, and some weights."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from .._trainers.ranks import read_state
from ..errors import StateError
from ..loader import Loader

STATE_STEM = "dali_lifecycle"


def resume(checkpoint: str, loader: Loader, accumulated: int) -> dict[str, Any] | None:
    """Load the checkpoint's state, and return it as the loader now counts its batches.

    Trainer tells its place from its count of steps, each of `accumulated` batches. Under another
    batch size or number of ranks, that must still be where the state goes on.
    """
    if (state := read_state(checkpoint, STATE_STEM, loader)) is None:
        return None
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


def load_renamed_weights(model: Any, checkpoint: str, result: Any) -> Any:
    """Load what the `result` of `load_state_dict` lists as missing, and return what still is.

    Models such as Qwen2-VL are saved under the names that their first release had.
    `from_pretrained` translates those back, while Trainer goes on with untrained weights.
    """
    stock = type(model).__module__.startswith("transformers.")
    if not (stock and result.missing_keys and result.unexpected_keys):
        return result
    with torch.random.fork_rng(devices=[]):
        saved, report = type(model).from_pretrained(
            checkpoint, dtype="auto", output_loading_info=True
        )
    found = set(result.missing_keys) - set(report["missing_keys"])
    weights = {name: value for name, value in saved.state_dict().items() if name in found}
    model.load_state_dict(weights, strict=False)
    missing = [name for name in result.missing_keys if name not in weights]
    return result._replace(missing_keys=missing, unexpected_keys=list(report["unexpected_keys"]))
