"""A `VideoSource` as one loader's source: routes, layout and streams for a placement."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, replace

import torch

from .._core.cursor import Cursor
from .._core.estimate import Estimate
from .._core.shards import EpochSize, epoch_size_of
from .._core.source import Placement
from .batching.stream import VideoStream
from .decoding.capabilities import ASSUMED_CARD, query_card
from .decoding.footprint import (
    DecoderConfig,
    Demand,
    choose_layout,
    demand_of,
    reads_densely,
    shares_across_batches,
)
from .decoding.kinds import group_by_kind
from .decoding.pool import DecoderPool
from .decoding.results import FileHealth
from .decoding.routes import Routes
from .index.build import usable_cores
from .planning.epoch import seen_before
from .planning.reads import Cutting
from .sampling.recipe import Recipe

MOST_SOFTWARE_LANES = 16

log = logging.getLogger("dali_lifecycle")


@dataclass(frozen=True)
class _Fit:
    """A source on one card."""

    routes: Routes
    demand: Demand
    layout: DecoderConfig
    slow_reasons: Counter[str]


class VideoEngine:
    """Meets the `Source` protocol."""

    kind = "video"

    def __init__(self, name: str, source: Recipe, budget: int | None) -> None:
        self._name = name
        self._source = source
        self._budget = budget
        self._findings = FileHealth()
        self._logged_routes = False
        # Going through the videos now keeps that out of the first switch, and refuses a budget
        # that cannot be met before anything is allocated.
        self._kinds = group_by_kind(source.videos)
        self._fits: dict[torch.device, _Fit] = {}
        self._fit(torch.device("cpu"))

    def size(self, placement: Placement) -> EpochSize:
        return epoch_size_of(
            len(self._source), self._source.batch_size, placement.rank, placement.ranks,
            drop_last=placement.drop_last, pad=placement.pad_shards,
        )  # fmt: skip

    def estimate(self, placement: Placement) -> Estimate:
        fit = self._fit(placement.device)
        demand, layout = fit.demand, fit.layout
        card = "a card like the H100" if placement.device.type == "cpu" else str(placement.device)
        basis = f"decoders: {layout.lanes}, frames a read: {layout.length}, on {card}"
        return Estimate(demand.parts(layout), demand.batch_bytes, demand.ceiling(layout), basis)

    def reshard(self, placement: Placement, cursor: Cursor, saved_ranks: int) -> Cursor:
        """Go back to the step that holds the first unseen clip; its seen ones are not valid."""
        size = self.size(placement)
        seen = max(seen_before(cursor), cursor.position * size.batch_size * saved_ranks)
        if seen >= size.data_size:
            return replace(cursor, position=size.batches, bookmark=None)
        position = min(size.batches, seen // (size.batch_size * placement.ranks))
        return replace(cursor, position=position, bookmark={"seen": seen} if seen else None)

    def open(self, placement: Placement, cursor: Cursor) -> VideoStream:
        source, fit = self._source, self._fit(placement.device)
        on_gpu = placement.device.type == "cuda"
        self._log_routes(fit.slow_reasons if on_gpu else None)
        software_lanes = source.decoders or min(usable_cores(), MOST_SOFTWARE_LANES)
        length = fit.layout.length if on_gpu else source.sampling.frames
        return VideoStream(
            source,
            placement,
            self.size(placement),
            cursor,
            Cutting(length, fit.layout.step, shares_across_batches(source)),
            DecoderPool(placement, fit.layout, software_lanes, self._findings),
            self._findings,
            lambda video: on_gpu and not fit.routes.slow_reason(video.info),
            fit.layout.ahead,
        )

    def _fit(self, device: torch.device) -> _Fit:
        if device not in self._fits:
            formats = {
                (k.info.codec, k.info.bit_depth) for k in self._kinds if not k.info.slow_reason
            }
            card = query_card(device, formats) if device.type == "cuda" else ASSUMED_CARD
            routes = Routes.of(self._kinds, card, reads_densely(self._source))
            reasons: Counter[str] = Counter()
            for kind in self._kinds:
                reasons[routes.slow_reason(kind.info)] += kind.videos
            del reasons[""]
            fast = [kind for kind in self._kinds if not routes.slow_reason(kind.info)]
            demand = demand_of(self._source, fast, self._batch_bytes())
            decoders = self._source.decoders
            layout = choose_layout(self._name, demand, card.engines, decoders, self._budget)
            self._fits[device] = _Fit(routes, demand, layout, reasons)
        return self._fits[device]

    def _batch_bytes(self) -> int:
        source, framing = self._source, self._source.framing
        sizes = {
            size for kind in self._kinds for size in framing.resized_sizes(kind.info.upright_size)
        }
        pixels = math.prod(framing.crop) if framing.crop else max(map(math.prod, sizes))
        frames = source.batch_size * source.sampling.frames
        return frames * pixels * 3 * source.pixels.dtype.itemsize

    def _log_routes(self, reasons: Counter[str] | None) -> None:
        total = len(self._source.videos)
        if self._logged_routes:
            return
        self._logged_routes = True
        message = 'Loader "%s" decodes %d of %d videos on the CPU, which is slower: %s.'
        if reasons is None:
            log.info(message, self._name, total, total, "the manager is not on a GPU")
        elif reasons:
            why = ", ".join(f"{reason} ({count})" for reason, count in reasons.most_common())
            log.warning(message, self._name, reasons.total(), total, why)
