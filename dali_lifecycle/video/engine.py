"""The one path from clips to batches, as a loader's source."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from .._core.cores import own_cores
from .._core.cursor import Cursor
from .._core.estimate import Estimate
from .._core.shards import EpochSize
from .._core.source import Placement
from ..errors import UsageError
from .batching.stream import VideoStream
from .decoding import native
from .decoding.assignment import Routes
from .decoding.capabilities import ASSUMED_CARD, query_card
from .decoding.config import BatchNeeds, DecoderConfig, choose_config
from .decoding.health import FileHealth
from .decoding.pool import DecoderPool
from .planning.epoch import EpochOrder
from .sampling.plans import Draw
from .sampling.recipe import OutputOptions, Recipe, Workload

SAMPLES_TRIED = 128
"""To plan the buffers of a recipe that does not state its shapes."""
AUGMENT_COPIES = 4
"""So many copies of a batch's levels are taken to exist while it is augmented."""

log = logging.getLogger("dali_lifecycle")


class EngineSource:
    """What `VideoSource` and `ClipSource` share."""

    kind: str

    def __init__(self, recipe: Recipe, order: EpochOrder, options: OutputOptions) -> None:
        self._parts = recipe, order, options

    def as_source(self, name: str, budget: int | None) -> "VideoEngine":
        """Internal: what the loader `name` reads from."""
        return VideoEngine(name, self.kind, *self._parts, budget)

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
    videos: int


class VideoEngine:
    """Meets the `Source` protocol."""

    takes_spares = True

    def __init__(
        self,
        name: str,
        kind: str,
        recipe: Recipe,
        order: EpochOrder,
        options: OutputOptions,
        budget: int | None,
        *,
        on_request: bool = False,
    ) -> None:
        """With `on_request`, no batch is begun before a stream's `request` or `read` asks."""
        self._on_request = on_request
        self.kind = kind
        self._name = name
        self._recipe = recipe
        self._order = order
        self._options = options
        self._budget = budget
        self._health = FileHealth()
        self._logged_routes = False
        self._fits: dict[tuple[torch.device, bool], _Fit] = {}
        if budget is not None:
            # A budget that cannot be met is refused before anything is allocated.
            self._fit_to(recipe.workload(None, list), None)

    @functools.cached_property
    def identity(self) -> Mapping[str, str | int | bool]:
        return {"list order": self._recipe.fingerprint(), **self._order.identity}

    def size(self, placement: Placement) -> EpochSize:
        return self._order.epoch_size(placement)

    def reshard(self, placement: Placement, cursor: Cursor, saved_ranks: int) -> Cursor | None:
        return self._order.reshard(placement, cursor, saved_ranks)

    def estimate(self, placement: Placement) -> Estimate:
        on_cpu = placement.device.type == "cpu"
        fit = self._fit(placement, assumed=on_cpu)
        needs, config = fit.needs, fit.config
        basis = (
            f"decoders: {len(config.decoders)}, CPU threads: {config.threads}, batches ahead: "
            f"{config.ahead}, on {'a card like the H100' if on_cpu else placement.device}"
        )
        return Estimate(config.parts(needs), needs.batch_bytes, config.ceiling(needs), basis)

    def open(
        self, placement: Placement, cursor: Cursor, spares: dict[str, Any] | None = None
    ) -> VideoStream:
        fit = self._fit(placement, assumed=False)
        self._log_routes(fit, placement.device)
        pixels = self._options.decoded_pixels
        pool = DecoderPool(placement.device, fit.config, fit.routes.card, pixels, self._health)
        stream = VideoStream(
            placement,
            cursor,
            self._recipe,
            self._order,
            self._options,
            fit.needs,
            fit.config,
            pool,
        )
        pool.adopt(spares or {}, larger=self._budget is None)
        return stream

    def _fit(self, placement: Placement, assumed: bool) -> _Fit:
        key = placement.device, assumed
        if key not in self._fits:
            workload = self._recipe.workload(placement.seed, lambda: self._some_draws(placement))
            self._fits[key] = self._fit_to(workload, None if assumed else placement.device)
        return self._fits[key]

    def _some_draws(self, placement: Placement) -> list[Draw]:
        """Spread over epoch 0, and the same on every rank."""
        whole = replace(placement, rank=0, ranks=1, drop_last=False)
        batches = self._order.epoch_size(whole).batches
        count = -(-SAMPLES_TRIED // self._order.batch_size)
        positions = range(0, batches, -(-batches // count))
        found = (next(self._order.batches(whole, Cursor(0, position))) for position in positions)
        return list(itertools.chain.from_iterable(found))

    def _fit_to(self, workload: Workload, device: torch.device | None) -> _Fit:
        kinds = workload.kinds
        formats = {(kind.codec, kind.bit_depth) for kind in kinds if not kind.cpu_reason}
        routes = Routes.of(kinds, ASSUMED_CARD if device is None else query_card(device, formats))
        reasons: Counter[str] = Counter()
        for kind, count in kinds.items():
            reasons[routes.card.cpu_reason(kind)] += count
        needs = self._needs(workload)
        config = choose_config(self._name, needs, routes, self._options, own_cores(), self._budget)
        fast = reasons.pop("", 0)
        if fast and not config.decoders:
            reasons["the memory_budget has no room for a decoder"] = fast
        return _Fit(routes, needs, config, reasons, kinds.total())

    def _needs(self, workload: Workload) -> BatchNeeds:
        batch_size = min(self._order.batch_size, self._order.size)
        levels = batch_size * workload.sample_pixels * 3
        itemsize = self._options.pixels.dtype.itemsize
        # Values of 16 bits are worked out in 32.
        copies = AUGMENT_COPIES + (4 if itemsize == 2 else itemsize)
        return BatchNeeds(
            batch_size=batch_size,
            batch_bytes=levels * itemsize,
            clip_frames=workload.clip_frames,
            augment_bytes=0 if self._options.augment is None else levels * copies,
            in_order=workload.in_order,
            on_request=self._on_request,
        )

    def _log_routes(self, fit: _Fit, device: torch.device) -> None:
        if not native.load_if_there():
            _warn_of_the_missing_core()
        elif fit.cpu_reasons and not self._logged_routes:
            self._logged_routes = True
            reasons = fit.cpu_reasons.most_common()
            why = ", ".join(f"{reason} ({count})" for reason, count in reasons)
            log.log(
                logging.WARNING if device.type == "cuda" else logging.INFO,
                'Loader "%s" decodes %d of %d videos on the CPU, which is slower: %s.',
                self._name, fit.cpu_reasons.total(), fit.videos, fit.routes.card.absent or why,
            )  # fmt: skip


@functools.cache
def _warn_of_the_missing_core() -> None:
    log.warning(
        "The compiled core cannot be used, so videos are decoded and resized in Python, on the "
        "CPU, which is many times slower. `dali-lifecycle doctor` gives the cause and the fix."
    )
