"""The DALI pipeline that applies a user's `augment` to whole clips, and then finishes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from ..._core.cores import own_cores
from ..._core.seeds import derive
from ..._dali import private
from ...errors import ConfigurationError
from ..sampling.pixels import Pixels

_STATE_WORDS = 7
_MOST_THREADS = 8


class Augmenter:
    """Each run gives every random operator its state, so no batch depends on earlier ones."""

    def __init__(
        self, device: torch.device, pixels: Pixels, augment: Callable[[Any], Any], batch_size: int
    ) -> None:
        self._device = device
        self._pixels = pixels
        self._states: dict[str, Any] = {}
        on_gpu = device.type == "cuda"
        threads = 1 if on_gpu else min(own_cores(), _MOST_THREADS)
        # At a depth of one it runs only when asked, and frees each step's memory after its use.
        self._pipeline = Pipeline(
            batch_size, threads, device.index, prefetch_queue_depth=1, exec_dynamic=True
        )
        private.check_compatible(self._pipeline)
        with self._pipeline:
            clips = fn.external_source(
                name="clips", device="gpu" if on_gpu else "cpu", layout="FHWC", no_copy=True
            )
            with private.explicit_random_states(self._state_for):
                result = augment(clips)
            if not isinstance(result, DataNode):
                raise ConfigurationError(
                    f"augment must return one DALI data node, not {type(result).__name__}. Write "
                    "it with fn.*, or pass code for tensors to add() as transform=."
                )
            result = result.gpu() if on_gpu else result
            result = fn.reshape(result, layout="FHWC")
            # As outputs, the inputs stay in the graph even where the result does not need them.
            self._pipeline.set_outputs(result, clips.shape(), *self._states.values())

    def build(self) -> None:
        self._pipeline.build()

    def close(self) -> None:
        private.destroy(self._pipeline)

    def apply(self, clips: torch.Tensor, seed: int) -> torch.Tensor:
        pipeline, on_gpu = self._pipeline, self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device) if on_gpu else None
        pipeline.feed_input(
            "clips",
            clips if on_gpu else clips.numpy(),
            cuda_stream=stream.cuda_stream if stream else None,
        )
        for name in self._states:
            words = [derive(seed, name, word) for word in range(_STATE_WORDS)]
            pipeline.feed_input(name, np.array([words] * len(clips), np.uint32))
        pipeline.schedule_run()
        output = pipeline.share_outputs()[0]
        try:
            if len(shapes := set(map(tuple, output.shape()))) > 1:
                raise ConfigurationError(
                    f"augment gave clips of different shapes, {sorted(shapes)[:2]}, which cannot "
                    "share a batch. End it with a resize or a crop."
                )
            _refuse_channels_first(dict(zip("THWC", shapes.pop(), strict=True)))
            # A view of DALI's output pins nothing once it is dropped.
            rows = (output[row] if on_gpu else np.asarray(output[row]) for row in range(len(clips)))
            levels = torch.stack([torch.as_tensor(row, device=self._device) for row in rows])
            layout = self._pixels.layout
            levels = levels.permute(0, *(1 + "THWC".index(axis) for axis in layout))
            return self._pixels.values_of(levels, 1 + layout.index("C"))
        finally:
            if stream is not None:
                stream.synchronize()
            del output
            pipeline.release_outputs()

    def _state_for(self, seed: int | None) -> Any:
        """Operators that were given the same seed draw alike, as they do in DALI."""
        name = f"state {len(self._states)}" if seed is None else f"seed {seed}"
        if name not in self._states:
            self._states[name] = fn.external_source(name=name)
        return self._states[name]


def _refuse_channels_first(axes: dict[str, int]) -> None:
    """The result is labelled FHWC whatever it is, since some operators leave it without a label."""
    if axes["C"] > 4 and (axes["H"] in (1, 3) or axes["T"] == 3):
        raise ConfigurationError(
            f"augment gave clips of the shape {tuple(axes[axis] for axis in 'THWC')}. They must "
            "stay FHWC, with levels from 0 to 255: leave the rest to layout=, mean= and std=."
        )
