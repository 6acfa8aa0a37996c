"""Transforms for the `transform=` of `PipelineManager.add`."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ._core.containers import like
from ._core.seeds import derive
from ._runtime.samples import lists_samples
from .errors import ConfigurationError, PipelineError

Key = str | int


def per_clip(
    transform: Callable[[torch.Tensor], Any], key: Key | tuple[Key, ...] = "video"
) -> Callable[[Any, torch.Generator], Any]:
    """Apply a transform to each clip of a batch, with draws that survive a resume.

    The global generators of torch, NumPy and Python are seeded for each clip and put back
    afterwards. So random transforms such as torchvision's draw anew for each clip, and leave
    the model's draws alone.

    Args:
        transform: A function or module from one clip to a tensor, or to lists and dicts of them.
        key: Where the clips are in the batch: a key, a position, or a tuple of those that leads
            into a nested batch. A list or dict of views there has every view transformed.

    Returns:
        What `PipelineManager.add` takes as `transform=`.

    Raises:
        ConfigurationError: `transform` is not callable, or `key` is not a key.
    """
    if not callable(transform):
        raise ConfigurationError(f"per_clip needs a function of one clip, not {transform!r}.")
    path = key if isinstance(key, tuple) else (key,)
    if not path or not all(isinstance(step, str | int) for step in path):
        raise ConfigurationError(
            f'The key of per_clip is a name such as "video", a position, or a tuple that leads '
            f"into a nested batch, not {key!r}. For several keys, use one per_clip for each."
        )
    return _PerClip(transform, path)


@dataclass(frozen=True)
class _PerClip:
    transform: Callable[[torch.Tensor], Any]
    path: tuple[Key, ...]

    def __call__(self, batch: Any, generator: torch.Generator) -> Any:
        # Video sources say how many samples there are. In a pipeline's batch, a list is ragged.
        count = len(batch["valid"]) if isinstance(batch, Mapping) and "valid" in batch else None
        with _global_generators() as generators:

            def apply(clip: torch.Tensor) -> Any:
                seed = int(torch.randint(2**62, (), generator=generator))
                for each in generators:
                    each.manual_seed(seed)
                # All three are Mersenne Twisters, which one seed would keep in step.
                np.random.seed(derive("numpy", seed))
                random.seed(derive("python", seed))
                return self.transform(clip)

            return self._at(self.path, batch, lambda clips: self._map(apply, clips, count))

    def _at(self, path: tuple[Key, ...], value: Any, change: Callable[[Any], Any]) -> Any:
        """A copy of `value` in which the part at `path` is changed."""
        if not path:
            return change(value)
        step, rest = path[0], path[1:]
        if isinstance(value, Mapping) and step in value:
            return {**value, step: self._at(rest, value[step], change)}
        listed = isinstance(value, tuple | list)
        if listed and isinstance(step, int) and -len(value) <= step < len(value):
            items = list(value)
            items[step] = self._at(rest, items[step], change)
            return like(value, items)
        if isinstance(value, Mapping):
            found = f"the keys {list(value)}"
        else:
            found = f"{len(value)} positions" if listed else f"a {type(value).__name__}"
        raise ConfigurationError(
            f"per_clip looks for {step!r}, but the batch has {found} there. Pass one as key=."
        )

    def _map(self, apply: Callable[[torch.Tensor], Any], clips: Any, count: int | None) -> Any:
        if isinstance(clips, torch.Tensor) and clips.ndim:
            return self._stack([apply(clip) for clip in clips]) if len(clips) else clips
        if isinstance(clips, Mapping):
            return {name: self._map(apply, view, count) for name, view in clips.items()}
        if isinstance(clips, tuple | list):
            tensors = all(isinstance(item, torch.Tensor) for item in clips)
            if tensors and isinstance(clips, list) and (not count or lists_samples(clips, count)):
                return [apply(clip) for clip in clips]
            return like(clips, [self._map(apply, view, count) for view in clips])
        raise ConfigurationError(
            f"per_clip found a {type(clips).__name__} under {list(self.path)}, where it needs "
            "clips. Pass a key= that leads to clips alone."
        )

    def _stack(self, results: list[Any]) -> Any:
        try:
            return default_collate(results)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise PipelineError(
                f"What per_clip's transform returned for {list(self.path)} cannot be stacked: "
                f"{error}. Make it return tensors of one size, for instance with a last resize."
            ) from error


@contextmanager
def _global_generators() -> Iterator[list[torch.Generator]]:
    """torch's generators. They are put back after the block, and so are NumPy's and Python's."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    numpy, python = np.random.get_state(legacy=False), random.getstate()
    try:
        yield generators
    finally:
        np.random.set_state(numpy)
        random.setstate(python)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
