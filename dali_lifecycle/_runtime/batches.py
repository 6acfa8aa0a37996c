"""What happens to a batch between the source and the user."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._core.arguments import call_with, required_parameters
from ..errors import ConfigurationError, PipelineError


class Transform:
    """A user's function of a batch, or of a batch and a generator."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ConfigurationError(f"transform must be a function of a batch, not {function!r}.")
        inspected = function.forward if isinstance(function, torch.nn.Module) else function
        required = required_parameters(inspected)
        if len(required) > 2:
            raise ConfigurationError(
                f"transform requires {len(required)} arguments, but is given the batch and at "
                "most a torch.Generator. Bind the others with functools.partial."
            )
        self._function = function
        self._is_random = len(required) == 2

    def __call__(self, batch: Any, seed: int) -> Any:
        try:
            if self._is_random:
                return call_with(self._function, batch, torch.Generator().manual_seed(seed))
            return self._function(batch)
        except StopIteration as error:
            raise PipelineError(
                "transform raised StopIteration, which would silently cut the epoch short. "
                "Check the iterators that it draws from."
            ) from error


def first_sample(batch: Any) -> Any:
    """A copy of the first sample, in the structure of the batch."""
    if isinstance(batch, Mapping):
        return {key: _first_of_output(value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        values = [_first_of_output(value) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return _first_of_output(batch)


def _first_of_output(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return (output[0] if output.ndim else output).clone()
    if isinstance(output, np.ndarray) and output.ndim:
        return output[0].copy()
    if isinstance(output, list) and output:
        # A ragged output: one entry a sample.
        return output[0].clone() if isinstance(output[0], torch.Tensor) else output[0]
    return first_sample(output) if isinstance(output, Mapping | tuple) else output
