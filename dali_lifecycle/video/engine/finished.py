"""A batch whose pixels are ready, and its handing over to the consumer."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core.containers import like, map_leaves
from ..index.video import Video
from ..sampling.plans import AudioStack, ClipStack


class FinishedBatch(NamedTuple):
    content: dict[str, Any] | list[dict[str, Any]]
    videos: dict[ClipStack, torch.Tensor]
    valid: list[bool]
    sounds: Mapping[AudioStack, torch.Tensor]
    seed: int
    faults: Mapping[int, tuple[Video, str]]
    """The video and what is wrong with it, by the rows that something else stands in for."""

    def delivered(self, device: torch.device) -> Any:
        """With its pixels in place, for the current stream.

        A batch has every tensor on `device`. A list of samples keeps its other values as they are.
        """
        for video in self.videos.values() if device.type == "cuda" else ():
            # Otherwise a later batch could take its memory while the model still reads it.
            video.record_stream(torch.cuda.current_stream(device))
        if isinstance(self.content, list):
            samples = zip(
                map_leaves(partial(self._own, device), self.content), self.valid, strict=True
            )
            return [{**sample, "valid": valid} for sample, valid in samples]
        return self._filled({**self.content, "valid": np.array(self.valid)}, device)

    def _own(self, device: torch.device, value: Any) -> Any:
        return (
            self._filled(value, device)[0] if isinstance(value, ClipStack | AudioStack) else value
        )

    def _filled(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, ClipStack):
            return self.videos[value]
        if isinstance(value, AudioStack):
            value = self.sounds[value]
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=True)
        if isinstance(value, Mapping):
            return {key: self._filled(part, device) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return like(value, [self._filled(part, device) for part in value])
        return value
