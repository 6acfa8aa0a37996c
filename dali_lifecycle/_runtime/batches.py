"""What happens to a batch between the source and the user."""

from collections.abc import Callable
from typing import Any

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
