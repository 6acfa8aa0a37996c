"""The one path from clips to batches, as a loader's source."""

import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from .._core.cursor import Cursor
from .._core.estimate import Estimate
from .._core.shards import EpochSize
from .._core.source import Placement
from ..errors import UsageError
from .batching.geometry import cut_of, memory_of
from .batching.stream import VideoStream
from .decoding.assignment import Routes, work_of
from .decoding.capabilities import ASSUMED_CARD, query_card
from .decoding.config import DecoderConfig, Demand, choose_config
from .decoding.frames import format_bound
from .decoding.health import FileHealth
from .decoding.pool import DecoderPool
from .index.build import usable_cores
from .planning.epoch import EpochOrder
from .sampling.clips import Draw
from .sampling.recipe import Delivery, Outlook, Recipe

SAMPLES_TRIED = 128
"""To plan the buffers of a recipe that does not state its shapes."""
AUGMENT_COPIES = 3
"""DALI is taken to hold so many copies of a batch while it augments it."""

log = logging.getLogger("dali_lifecycle")


class EngineSource:
    """What `VideoSource` and `ClipSource` share."""

    kind: str

    def __init__(self, recipe: Recipe, order: EpochOrder, delivery: Delivery) -> None:
        self._parts = recipe, order, delivery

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
    demand: Demand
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
        delivery: Delivery,
        budget: int | None,
    ) -> None:
        self.kind = kind
        self._name = name
        self._recipe = recipe
        self._order = order
        self._delivery = delivery
        self._budget = budget
        self._health = FileHealth()
        self._logged_routes = False
        self._fits: dict[tuple[torch.device, bool], _Fit] = {}
        if budget is not None:
            # A budget that cannot be met is refused before anything is allocated.
            self._fit_to(recipe.outlook(None, list), None)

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
        demand, config = fit.demand, fit.config
        basis = (
            f"decoders: {len(config.decoders)}, frames at a time: "
            f"{config.slot_bytes // demand.frame_bytes}, batches ahead: {config.ahead}, on "
            f"{'a card like the H100' if on_cpu else placement.device}"
        )
        return Estimate(config.parts(demand), demand.batch_bytes, config.ceiling(demand), basis)

    def open(
        self, placement: Placement, cursor: Cursor, spares: dict[str, Any] | None = None
    ) -> VideoStream:
        fit = self._fit(placement, assumed=False)
        self._log_routes(fit, placement.device)
        pool = DecoderPool(placement.device, fit.config, fit.routes, self._health)
        stream = VideoStream(
            placement,
            cursor,
            self._recipe,
            self._order,
            self._delivery,
            fit.demand,
            fit.config,
            pool,
        )
        pool.adopt(spares or {}, larger=self._budget is None)
        return stream

    def _fit(self, placement: Placement, assumed: bool) -> _Fit:
        key = placement.device, assumed
        if key not in self._fits:
            outlook = self._recipe.outlook(placement.seed, lambda: self._some_draws(placement))
            self._fits[key] = self._fit_to(outlook, None if assumed else placement.device)
        return self._fits[key]

    def _some_draws(self, placement: Placement) -> list[Draw]:
        """Spread over epoch 0, and the same on every rank."""
        whole = replace(placement, rank=0, ranks=1, drop_last=False)
        batches = self._order.epoch_size(whole).batches
        count = -(-SAMPLES_TRIED // self._order.batch_size)
        positions = range(0, batches, -(-batches // count))
        found = (next(self._order.batches(whole, Cursor(0, position))) for position in positions)
        return list(itertools.chain.from_iterable(found))

    def _fit_to(self, outlook: Outlook, device: torch.device | None) -> _Fit:
        kinds = outlook.kinds
        formats = {(kind.codec, kind.bit_depth) for kind in kinds if not kind.cpu_reason}
        routes = Routes.of(kinds, ASSUMED_CARD if device is None else query_card(device, formats))
        reasons: Counter[str] = Counter()
        for kind, count in kinds.items():
            reasons[routes.card.cpu_reason(kind)] += count
        demand = self._demand(outlook, routes)
        config = choose_config(
            self._name, demand, routes, _own_cores(), self._delivery.decoders, self._budget
        )
        fast = reasons.pop("", 0)
        if fast and not config.decoders:
            reasons["the memory_budget has no room for a decoder"] = fast
        return _Fit(routes, demand, config, reasons, kinds.total())

    def _demand(self, outlook: Outlook, routes: Routes) -> Demand:
        delivery, kinds = self._delivery, outlook.kinds
        batch_size = min(self._order.batch_size, self._order.size)
        levels = batch_size * outlook.sample_pixels * 3
        itemsize = delivery.pixels.dtype.itemsize
        memory = [
            memory_of(cut_of(view, kind, format_bound(kind)), format_bound(kind), itemsize)
            for kind, view in outlook.views
        ]
        work = {kind: work_of(kind, count) for kind, count in kinds.items()}
        on_cpu = sum(part for kind, part in work.items() if routes.card.cpu_reason(kind))
        return Demand(
            batch_size=batch_size,
            batch_bytes=levels * itemsize,
            clip_frames=outlook.clip_frames,
            frame_bytes=max((format_bound(kind).nbytes for kind in kinds), default=1),
            work_bytes=max((held for held, _ in memory), default=1),
            scratch_bytes=max((scratch for _, scratch in memory), default=1),
            augment_bytes=0 if delivery.augment is None else levels * (AUGMENT_COPIES + itemsize),
            in_order=outlook.in_order,
            cpu_share=on_cpu / sum(work.values()) if work else 1,
        )

    def _log_routes(self, fit: _Fit, device: torch.device) -> None:
        if fit.cpu_reasons and not self._logged_routes:
            self._logged_routes = True
            reasons = fit.cpu_reasons.most_common()
            why = ", ".join(f"{reason} ({count})" for reason, count in reasons)
            log.log(
                logging.WARNING if device.type == "cuda" else logging.INFO,
                'Loader "%s" decodes %d of %d videos on the CPU, which is slower: %s.',
                self._name, fit.cpu_reasons.total(), fit.videos, fit.routes.card.absent or why,
            )  # fmt: skip


def _own_cores() -> int:
    """Ranks on one machine share its cores, unless the launcher has given each its own."""
    cores, ranks = usable_cores(), os.environ.get("LOCAL_WORLD_SIZE", "")
    shared = cores == os.cpu_count() and ranks.isdecimal()
    return max(1, cores // max(1, int(ranks))) if shared else cores
