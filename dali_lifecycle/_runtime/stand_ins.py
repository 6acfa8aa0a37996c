"""A warning for transforms that drop "valid" while black clips replace damaged videos."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .._core.cursor import Cursor
from .._core.source import Placement, Source
from .._core.warn import Once
from .samples import batch_length


class StandInWatch:
    """Warns once. Samples that pad a shard are not `valid` either, but are harmless real clips."""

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
