"""The DALI pipeline that applies a user's `augment` to whole clips, and then finishes them."""

from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, pipeline_def
from nvidia.dali.data_node import DataNode
from nvidia.dali.pipeline import do_not_convert
from nvidia.dali.tensors import TensorListCPU

from ..._core.cores import own_cores
from ..._core.seeds import derive
from ..._dali.private import checks, running, seeds
from ..._dali.private.blueprint import Blueprint, python_part
from ..._dali.tensors import DTYPES, copy_to_torch
from ...errors import ConfigurationError
from ..sampling.pixels import OutputOptions
from .inputs import inputs_of

_STATE_WORDS = 7
_MOST_THREADS = 8
_NEEDS_CONDITIONALS = "was used in conditional context"
"""From the TypeError that DALI raises when Python asks whether a data node is true."""


class Augmenter:
    """Each run gives every random operator its state, so no batch depends on earlier ones."""

    def __init__(self, device: torch.device, options: OutputOptions, batch_size: int) -> None:
        self._device = device
        self._pixels = options.pixels
        self._states: dict[str, Any] = {}
        key, inputs = (device, batch_size), inputs_of(options.augment)
        if (kept := options.graphs.get(key)) and kept[0] == inputs:
            _, blueprint, names = kept
            self._pipeline, self._states = blueprint(), dict.fromkeys(names)
            return
        # For conditionals DALI rewrites the function's source, so others are run as they are.
        for conditionals in (False, True):
            try:
                self._pipeline = self._define(options.augment, batch_size, conditionals)
            except TypeError as error:
                if _NEEDS_CONDITIONALS not in str(error):
                    raise
                continue
            # RandAugment is hundreds of operators, too slow to define for each epoch.
            if conditionals and not python_part(self._pipeline, 1 + len(self._states)):
                options.graphs[key] = inputs, Blueprint.of(self._pipeline), [*self._states]
            return
        raise ConfigurationError(
            "augment has a condition on a data node, which DALI takes only in an `if` statement "
            "of a function whose source it can find. Write that function with def, in a file or a "
            "notebook, and without `a if condition else b`. A functools.partial of one will do."
        )

    def build(self) -> None:
        self._pipeline.build()

    def close(self) -> None:
        running.destroy(self._pipeline)

    def apply(self, clips: torch.Tensor, seed: int) -> torch.Tensor:
        pipeline, on_gpu = self._pipeline, self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device) if on_gpu else None
        handle = stream.cuda_stream if stream else None
        pipeline.feed_input("clips", clips if on_gpu else clips.numpy(), cuda_stream=handle)
        for name in self._states:
            words = [derive(seed, name, word) for word in range(_STATE_WORDS)]
            pipeline.feed_input(name, TensorListCPU(np.array([words] * len(clips), np.uint32)))
        pipeline.schedule_run()
        # Bound to the stream, it can be copied without a wait, during which DALI keeps the GIL.
        output = pipeline.share_outputs(handle)[0]
        try:
            if len(shapes := set(map(tuple, output.shape()))) > 1:
                raise ConfigurationError(
                    f"augment gave clips of different shapes, {sorted(shapes)[:2]}, which cannot "
                    "share a batch. End it with a resize or a crop."
                )
            _refuse_channels_first(dict(zip("THWC", shape := shapes.pop(), strict=True)))
            levels = clips.new_empty((len(clips), *shape), dtype=DTYPES[output.dtype])
            copy_to_torch(output, levels)
            layout = self._pixels.layout
            levels = levels.permute(0, *(1 + "THWC".index(axis) for axis in layout))
            return self._pixels.values_of(levels, 1 + layout.index("C"))
        finally:
            if stream is not None:
                stream.synchronize()
            del output
            pipeline.release_outputs()

    def _define(self, augment: Any, batch_size: int, conditionals: bool) -> Pipeline:
        on_gpu = self._device.type == "cuda"
        device, outputs = "gpu" if on_gpu else "cpu", do_not_convert(self._outputs)

        def graph() -> Any:
            clips = fn.external_source(name="clips", device=device, layout="FHWC", no_copy=True)
            return outputs(clips, augment(clips))

        self._states.clear()
        with seeds.explicit_random_states(self._state_for), seeds.deprecations_once():
            # At a depth of one it runs only when asked, and frees each step's memory after its use.
            pipeline = pipeline_def(graph, enable_conditionals=conditionals)(
                batch_size=batch_size,
                num_threads=1 if on_gpu else min(own_cores(), _MOST_THREADS),
                device_id=self._device.index,
                prefetch_queue_depth=1,
                exec_dynamic=True,
            )
        checks.check_compatible(pipeline)
        return pipeline

    def _outputs(self, clips: DataNode, result: Any) -> tuple[Any, ...]:
        if not isinstance(result, DataNode):
            raise ConfigurationError(
                f"augment must return one DALI data node, not {type(result).__name__}. Write "
                "it with fn.*, or pass code for tensors to add() as transform=."
            )
        result = result.gpu() if self._device.type == "cuda" else result
        # As outputs, the inputs stay in the graph even where the result does not need them.
        return fn.reshape(result, layout="FHWC"), clips.shape(), *self._states.values()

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
