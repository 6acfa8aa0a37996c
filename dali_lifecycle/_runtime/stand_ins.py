"""Noticing that a transform passes the stand-ins for damaged videos off as real samples."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .._core.cursor import Cursor
from ..errors import LifecycleWarning
from .samples import batch_length
from .turns import Turns


class StandInWatch:
    """Warns once. Padding is not `valid` either, but is real data, and so goes without a word."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._epoch = -1
        self._unmarked: dict[int, int] = {}
        """By position in that epoch, how many samples were not valid and no longer say so."""
        self._warned = False

    def check(self, valid: torch.Tensor, transformed: Any, cursor: Cursor) -> None:
        """`valid` is the source's, and `transformed` what the transform made of the batch."""
        if self._warned or not isinstance(transformed, Mapping) or "valid" in transformed:
            return
        # A video source has a bookmark only after a change of ranks, when seen clips are not valid.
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
                f'The transform of loader "{self._turns.name}" drops "valid", so the black clips '
                "that stand in for damaged videos count in the loss and the metrics. Pass it on: "
                'return {**yours, "valid": batch["valid"]}.',
                LifecycleWarning,
                stacklevel=2,
            )

    def _padding(self) -> int | None:
        """This rank's repeats in an epoch. None for a factory, whose "valid" is the user's own."""
        source, placement = self._turns.source, self._turns.placement
        size = source.size(placement)
        unpadded = source.size(replace(placement, pad_shards=False))
        return max(0, size.samples - unpadded.samples) if size and unpadded else None
