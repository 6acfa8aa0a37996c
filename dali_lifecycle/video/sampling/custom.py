"""The recipe of a `ClipSource` or a `DatasetSource`: whatever the user's code returns."""

import dataclasses
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torch.utils.data._utils.worker import WorkerInfo

from ..._core.containers import map_leaves
from ..._core.generators import generators_kept, seed_generators
from ..._core.interrupts import uninterrupted
from ..._core.seeds import derive
from ..._core.warn import Once
from ...errors import ConfigurationError, LifecycleError, PipelineError, VideoError
from ..index.video import Video
from ..manifest.messages import printable
from ..scanning.info import VideoInfo, count_kinds
from .clip import AudioSpec, ClipSpec, stack_audio, stack_clips
from .items import fingerprint_of, leaves
from .pixels import FORMATS
from .plans import AudioStack, BatchPlan, ClipPlan, ClipStack, Draw, Workload
from .processes import Worker, WorkerLost

_SAMPLES_REPEATED = 32
"""So many of the trial samples are made twice, to notice draws that are not seeded."""
_SECONDS_A_TRIAL = 0.0025
"""Where samples take longer, fewer are tried."""
_LEAST_TRIAL_SECONDS = 0.15
_TRIAL_TIMEOUT = 1.0
"""Once one sample has been tried, a worker is given no longer for another."""
_MOST_STAND_INS = 32
_GOLDEN = (math.sqrt(5) - 1) / 2
_GOES_ON = "Once that is mended, the loader goes on from the same batch."
_NOT_REPEATABLE = (
    "{} gave two different answers for {} and the same seeds, so batches will change after a "
    "peek, a switch or a resume, and ranks that share a model will disagree. Draw from {}random, "
    "np.random or torch, and not from a generator of your own."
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
    skip_bad: bool
    workers: int
    timeout: float
    dataset: Any = None
    """Of a `DatasetSource`, whose items are its numbers."""
    _once: Once = dataclasses.field(default_factory=Once)

    @property
    def data(self) -> Any:
        return self.items if self.dataset is None else self.dataset

    @property
    def sees_changes(self) -> bool:
        """As under a `DataLoader`, what the script changes between epochs must take effect."""
        return self.dataset is not None or self.workers > 0

    @property
    def role(self) -> str:
        """What messages call the user's code."""
        return "sample" if self.dataset is None else f"{type(self.dataset).__name__}.__getitem__"

    def fingerprint(self) -> str:
        return fingerprint_of(self.data)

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
        """It borrows the global generators, so no other thread may draw from them meanwhile."""
        with generators_kept(), _plain_torch():
            return self.join(draws, [self.make(seed, epoch, draw) for draw in draws], seed)

    def make(self, seed: int, epoch: int, draw: Draw) -> Any:
        """A sample or, under `skip_bad`, the `VideoError` that it raised."""
        rng = np.random.default_rng([derive("sample", seed, epoch), draw.place])
        seed_generators(seed, epoch, draw.place)
        try:
            return self.sample(self.items[draw.item], rng)
        except Exception as error:
            if self.skip_bad and isinstance(error, VideoError):
                return VideoError(printable(error))  # Without the frames of its traceback.
            raise PipelineError(
                f"{self.role} raised {type(error).__name__} for {self.name(draw)}: "
                f"{printable(error).rstrip('.')}. {_GOES_ON}"
            ) from error

    def join(self, draws: Sequence[Draw], samples: list[Any], seed: int) -> BatchPlan:
        """The batch of what `make` gave."""
        failed = {row: str(s) for row, s in enumerate(samples) if isinstance(s, VideoError)}
        if failed:
            good = [sample for row, sample in enumerate(samples) if row not in failed]
            other = good[0] if good else self._stand_in(seed, draws[-1], samples[-1])
            samples = [other if row in failed else sample for row, sample in enumerate(samples)]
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
        valid = [draw.valid for draw in draws]
        return BatchPlan(content, clips, valid, sounds, None, self.stacked, [*failed.items()])

    def name(self, draw: Draw) -> str:
        with suppress(Exception):
            if self.dataset is None:
                item = self.items[draw.item]
                shown = f'"{item.path}"' if isinstance(item, Video) else f"{item!r:.600}"
                return f"item {draw.item} ({printable(shown)})"
        return f"item {draw.item}"

    def _stand_in(self, seed: int, draw: Draw, error: VideoError) -> Any:
        """A sample to give its shape to a batch in which all have failed."""
        count = min(len(self.items), _MOST_STAND_INS)
        for item in range(draw.item + 1, draw.item + count):
            sample = self.make(seed, 0, draw._replace(item=item % len(self.items)))
            if not isinstance(sample, VideoError):
                return sample
        raise VideoError(
            f"{error} That is {self.name(draw)}, the first of {count} in a row that cannot be "
            f"read, and skip_bad does not get past so many. Check the storage. {_GOES_ON}"
        )

    def _trials(self, seed: int, draws: Sequence[Draw]) -> Iterator[list[ClipPlan]]:
        """The clips of each sample that can be made. The others raise when their batch is due.

        With workers they are made in one, so that this process opens nothing for all to inherit.
        """
        # In this order, the first few already come from all parts of the list.
        spread = [draws[n] for n in sorted(range(len(draws)), key=lambda n: n * _GOLDEN % 1)]
        left = max(_LEAST_TRIAL_SECONDS, _SECONDS_A_TRIAL * len(draws))
        with closing(Planner(self, seed, min(1, self.workers))) as planner:
            planner.start()
            for number, draw in enumerate(spread):
                plans, started = [], time.monotonic()
                with suppress(LifecycleError):
                    for _ in range(1 + (number < _SAMPLES_REPEATED and "rng" not in self._once)):
                        planner.submit(0, [draw])
                        plans.append(planner.result())
                        planner.timeout = min(self.timeout, _TRIAL_TIMEOUT)
                if plans:
                    yield [stack.clips[0] for stack in plans[0].stacks]
                if len(plans) > 1 and not _same(plans[0].content, plans[1].content):
                    own = "rng, " if self.dataset is None else ""
                    self._once.warn("rng", _NOT_REPEATABLE.format(self.role, self.name(draw), own))
                # The first sample may load what all others need, and they may be quick.
                left -= time.monotonic() - started if number else 0
                if left < 0 or planner.has_lost_one:
                    return

    def _collate(self, samples: list[Any]) -> tuple[Any, list[ClipStack | AudioStack]]:
        """The batch with a stack in the place of each `Clip` and `Audio`, and those stacks."""
        stacks: list[ClipStack | AudioStack] = []

        def stack(parts: Sequence[Any], *, collate_fn_map: Any = None, row: int = 0) -> Any:
            is_clip = isinstance(parts[0], ClipSpec)
            stacks.append(stack_clips(parts, self.itemsize) if is_clip else stack_audio(parts))
            stacks[-1].first_row = row
            return stacks[-1]

        def keep_apart(row: int, value: Any) -> Any:
            if isinstance(value, ClipSpec | AudioSpec):
                return stack([value], row=row)
            if dataclasses.is_dataclass(value) and any(leaves(value, ClipSpec | AudioSpec)):
                raise ConfigurationError(
                    "a Clip or an Audio may lie in dicts and lists, but not in an object"
                )
            # These may belong to an item, and collate may change them in place.
            if isinstance(value, torch.Tensor):
                return value.clone()
            return value.copy() if isinstance(value, np.ndarray) else value

        first = _structure(samples[0]) if self.stacked else None
        for sample in samples:
            is_dict = isinstance(sample, Mapping)
            if "valid" in sample if is_dict else self.dataset is None or self.skip_bad:
                why = ' for skip_bad to add "valid" to' if self.skip_bad else ""
                raise ConfigurationError(
                    f'{self.role} must return a dict without the key "valid"{why}, not '
                    f"{sample!r:.200}"
                )
            if self.stacked and (parts := _structure(sample)) != first:
                raise ConfigurationError(f"one has the parts {first}, and the other {parts}")
        if not self.stacked:
            apart = [map_leaves(partial(keep_apart, row), each) for row, each in enumerate(samples)]
            return apart, stacks
        functions: dict[Any, Any] = {**default_collate_fn_map, ClipSpec: stack, AudioSpec: stack}
        if self.workers:  # torch would stack them in /dev/shm, which containers keep small.
            functions[torch.Tensor] = lambda parts, collate_fn_map: torch.stack(parts)
        content = collate(samples, collate_fn_map=functions)
        return {**content} if isinstance(content, Mapping) else content, stacks

    def _check_collates(self, draws: list[Draw], samples: list[Any]) -> None:
        try:
            self._collate(samples)
        except Exception as error:
            names = " and ".join(map(self.name, draws))
            who, what = ("samples", "share a batch") if len(draws) > 1 else ("sample", "be read")
            raise ConfigurationError(
                f"The {who} of {names} cannot {what}: {printable(error).rstrip('.')}. {_GOES_ON}"
            ) from error


class Planner:
    """Gives a recipe's plans in the order of their draws, from so many workers or from none."""

    def __init__(self, recipe: CustomRecipe, seed: int, count: int) -> None:
        self.count, self.timeout = count, recipe.timeout
        self.has_lost_one = False
        self._recipe, self._seed = recipe, seed
        self._workers: list[Worker] = []
        self._turns = itertools.cycle(range(count))
        self._results: deque[Callable[[], BatchPlan]] = deque()

    def start(self) -> None:
        """Fork the workers. No thread of the stream may be at work yet, as it could hold a lock."""
        recipe, seed = self._recipe, self._seed
        if recipe.dataset is not None and len(recipe.dataset) != len(recipe.items):
            raise ConfigurationError(
                f"The data set has {len(recipe.dataset):,} samples, and had {len(recipe.items):,} "
                "when its DatasetSource was made. A loader's length is fixed: remove() the loader, "
                "and add a new source."
            )
        for number in range(self.count):
            info = WorkerInfo(
                id=number,
                num_workers=recipe.workers,
                seed=derive(seed, number),
                dataset=recipe.data,
            )
            with uninterrupted(), _plain_torch():
                worker = Worker(partial(recipe.make, seed), partial(recipe.join, seed=seed), info)
                self._workers.append(worker)

    def submit(self, epoch: int, draws: Sequence[Draw]) -> None:
        if not self.count:
            self._results.append(partial(self._recipe.plan, self._seed, epoch, draws))
            return
        worker = self._workers[next(self._turns)]
        worker.submit(epoch, draws)
        self._results.append(partial(worker.result, self.timeout))

    def result(self) -> BatchPlan:
        try:
            return self._results.popleft()()
        except WorkerLost as lost:
            (draw, fate), self.has_lost_one = lost.args, True
            raise PipelineError(
                f"A worker {fate} in {self._recipe.role} for {self._recipe.name(draw)}. {_GOES_ON}"
            ) from None

    def kill(self) -> None:
        """This also ends another thread's wait for a `result`."""
        for worker in self._workers:
            worker.kill()

    def close(self) -> None:
        with uninterrupted():
            self.kill()
            while self._workers:
                self._workers.pop().close()


@contextmanager
def _plain_torch() -> Iterator[None]:
    """A sample must not depend on the loop's modes. A worker keeps those in which it is forked."""
    on_cpu = torch.get_default_device().type == "cpu"
    with torch.inference_mode(False), nullcontext() if on_cpu else torch.device("cpu"):
        yield


def _other_bytes(clip: ClipPlan) -> int:
    channels, dtype = FORMATS[clip.format]
    return 0 if clip.format == "rgb24" else clip.pixels * channels * dtype.itemsize


def _structure(value: Any) -> Any:
    """A sample's keys and nesting. torch would silently drop keys that the first sample lacks."""
    if isinstance(value, Mapping):
        return {key: _structure(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_structure(part) for part in value]
    if isinstance(value, ClipSpec | AudioSpec):
        return "Clip" if isinstance(value, ClipSpec) else "Audio"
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
