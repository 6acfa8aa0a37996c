"""The recipe of a `ClipSource`: whatever the user's function returns."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ..._core.containers import map_leaves
from ..._core.seeds import derive
from ..._core.warn import Once
from ...errors import ConfigurationError, LifecycleError, PipelineError
from ..index.video import Video
from ..manifest.messages import printable
from ..scanning.info import VideoInfo, count_kinds
from .clip import Audio, Clip, stack_audio, stack_clips
from .items import fingerprint_of, leaves
from .pixels import FORMATS
from .plans import AudioStack, BatchPlan, ClipPlan, ClipStack, Draw, Workload

_SAMPLES_REPEATED = 32
"""So many of the trial samples are made twice, to notice draws that do not come from `rng`."""
_GOES_ON = "Once that is mended, the loader goes on from the same batch."
_NOT_REPEATABLE = (
    "sample gave two different answers for {} and the same rng, so batches will change after a "
    "peek, a switch or a resume, and ranks that share a model will disagree. Draw from rng alone, "
    "not from random, np.random or torch."
)


@dataclasses.dataclass(eq=False)
class CustomRecipe:
    """Meets the `Recipe` protocol. Only `_call` runs the user's function."""

    items: Sequence[Any]
    sample: Callable[..., Any]
    kinds: Counter[VideoInfo]
    """The kinds of the videos that could be found in the items."""
    in_order: bool
    itemsize: int
    stacked: bool
    """If not, the samples stay a list, for the user's `collate`."""
    _once: Once = dataclasses.field(default_factory=Once)

    def fingerprint(self) -> str:
        return fingerprint_of(self.items)

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        kinds, pixels, frames, other_bytes = Counter[VideoInfo](), 1, 1, 0
        for clips in () if seed is None else self._trials(seed, draws):
            kinds += count_kinds(clip.video.info for clip in clips)
            pixels = max(pixels, sum(clip.pixels for clip in clips if clip.format == "rgb24"))
            other_bytes = max(other_bytes, sum(map(_other_bytes, clips)))
            wanted = {(clip.video.path, frame) for clip in clips for frame in clip.frames}
            frames = max([frames, *Counter(path for path, _ in wanted).values()])
        return Workload(self.kinds | kinds, pixels, frames, self.in_order, other_bytes)

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        samples = [self._call(seed, epoch, draw) for draw in draws]
        try:
            content, stacks = self._collate(samples)
        except Exception:
            # Find the sample that is at fault, alone or beside the first.
            for draw, sample in zip(draws, samples, strict=True):
                self._check_collates([draw], [sample])
            for draw, sample in zip(draws[1:], samples[1:], strict=True):
                self._check_collates([draws[0], draw], [samples[0], sample])
            raise
        clips = [stack for stack in stacks if isinstance(stack, ClipStack)]
        sounds = [stack for stack in stacks if isinstance(stack, AudioStack)]
        return BatchPlan(content, clips, [draw.valid for draw in draws], sounds)

    def _trials(self, seed: int, draws: Sequence[Draw]) -> Iterator[list[ClipPlan]]:
        """The clips of each sample that can be made. The others raise when their batch is due."""
        for number, draw in enumerate(draws):
            with suppress(LifecycleError):
                plan = self.plan(seed, 0, [draw])
                yield [stack.clips[0] for stack in plan.stacks]
                check = number < _SAMPLES_REPEATED and "rng" not in self._once
                if check and not _same(plan.content, self.plan(seed, 0, [draw]).content):
                    self._once.warn("rng", _NOT_REPEATABLE.format(self._name(draw)))

    def _call(self, seed: int, epoch: int, draw: Draw) -> Any:
        rng = np.random.default_rng([derive("sample", seed, epoch), draw.place])
        try:
            return self.sample(self.items[draw.item], rng)
        except Exception as error:
            raise PipelineError(
                f"sample raised {type(error).__name__} for {self._name(draw)}: "
                f"{printable(error)}. {_GOES_ON}"
            ) from error

    def _collate(self, samples: list[Any]) -> tuple[Any, list[ClipStack | AudioStack]]:
        """The batch with a stack in the place of each `Clip` and `Audio`, and those stacks."""
        stacks: list[ClipStack | AudioStack] = []

        def stack(parts: Sequence[Any], *, collate_fn_map: Any = None, row: int = 0) -> Any:
            is_clip = isinstance(parts[0], Clip)
            stacks.append(stack_clips(parts, self.itemsize) if is_clip else stack_audio(parts))
            stacks[-1].first_row = row
            return stacks[-1]

        def keep_apart(row: int, value: Any) -> Any:
            if isinstance(value, Clip | Audio):
                return stack([value], row=row)
            if dataclasses.is_dataclass(value) and any(leaves(value, Clip | Audio)):
                raise ConfigurationError(
                    "a Clip or an Audio may lie in dicts and lists, but not in an object"
                )
            # These may belong to an item, and collate may change them in place.
            if isinstance(value, torch.Tensor):
                return value.clone()
            return value.copy() if isinstance(value, np.ndarray) else value

        first = _structure(samples[0]) if self.stacked else None
        for sample in samples:
            if not isinstance(sample, Mapping) or "valid" in sample:
                raise ConfigurationError(
                    f'sample must return a dict without the key "valid", not {sample!r:.200}'
                )
            if self.stacked and (parts := _structure(sample)) != first:
                raise ConfigurationError(f"one has the parts {first}, and the other {parts}")
        if not self.stacked:
            apart = [map_leaves(partial(keep_apart, row), each) for row, each in enumerate(samples)]
            return apart, stacks
        functions: dict[Any, Any] = {**default_collate_fn_map, Clip: stack, Audio: stack}
        return {**collate(samples, collate_fn_map=functions), "valid": None}, stacks

    def _check_collates(self, draws: list[Draw], samples: list[Any]) -> None:
        try:
            self._collate(samples)
        except Exception as error:
            names = " and ".join(map(self._name, draws))
            who, what = ("samples", "share a batch") if len(draws) > 1 else ("sample", "be read")
            raise ConfigurationError(
                f"The {who} of {names} cannot {what}: {printable(error).rstrip('.')}. {_GOES_ON}"
            ) from error

    def _name(self, draw: Draw) -> str:
        with suppress(Exception):
            item = self.items[draw.item]
            shown = f'"{item.path}"' if isinstance(item, Video) else f"{item!r:.600}"
            return f"item {draw.item} ({printable(shown)})"
        return f"item {draw.item}"


def _other_bytes(clip: ClipPlan) -> int:
    channels, dtype = FORMATS[clip.format]
    return 0 if clip.format == "rgb24" else clip.pixels * channels * dtype.itemsize


def _structure(value: Any) -> Any:
    """A sample's keys and nesting. torch would silently drop keys that the first sample lacks."""
    if isinstance(value, Mapping):
        return {key: _structure(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_structure(part) for part in value]
    if isinstance(value, Clip | Audio):
        return "Clip" if isinstance(value, Clip) else "Audio"
    return "text" if isinstance(value, str) else "value"


def _same(first: Any, second: Any) -> bool:
    """Whether two collated samples agree. Objects of unknown kinds are taken to."""
    if isinstance(first, ClipStack) and isinstance(second, ClipStack):
        one, other = first.clips[0], second.clips[0]
        same_frames = one.video.path == other.video.path and [*one.frames] == [*other.frames]
        return same_frames and one.view == other.view
    if isinstance(first, AudioStack) and isinstance(second, AudioStack):
        return first.sounds == second.sounds
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if first.shape != second.shape:
            return False
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, Number | np.ndarray):
        return repr(first) == repr(second)
    return first == second if isinstance(first, str) else type(first) is type(second)
