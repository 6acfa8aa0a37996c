"""The recipe of a `ClipSource` or a `DatasetSource`: whatever the user's code returns."""

import dataclasses
import itertools
import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils.worker import WorkerInfo

from ..._core.containers import leaves
from ..._core.generators import generators_kept, seed_generators
from ..._core.interrupts import uninterrupted
from ..._core.seeds import derive
from ..._core.warn import Once
from ...errors import ConfigurationError, LifecycleError, PipelineError, VideoError
from ..index.video import Video
from ..manifest.messages import printable
from ..scanning.info import VideoInfo, count_kinds
from .collating import agree, kept_apart, stacked
from .items import fingerprint_of, fingerprint_of_lists
from .pixels import FORMATS, OutputOptions
from .plans import AudioStack, BatchPlan, ClipStack, Draw, Workload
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
_NO_WISHES = torch.uint8, "TCHW", None
_GOES_ON = "Once that is mended, the loader goes on from the same batch."
_NOT_REPEATABLE = (
    "{} gave two different answers for {} and the same seeds, so batches will change after a "
    "peek, a switch or a resume, and ranks that share a model will disagree. Draw from {}random, "
    "np.random or torch, and not from a generator of your own. If another thread draws from "
    "those meanwhile, pass num_workers=1."
)
_NO_CLIPS = (
    "dtype=, mean=, std=, layout= and augment= apply to Clips, and {} returns none, so they have "
    "no effect. Return the Clip without calling read(), or do that work in __getitem__."
)


@dataclasses.dataclass(eq=False)
class CustomRecipe:
    """Meets the `Recipe` protocol. Only `make` runs the user's function."""

    items: Sequence[Any]
    sample: Callable[..., Any]
    kinds: Counter[VideoInfo]
    """The kinds of the videos that could be found in the items."""
    in_order: bool
    buckets: NDArray[np.intp] | None
    options: OutputOptions
    stacked: bool
    """If not, the samples stay a list, for the user's `collate`."""
    workers: int
    timeout: float
    dataset: Any = None
    """Of a `DatasetSource`, whose items are its numbers."""
    _once: Once = dataclasses.field(default_factory=Once)

    def __post_init__(self) -> None:
        # Now, since a data set may go on to fill a cache, or to shuffle itself for each epoch.
        self._lists = "" if self.dataset is None else fingerprint_of_lists(self.dataset)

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
        return fingerprint_of(self.data) + self._lists

    def workload(self, seed: int | None, draws: Sequence[Draw]) -> Workload:
        kinds, pixels, frames, other_bytes = Counter[VideoInfo](), 1, 1, 0
        tried = False
        for plan in () if seed is None else self._trials(seed, draws):
            tried, clips = True, [stack.clips[0] for stack in plan.stacks]
            kinds += count_kinds(clip.video.info for clip in clips)
            pixels = max(pixels, sum(clip.pixels for clip in clips if clip.format == "rgb24"))
            other_bytes = max(other_bytes, sum(map(_other_bytes, leaves(plan.content))))
            wanted = {(clip.video.path, frame) for clip in clips for frame in clip.frames}
            frames = max([frames, *Counter(path for path, _ in wanted).values()])
        wishes = self.options.pixels.dtype, self.options.pixels.layout, self.options.augment
        if self.dataset is not None and tried and not kinds and wishes != _NO_WISHES:
            self._once.warn("no clips", _NO_CLIPS.format(self.role))
        return Workload(self.kinds | kinds, pixels, frames, self.in_order, other_bytes)

    def plan(self, seed: int, epoch: int, draws: Sequence[Draw]) -> BatchPlan:
        """It borrows the global generators, so no other thread may draw from them meanwhile."""
        with generators_kept(), _plain_torch():
            return self.join(draws, [self.make(seed, epoch, draw) for draw in draws], seed)

    def make(self, seed: int, epoch: int, draw: Draw) -> Any:
        """A sample or, under `skip_bad`, the `VideoError` that it raised."""
        rng = None  # A data set takes none, and it is dear to make.
        if self.dataset is None:
            rng = np.random.default_rng([derive("sample", seed, epoch), draw.place])
        seed_generators(seed, epoch, draw.place)
        try:
            return self.sample(self.items[draw.item], rng)
        except Exception as error:
            if self.options.skip_bad and isinstance(error, VideoError):
                return VideoError(printable(error))  # Without the frames of its traceback.
            what = f"raised {type(error).__name__} for {self.name(draw)}: {printable(error)}"
            raise PipelineError(f"{self.role} {what.rstrip('.: ')}. {_GOES_ON}") from error

    def join(self, draws: Sequence[Draw], samples: list[Any], seed: int) -> BatchPlan:
        """The batch of what `make` gave."""
        failed = {row: str(s) for row, s in enumerate(samples) if isinstance(s, VideoError)}
        if failed:
            good = [sample for row, sample in enumerate(samples) if row not in failed]
            other = good[0] if good else self._stand_in(seed, draws[-1], samples[-1])
            samples = [other if row in failed else sample for row, sample in enumerate(samples)]
        try:
            content = self._collate(samples)
        except Exception:
            self._raise_for_culprit(draws, samples)
            raise
        stacks = list(leaves(content))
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
        others = self._others(draw.item)
        for item in others:
            sample = self.make(seed, 0, draw._replace(item=item))
            if not isinstance(sample, VideoError):
                return sample
        raise VideoError(
            f"{error} That is {self.name(draw)}, the first of {1 + len(others)} in a row that "
            f"cannot be read, and skip_bad does not get past so many. Check the storage. "
            f"{_GOES_ON}"
        )

    def _others(self, item: int) -> list[int]:
        """Its own bucket's come first. Bad files lie together, so shuffled data is tried widely."""
        groups: list[Any] = [range(len(self.items))]
        if self.buckets is not None:
            groups.insert(0, np.flatnonzero(self.buckets == self.buckets[item]))
        found = [item]
        for group in groups:
            start = bisect_left(group, item)
            step = 1 if self.in_order else max(1, len(group) // _MOST_STAND_INS)
            for place in range(_MOST_STAND_INS):
                found.append(int(group[(start + place * step) % len(group)]))
        return list(dict.fromkeys(found))[1:_MOST_STAND_INS]

    def _trials(self, seed: int, draws: Sequence[Draw]) -> Iterator[BatchPlan]:
        """The plan of each sample that can be made. The others raise when their batch is due.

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
                    yield plans[0]
                if len(plans) > 1 and not agree(plans[0].content, plans[1].content):
                    own = "rng, " if self.dataset is None else ""
                    self._once.warn("rng", _NOT_REPEATABLE.format(self.role, self.name(draw), own))
                # The first sample may load what all others need, and they may be quick.
                left -= time.monotonic() - started if number else 0
                if left < 0 or planner.has_lost_one:
                    return

    def _collate(self, samples: list[Any]) -> Any:
        skip_bad = self.options.skip_bad
        for sample in samples:
            is_dict = isinstance(sample, Mapping)
            if "valid" in sample if is_dict else self.dataset is None or skip_bad:
                why = ' for skip_bad to add "valid" to' if skip_bad else ""
                raise ConfigurationError(
                    f'{self.role} must return a dict without the key "valid"{why}, not '
                    f"{sample!r:.200}"
                )
        collate = stacked if self.stacked else kept_apart
        content = collate(samples, self.options.pixels.dtype.itemsize)
        return {**content} if isinstance(content, Mapping) else content

    def _raise_for_culprit(self, draws: Sequence[Draw], samples: list[Any]) -> None:
        """That is the first sample which cannot be collated alone, or else beside the first."""
        rows = range(len(samples))
        for group in [[row] for row in rows] + [[0, row] for row in rows[1:]]:
            try:
                self._collate([samples[row] for row in group])
            except Exception as error:
                names = " and ".join(self.name(draws[row]) for row in group)
                who, what = ("samples", "share a batch") if group[1:] else ("sample", "be read")
                cause = printable(error).rstrip(".")
                raise ConfigurationError(
                    f"The {who} of {names} cannot {what}: {cause}. {_GOES_ON}"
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
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield


def _other_bytes(part: Any) -> int:
    """Of one part of a sample, unless that is a clip in "rgb24"."""
    if isinstance(part, ClipStack) and (clip := part.clips[0]).format != "rgb24":
        channels, dtype = FORMATS[clip.format]
        return clip.pixels * channels * dtype.itemsize
    if isinstance(part, AudioStack):
        return part.sounds[0].channels * part.sounds[0].length * torch.float32.itemsize
    is_dense = isinstance(part, torch.Tensor) and part.layout == torch.strided
    return part.nbytes if is_dense or isinstance(part, np.ndarray) else 0
