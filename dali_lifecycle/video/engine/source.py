"""The one path from clips to batches, as a loader's source."""

import functools
import logging
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from ..._core.classes import Numbering
from ..._core.cores import own_cores, own_memory
from ..._core.epochs import Cursor, EpochSize
from ..._core.interrupts import uninterrupted
from ..._core.report import Estimate
from ..._core.source import Placement
from ..._core.state import LoaderState
from ..._core.warn import Once
from ...errors import UsageError
from ..decoding import native
from ..decoding.capabilities import ASSUMED_CARD, query_card
from ..decoding.config import (
    CARD_SHARE,
    HOST_SHARE,
    BatchNeeds,
    DecoderConfig,
    DecoderSpec,
    Routes,
    choose_config,
)
from ..planning.epoch import EpochOrder
from ..planning.whole import WholeOrder
from ..sampling.pixels import OutputOptions
from ..sampling.plans import Recipe, Workload
from ..scanning.info import VideoInfo
from ..storage import Version
from .batch import Outage
from .context import Context
from .files import VersionsRead
from .stream import VideoStream

SAMPLES_TRIED = 128
"""To plan the buffers of a recipe that does not state its shapes."""
MISSED_SHARE = 0.04
"""If the decoders were not made for so many of the clips, they are chosen again."""
ASSUMED_CARD_BYTES = 80 * 2**30
AUGMENT_COPIES = 4
"""So many copies of a batch's levels are taken to exist while it is augmented."""

_once = Once()


class EngineSource:
    """What the video sources share."""

    kind: str
    collate: Callable[..., Any] | None = None
    """Internal: the loader makes a batch with it, of each list of samples that it reads."""

    def __init__(
        self, recipe: Recipe, order: EpochOrder, options: OutputOptions, numberings: list[Numbering]
    ) -> None:
        self._numberings = numberings
        self._parts = recipe, order, options

    def as_source(
        self, name: str, budget: int | None, epoch_size: int | None = None
    ) -> "VideoEngine":
        """Internal: what the loader `name` reads from."""
        recipe, order, options = self._parts
        order = order if epoch_size is None else order.with_epoch_size(epoch_size)
        outage = Outage(expects_damage=isinstance(order, WholeOrder))
        return VideoEngine(
            name, self.kind, recipe, order, options, budget, self._numberings, outage=outage
        )

    def __len__(self) -> int:
        """Samples in an epoch, over all ranks."""
        return self._parts[1].size

    def __iter__(self) -> NoReturn:
        raise UsageError(
            f"A {type(self).__name__} only describes batches. Add it to a manager first, and use "
            'the loader: manager.add("train", source).'
        )

    def __getitem__(self, index: object) -> NoReturn:
        self.__iter__()


@dataclass(frozen=True)
class _Fit:
    """A source on one card."""

    routes: Routes
    needs: BatchNeeds
    config: DecoderConfig
    cpu_reasons: Counter[str]
    kinds: Counter[VideoInfo]


@dataclass(eq=False)
class VideoEngine:
    """Meets the `Source` protocol."""

    name: str
    kind: str
    recipe: Recipe
    order: EpochOrder
    options: OutputOptions
    budget: int | None
    numberings: Sequence[Numbering] = ()
    on_request: bool = False
    """No batch is begun before a stream's `request` or `read` asks for it."""
    grows: bool = True
    """The look-ahead may grow while the loop waits."""
    outage: Outage = field(default_factory=Outage)

    takes_spares = True

    def __post_init__(self) -> None:
        self._refused: dict[str, Version | None] = {}
        self._once = Once()
        self.versions = VersionsRead() if isinstance(self.order, WholeOrder) else None
        self._met = Counter[VideoInfo]()
        """The kinds of clips that have come since the trial samples."""
        self._loads: dict[int | None, dict[int, Workload]] = {}
        self._fits: dict[tuple[torch.device, bool], _Fit] = {}
        if self.budget is not None:
            # A budget that cannot be met is refused before anything is allocated.
            self._fit_to(None, None)

    @functools.cached_property
    def identity(self) -> Mapping[str, str | int | bool]:
        return {"list order": self.recipe.fingerprint(), **self.order.identity}

    def size(self, placement: Placement) -> EpochSize:
        return self.order.epoch_size(placement)

    def reshard(self, placement: Placement, saved: LoaderState) -> Cursor | None:
        return self.order.reshard(placement, saved)

    def estimate(self, placement: Placement) -> Estimate:
        on_cpu = placement.device.type == "cpu"
        fit = self._fit(placement, assumed=on_cpu)
        needs, config = fit.needs, fit.config
        further = f" to {config.ahead + config.further}" if config.further else ""
        basis = (
            f"decoders: {len(config.decoders)}, CPU threads: {config.threads}, batches ahead: "
            f"{config.ahead}{further}, on {'a card like the H100' if on_cpu else placement.device}"
        )
        return Estimate(config.parts(needs), needs.batch_bytes, config.ceiling(needs), basis)

    def open(
        self, placement: Placement, cursor: Cursor, spares: dict[str, Any] | None = None
    ) -> VideoStream:
        fit = self._fit(placement, assumed=False)
        self._log_routes(fit, placement.device)
        counted = placement.budget is not None and fit.config.ahead
        context = Context(
            placement.device,
            fit.routes.card,
            fit.config,
            self.options,
            fit.needs.batch_bytes if counted else None,
            self._refused,
            self._once,
            self.versions,
        )
        refit = functools.partial(self._refit, fit)
        parts = self.recipe, self.order, self.outage, refit
        stream = VideoStream(context, placement, cursor, *parts)
        try:
            with uninterrupted():
                stream.decoders.open(spares or {}, larger=self.budget is None)
        except BaseException:
            stream.close()
            raise
        return stream

    def stop_growing(self) -> bool:
        """Give up the look-ahead's growth, in the streams to come. Returns whether it had any."""
        if not any(fit.config.further for fit in self._fits.values()):
            return False
        self.grows = False
        self._fits.clear()
        return True

    def _fit(self, placement: Placement, assumed: bool) -> _Fit:
        key = placement.device, assumed
        if key not in self._fits:
            self._fits[key] = self._fit_to(placement.seed, None if assumed else placement.device)
        return self._fits[key]

    def _refit(self, fit: _Fit, kinds: Counter[VideoInfo]) -> bool:
        """Learn of kinds that the trial has missed. Under a budget, the estimate must stay true."""
        if not kinds or fit.routes.card.absent or self.budget is not None:
            return False
        known = [DecoderSpec.of([kind]) for kind in fit.kinds if not kind.cpu_reason]
        missed = sum(
            count
            for kind, count in kinds.items()
            if not kind.cpu_reason and not any(s.covers(DecoderSpec.of([kind])) for s in known)
        )
        if missed < MISSED_SHARE * kinds.total():
            return False
        self._met |= kinds
        self._fits.clear()
        return True

    def _fit_to(self, seed: int | None, device: torch.device | None) -> _Fit:
        if seed not in self._loads:
            tried = self.order.some_draws(SAMPLES_TRIED).items()
            self._loads[seed] = {size: self.recipe.workload(seed, draws) for size, draws in tried}
        loads = self._loads[seed]
        kinds = functools.reduce(operator.or_, (load.kinds for load in loads.values()), self._met)
        formats = {(kind.codec, kind.bit_depth) for kind in kinds if not kind.cpu_reason}
        routes = Routes.of(kinds, ASSUMED_CARD if device is None else query_card(device, formats))
        reasons: Counter[str] = Counter()
        for kind, count in kinds.items():
            reasons[routes.card.cpu_reason(kind)] += count
        each = [self._needs(batch_size, load) for batch_size, load in loads.items()]
        heaviest = max(each, key=lambda needs: needs.batch_bytes)
        needs = replace(heaviest, augment_bytes=max(needs.augment_bytes for needs in each))
        limits = own_cores(), self.budget, _room_ahead(device) if self.grows else 0
        config = choose_config(self.name, needs, routes, self.options, *limits)
        fast = reasons.pop("", 0)
        if fast and not config.decoders:
            reasons["the memory_budget has no room for a decoder"] = fast
        return _Fit(routes, needs, config, reasons, kinds)

    def _needs(self, batch_size: int, workload: Workload) -> BatchNeeds:
        levels = batch_size * workload.sample_pixels * 3
        itemsize = self.options.pixels.dtype.itemsize
        # Values of 16 bits are worked out in 32.
        copies = AUGMENT_COPIES + (4 if itemsize == 2 else itemsize)
        return BatchNeeds(
            batch_size=batch_size,
            batch_bytes=levels * itemsize + batch_size * workload.other_bytes,
            clip_frames=workload.clip_frames,
            augment_bytes=0 if self.options.augment is None else levels * copies,
            in_order=workload.in_order,
            on_request=self.on_request,
        )

    def _log_routes(self, fit: _Fit, device: torch.device) -> None:
        if not native.is_there():
            _once.log(
                "no core",
                "The compiled core cannot be used, so videos are decoded and resized in Python, on "
                "the CPU, which is many times slower. `dali-lifecycle doctor` gives the cause and "
                "the fix.",
            )
        elif fit.cpu_reasons:
            why = ", ".join(f"{reason} ({n})" for reason, n in fit.cpu_reasons.most_common())
            self._once.log(
                "routes",
                f'Loader "{self.name}" decodes {fit.cpu_reasons.total()} of {fit.kinds.total()} '
                f"videos on the CPU, which is slower: {fit.routes.card.absent or why}.",
                logging.WARNING if device.type == "cuda" else logging.INFO,
            )


def _room_ahead(device: torch.device | None) -> int:
    """The bytes that may lie ahead of a loop that waits."""
    if device is None:
        return int(CARD_SHARE * ASSUMED_CARD_BYTES)
    if device.type == "cuda":
        return int(CARD_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return int(HOST_SHARE * own_memory())
