"""Calling the `transform=` of a loader, and the `collate=` of its source."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from .._core.arguments import call_with, required_parameters
from .._core.epochs import Cursor
from .._core.generators import drawn_from, read_generators
from .._core.source import Placement, Source
from .._core.warn import Once, warn
from ..errors import ConfigurationError, PipelineError
from .samples import batch_length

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
            warn(
                f'The {self._role} of loader "{self._name}" draws from the global generator of '
                f"{' and '.join(libraries)}, so its batches change after a peek or a resume. Wrap "
                "it in per_clip, or take a torch.Generator as its second parameter and use that."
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


class StandInWatch:
    """Warns if a transform drops "valid" while black clips stand in for damaged videos.

    Samples that pad a shard are not `valid` either, but are harmless real clips.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._epoch = -1
        self._unmarked: dict[int, int] = {}
        """For each batch of that epoch that lost its "valid", how many samples were not valid."""
        self._once = Once()

    def check(self, valid: torch.Tensor, transformed: Any, at: Placement, cursor: Cursor) -> None:
        """`valid` is the source's, and `transformed` what the transform made of the batch."""
        if self._once or not isinstance(transformed, Mapping) or "valid" in transformed:
            return
        # A video source has a bookmark only after resuming on another number of ranks. Clips that
        # were already delivered are then marked as not valid, without being damaged.
        if cursor.bookmark is not None or valid.all():
            return
        if batch_length(transformed) == valid.sum():
            return  # The transform has taken them out itself.
        if cursor.epoch != self._epoch:
            self._epoch, self._unmarked = cursor.epoch, {}
        self._unmarked[cursor.position] = len(valid) - int(valid.sum())
        # A factory has no size here, and marks no padding.
        size, unpadded = self._source.size(at), self._source.size(replace(at, pad_shards=False))
        if not size or not unpadded:
            return
        if sum(self._unmarked.values()) > max(0, size.samples - unpadded.samples):
            self._once.warn(
                "valid",
                f'The transform of loader "{at.name}" drops "valid", so the black clips '
                "that stand in for damaged videos count in the loss and the metrics. Pass it on: "
                'return {**yours, "valid": batch["valid"]}.',
            )
