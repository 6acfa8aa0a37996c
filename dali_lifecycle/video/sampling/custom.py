"""The recipe of a `ClipSource`: whatever the user's function returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ..._core.containers import map_leaves
from ..._core.seeds import derive
from ...errors import ConfigurationError, LifecycleError, PipelineError
from ..index.video import Video
from ..manifest.messages import printable, warn
from ..scanning.info import count_kinds
from .audio import Audio, stack_audio
from .clip import Clip, plan_clip
from .items import fingerprint_of, leaves, listed
from .pixels import FORMATS
from .plans import AudioStack, BatchPlan, ClipPlan, ClipStack, Draw, Workload, check_batch_size

_SAMPLES_REPEATED = 32
_GOES_ON = "Once that is mended, the loader goes on from the same batch."


class CustomRecipe:
    """Meets the `Recipe` protocol."""

    def __init__(
        self,
        items: Sequence[Any],
        sample: Callable[..., Any],
        in_order: bool,
        itemsize: int,
        *,
        stacked: bool,
    ) -> None:
        """Samples that are not `stacked` stay a list, for the user's `collate`."""
        self._stacked = stacked
        self._items = items
        self._sample = sample
        self._in_order = in_order
        self._itemsize = itemsize
        self._warned = False
        self._kinds = count_kinds(video.info for video in leaves(listed(items), Video))

    def fingerprint(self) -> str:
        return fingerprint_of(self._items)

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        samples = []
        for number, draw in enumerate(draws if seed is not None else ()):
            # The error comes when the sample's batch is due.
            with suppress(LifecycleError):
                plan = self.plan(seed or 0, 0, [draw])
                samples.append([stack.clips[0] for stack in plan.stacks])
                if number < _SAMPLES_REPEATED:
                    self._warn_unless_repeatable(seed or 0, draw, plan)
        clips = [clip for sample in samples for clip in sample]
        tried = count_kinds(clip.video.info for clip in clips)
        kinds = self._kinds | tried
        pixels = [sum(c.pixels for c in sample if c.format == "rgb24") for sample in samples]
        others = [sum(map(_other_bytes, sample)) for sample in samples]
        frames = [
            len({n for clip in sample if clip.video.path == path for n in clip.frames})
            for sample in samples
            for path in {clip.video.path for clip in sample}
        ]
        return Workload(
            kinds, max([1, *pixels]), max(frames, default=1), self._in_order, max([0, *others])
        )

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        samples = [self._call(seed, epoch, draw) for draw in draws]
        try:
            content, stacks, sounds = self._collate(samples)
        except Exception:
            # Find the sample that is at fault, alone or beside the first.
            for draw, sample in zip(draws, samples, strict=True):
                self._check_collates([draw], [sample])
            for draw, sample in zip(draws[1:], samples[1:], strict=True):
                self._check_collates([draws[0], draw], [samples[0], sample])
            raise
        return BatchPlan(content, stacks, [draw.valid for draw in draws], sounds)

    def _warn_unless_repeatable(self, seed: int, draw: Draw, first: BatchPlan) -> None:
        if not self._warned and not _same(first.content, self.plan(seed, 0, [draw]).content):
            self._warned = True
            warn(
                f"sample gave two different answers for {self._name(draw)} and the same rng, so "
                "batches will change after a peek, a switch or a resume, and ranks that share a "
                "model will disagree. Draw from rng alone, not from random, np.random or torch."
            )

    def _call(self, seed: int, epoch: int, draw: Draw) -> Any:
        rng = np.random.default_rng([derive("sample", seed, epoch), draw.place])
        try:
            return self._sample(self._items[draw.item], rng)
        except Exception as error:
            raise PipelineError(
                f"sample raised {type(error).__name__} for {self._name(draw)}: "
                f"{printable(error)}. {_GOES_ON}"
            ) from error

    def _collate(self, samples: list[Any]) -> tuple[Any, list[ClipStack], list[AudioStack]]:
        stacks, sounds = [], []

        def stack_clips(clips: Sequence[Any], *, collate_fn_map: Any = None) -> ClipStack:
            stacks.append(self._stack(clips))
            return stacks[-1]

        def stack_sounds(audios: Sequence[Any], *, collate_fn_map: Any = None) -> AudioStack:
            sounds.append(stack_audio(audios))
            return sounds[-1]

        def keep_apart(row: int, value: Any) -> Any:
            if isinstance(value, Clip | Audio):
                stack = stack_clips([value]) if isinstance(value, Clip) else stack_sounds([value])
                stack.first_row = row
                return stack
            if dataclasses.is_dataclass(value) and any(leaves(value, Clip | Audio)):
                raise ConfigurationError(
                    "a Clip or an Audio may lie in dicts and lists, but not in an object"
                )
            # These may belong to an item, and collate may change them in place.
            if isinstance(value, torch.Tensor):
                return value.clone()
            return value.copy() if isinstance(value, np.ndarray) else value

        for sample in samples:
            if not isinstance(sample, Mapping) or "valid" in sample:
                raise ConfigurationError(
                    f'sample must return a dict without the key "valid", not {sample!r:.200}'
                )
            if self._stacked and (parts := _structure(sample)) != (first := _structure(samples[0])):
                raise ConfigurationError(f"one has the parts {first}, and the other {parts}")
        if not self._stacked:
            apart = [map_leaves(partial(keep_apart, row), each) for row, each in enumerate(samples)]
            return apart, stacks, sounds
        ours: dict[Any, Any] = {Clip: stack_clips, Audio: stack_sounds}
        content = collate(samples, collate_fn_map={**default_collate_fn_map, **ours})
        return {**content, "valid": None}, stacks, sounds

    def _stack(self, clips: Sequence[Clip]) -> ClipStack:
        plans = []
        for clip in clips:
            try:
                plans.append(plan_clip(clip))
            except ConfigurationError as error:
                raise ConfigurationError(f"in a Clip of {_short(clip.video)}, {error}") from None
        shapes = {(len(plan.frames), *plan.view.size): plan.video for plan in plans}
        if len(shapes) > 1:
            first, second = (
                f"{frames} frames of {width}x{height} from {_short(video)}"
                for (frames, height, width), video in list(shapes.items())[:2]
            )
            raise ConfigurationError(
                f"one has {first}, and the other {second}. Give them one size= and one length, "
                "keep them apart with bucket=, or join them with a collate= of your own"
            )
        if len(formats := sorted({plan.format for plan in plans})) > 1:
            raise ConfigurationError("one has the format {}, and the other {}".format(*formats))
        check_batch_size(len(plans), len(plans[0].frames), plans[0].view.size, self._itemsize)
        return ClipStack(plans)

    def _check_collates(self, draws: list[Draw], samples: list[Any]) -> None:
        try:
            self._collate(samples)
        except Exception as error:
            names = " and ".join(map(self._name, draws))
            what = "cannot share a batch" if len(draws) > 1 else "cannot be read"
            cause = printable(error).rstrip(".")
            subject = "The samples" if len(draws) > 1 else "The sample"
            raise ConfigurationError(f"{subject} of {names} {what}: {cause}. {_GOES_ON}") from error

    def _name(self, draw: Draw) -> str:
        with suppress(Exception):
            return f"item {draw.item} ({_short(self._items[draw.item])})"
        return f"item {draw.item}"


def _other_bytes(clip: ClipPlan) -> int:
    channels, dtype = FORMATS[clip.format]
    return 0 if clip.format == "rgb24" else clip.pixels * channels * dtype.itemsize


def _short(value: Any) -> str:
    return printable(f'"{value.path}"' if isinstance(value, Video) else f"{value!r:.600}")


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
