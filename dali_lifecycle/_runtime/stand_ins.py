"""A warning for transforms that drop "valid" while black clips replace damaged videos."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .._core.cursor import Cursor
from ..errors import LifecycleWarning
from .runner import SourceRunner
from .samples import batch_length


class StandInWatch:
    """Warns once. Samples that pad a shard are not `valid` either, but are harmless real clips."""

    def __init__(self, runner: SourceRunner) -> None:
        self._runner = runner
        self._epoch = -1
        self._unmarked: dict[int, int] = {}
        """For each batch of that epoch that lost its "valid", how many samples were not valid."""
        self._warned = False

    def check(self, valid: torch.Tensor, transformed: Any, cursor: Cursor) -> None:
        """`valid` is the source's, and `transformed` what the transform made of the batch."""
        if self._warned or not isinstance(transformed, Mapping) or "valid" in transformed:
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
        padding = self._padding()
        if padding is not None and sum(self._unmarked.values()) > padding:
            self._warned = True
            warnings.warn(
                f'The transform of loader "{self._runner.name}" drops "valid", so the black clips '
                "that stand in for damaged videos count in the loss and the metrics. Pass it on: "
                'return {**yours, "valid": batch["valid"]}.',
                LifecycleWarning,
                stacklevel=2,
            )

    def _padding(self) -> int | None:
        """How many samples pad this rank's epoch. None for a factory, which marks no padding."""
        source, placement = self._runner.source, self._runner.placement
        size = source.size(placement)
        unpadded = source.size(replace(placement, pad_shards=False))
        return max(0, size.samples - unpadded.samples) if size and unpadded else None
