"""Gathering the results of valid samples. Accelerate's own way needs batches of one size."""

from collections.abc import Callable
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from accelerate.state import GradientState, PartialState
from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device

from ._loader import Batches


def gather_for_metrics(
    original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    """Takes the place of `original`, which still serves outside a loop over a prepared loader."""
    active = GradientState().active_dataloader
    if not isinstance(active, Batches):
        return original(input_data, use_gather_object)
    loader, valid = active.loader, active.loader.last_valid

    def valid_rows(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if tensor.shape[:1] == (len(valid),):
            return tensor if all(valid) else tensor[torch.tensor(valid)]
        # Scripts repeat a batch's loss batch_size times, and rely on its being cut to the samples.
        return tensor[: sum(valid)] if tensor.shape[:1] == (loader.batch_size,) else tensor

    try:
        own = recursively_apply(valid_rows, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object and not torch.is_tensor(input_data):
        own = _valid_objects(input_data, valid)
    state = PartialState()
    if state.num_processes == 1:
        return own
    if not use_gather_object:
        own = send_to_device(recursively_apply(torch.atleast_1d, own), "cpu")
    # One rank of each replica is enough.
    by_data_rank = dict(gather_object([(loader.data_rank[0], (own, use_gather_object))]))
    parts, are_objects = zip(*(by_data_rank[rank] for rank in sorted(by_data_rank)), strict=True)
    if any(are_objects):  # A rank with an empty list cannot tell.
        return list(chain.from_iterable(parts))
    return send_to_device(concatenate(parts), state.device)


def _valid_objects(objects: Any, valid: list[bool]) -> Any:
    per_sample = isinstance(objects, list | tuple | np.ndarray) and len(objects) == len(valid)
    return list(compress(objects, valid)) if per_sample and not all(valid) else objects
