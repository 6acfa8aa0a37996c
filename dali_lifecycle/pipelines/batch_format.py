"""From DALI's outputs to torch tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from nvidia.dali import tensors

from .._dali.tensors import DTYPES, copy_to_torch
from ..errors import ConfigurationError, PipelineError


class BatchFormat:
    """How a factory's outputs become a batch, by the arguments of `add`."""

    def __init__(self, loader: str, outputs: Any, ragged: Any) -> None:
        self.loader = loader
        self.names = None if outputs is None else _names("outputs", outputs)
        self.ragged = _names("ragged", ragged or ())
        if unknown := [name for name in self.ragged if name not in (self.names or ())]:
            raise ConfigurationError(f"ragged names {unknown}, which must also be in outputs=.")

    def check_count(self, count: int) -> None:
        if self.names is not None and len(self.names) != count:
            raise ConfigurationError(
                f'The pipeline of loader "{self.loader}" has {count} outputs, but '
                f"outputs={list(self.names)} names {len(self.names)}. Give one name to each."
            )

    def copy(self, outputs: Sequence[Any], count: int) -> Any:
        """The first `count` samples, in torch's memory and ordered on its current stream."""
        if self.names is None:
            return tuple(self._stack(str(i), output, count) for i, output in enumerate(outputs))
        return {
            name: (self._listed if name in self.ragged else self._stack)(name, output, count)
            for name, output in zip(self.names, outputs, strict=True)
        }

    def _stack(self, name: str, output: Any, count: int) -> torch.Tensor:
        if isinstance(output, torch.Tensor):  # Our video reader made it for this batch alone.
            return output if count == len(output) else output[:count]
        shapes = output.shape()[:count]
        if other := next((i for i, shape in enumerate(shapes) if shape != shapes[0]), None):
            raise PipelineError(
                f'Output "{name}" of loader "{self.loader}" has samples of different shapes: '
                f"{_describe(output, 0)} and {_describe(output, other)}. Resize or pad them in "
                "the pipeline, or name the output in outputs= and in ragged= to get a list."
            )
        batch = self._empty(name, output, (count, *shapes[0]))
        if count == len(output) and output.is_dense_tensor():
            copy_to_torch(output.as_tensor(), batch)
        else:
            for index in range(count):
                copy_to_torch(output[index], batch[index])
        return batch

    def _listed(self, name: str, output: Any, count: int) -> list[torch.Tensor]:
        if isinstance(output, torch.Tensor):
            return list(output[:count])
        samples = [self._empty(name, output, shape) for shape in output.shape()[:count]]
        for index, sample in enumerate(samples):
            copy_to_torch(output[index], sample)
        return samples

    def _empty(self, name: str, output: Any, shape: Sequence[int]) -> torch.Tensor:
        if output.dtype not in DTYPES:
            raise PipelineError(
                f'Output "{name}" of loader "{self.loader}" has the type {output.dtype}, which '
                "torch lacks. Convert it with fn.cast."
            )
        on_gpu = isinstance(output, tensors.TensorListGPU)
        device = torch.device("cuda", output.device_id()) if on_gpu else torch.device("cpu")
        return torch.empty(shape, dtype=DTYPES[output.dtype], device=device)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    names = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigurationError(f"{argument} must be a list of different names, not {given!r}.")
    return names


def _describe(output: Any, index: int) -> str:
    origin = output[index].source_info()
    return f"{tuple(output[index].shape())}" + (f" from {origin}" if origin else "")
