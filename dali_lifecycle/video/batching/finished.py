"""A batch whose pixels are ready, and its handing over to the consumer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core.containers import like
from ..sampling.plans import ClipStack


class FinishedBatch(NamedTuple):
    content: dict[str, Any]
    videos: dict[ClipStack, torch.Tensor]

    def delivered(self, device: torch.device) -> dict[str, Any]:
        """With its pixels in place, and every tensor on `device`, for the current stream."""
        for video in self.videos.values() if device.type == "cuda" else ():
            # Otherwise a later batch could take its memory while the model still reads it.
            video.record_stream(torch.cuda.current_stream(device))
        batch: dict[str, Any] = self._filled(self.content, device)
        return batch

    def _filled(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, ClipStack):
            return self.videos[value]
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=True)
        if isinstance(value, Mapping):
            return {key: self._filled(part, device) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return like(value, [self._filled(part, device) for part in value])
        return value
