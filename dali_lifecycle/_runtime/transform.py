"""Calling the `transform=` of a loader, and the `collate=` of its source."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._core.arguments import call_with, required_parameters
from .._core.generators import drawn_from, read_generators
from ..errors import ConfigurationError, LifecycleWarning, PipelineError

WATCHED_BATCHES = 4
"""In this many first batches, a transform that uses a global generator gets a warning."""


class Transform:
    """A user's function of a batch, or of a batch and a generator."""

    def __init__(self, name: str, function: Callable[..., Any], role: str = "transform") -> None:
        if not callable(function):
            raise ConfigurationError(f"{role} must be a function of a batch, not {function!r}.")
        inspected = function.forward if isinstance(function, torch.nn.Module) else function
        required = required_parameters(inspected)
        if len(required) > 2:
            raise ConfigurationError(
                f"{role} requires {len(required)} arguments, but is given the batch and at "
                "most a torch.Generator. Bind the others with functools.partial."
            )
        self._function = function
        self._is_random = len(required) == 2
        self._name = name
        self._role = role
        self._to_watch = WATCHED_BATCHES

    def __call__(self, batch: Any, seed: int, device: torch.device) -> Any:
        # Off the main thread the check is skipped, since the model may draw at the same time.
        if not self._to_watch or threading.current_thread() is not threading.main_thread():
            return self._apply(batch, seed)
        before = read_generators(device)
        batch = self._apply(batch, seed)
        self._to_watch -= 1
        if libraries := drawn_from(before, read_generators(device)):
            self._to_watch = 0
            warnings.warn(
                f'The {self._role} of loader "{self._name}" draws from the global generator of '
                f"{' and '.join(libraries)}, so its batches change after a peek or a resume. Wrap "
                "it in per_clip, or take a torch.Generator as its second parameter and use that.",
                LifecycleWarning,
                stacklevel=2,
            )
        return batch

    def _apply(self, batch: Any, seed: int) -> Any:
        try:
            if self._is_random:
                return call_with(self._function, batch, torch.Generator().manual_seed(seed))
            return self._function(batch)
        except StopIteration as error:
            raise PipelineError(
                f"{self._role} raised StopIteration, which would silently cut the epoch short. "
                "Check the iterators that it draws from."
            ) from error
