"""Filling the batches that are under way with frames, in whatever order those are decoded."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..._core.seeds import derive
from ...errors import VideoError
from ..decoding.config import DecoderConfig, Demand
from ..decoding.health import FileHealth
from ..decoding.staging import DecodedFrames
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest, plan_requests
from ..sampling.clips import BatchPlan, ClipPlan, ClipStack
from ..sampling.pixels import LEVELS
from ..sampling.recipe import Delivery
from .augmenter import Augmenter
from .colour import is_approximate
from .converter import Converter, Piece
from .finished import FinishedBatch
from .geometry import cut_of


@dataclass(eq=False)
class _OpenBatch:
    plan: BatchPlan
    seed: int
    awaited: set[DecodeRequest] = field(default_factory=set)
    faults: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The file and what is wrong with it, by the rows that it spoils."""
    error: BaseException | None = None
    tensors: dict[ClipStack, torch.Tensor] = field(default_factory=dict)


class _Target(NamedTuple):
    batch: _OpenBatch
    stack: ClipStack
    row: int


class Assembler:
    """Belongs to the prefetcher's thread, and works on that thread's stream."""

    def __init__(
        self, device: torch.device, delivery: Delivery, health: FileHealth, most_bytes: int | None
    ) -> None:
        self._device = device
        self._delivery = delivery
        self._health = health
        self._most_bytes = most_bytes
        """Of a batch, as a budget counts it."""
        self._pixels = delivery.pixels if delivery.augment is None else LEVELS
        self._open: deque[_OpenBatch] = deque()
        self._uses: dict[DecodeRequest, list[tuple[ClipPlan, _Target]]] = {}
        self._pipelines = ExitStack()

    def build(self, demand: Demand, config: DecoderConfig) -> None:
        device, delivery = self._device, self._delivery
        self._converter = Converter(device, self._pixels, config.run_bytes, demand.scratch_bytes)
        self._pipelines.callback(self._converter.close)
        self._converter.build()
        if delivery.augment is not None:
            self._augmenter = Augmenter(
                device, delivery.pixels, delivery.augment, demand.batch_size
            )
            self._pipelines.callback(self._augmenter.close)
            self._augmenter.build()

    def close(self) -> None:
        for batch in self._open:
            batch.tensors.clear()
        self._open.clear()
        self._uses.clear()
        self._pipelines.close()

    def __len__(self) -> int:
        """The batches that are under way."""
        return len(self._open)

    @property
    def next_is_decoded(self) -> bool:
        return bool(self._open) and not self._open[0].awaited

    @property
    def awaited(self) -> set[DecodeRequest]:
        """What the oldest batch still waits for."""
        return set(self._open[0].awaited) if self._open else set()

    def begin(self, plans: Sequence[tuple[BatchPlan, int]]) -> list[DecodeRequest]:
        """Take on batches with their seeds. Their clips share the requests that are returned."""
        batches = [_OpenBatch(plan, seed) for plan, seed in plans]
        uses = plan_requests(
            (stack.clips[row], _Target(batch, stack, row))
            for batch in batches
            for row in range(len(batch.plan.valid))
            for stack in batch.plan.stacks
        )
        for request, served in uses.items():
            for _, target in served:
                target.batch.awaited.add(request)
        self._open += batches
        self._uses |= uses
        return list(uses)

    def note_decoded(self, request: DecodeRequest) -> None:
        """All of a request's frames have been reported, though some may still wait in slots."""
        for clip, (batch, _, row) in self._uses[request]:
            batch.awaited.discard(request)
            batch.error = batch.error or request.error
            if spoilt := request.faults and request.faults.keys() & clip.frames:
                batch.faults[row] = clip.video.path, request.faults[min(spoilt)]

    def fill(self, decoded: Sequence[DecodedFrames]) -> None:
        self._converter.convert(piece for frames in decoded for piece in self._pieces(frames))
        for frames in decoded:
            if is_approximate(name := frames.format.colorspace):
                self._health.warn_once(
                    "colours",
                    f'"{printable(frames.request.video.path)}" is tagged with the colour matrix '
                    f"{name}. Its colours, and those of others like it, may be approximate.",
                )

    def finish_next(self) -> FinishedBatch:
        """The oldest batch, whose frames must all have been filled in."""
        batch = self._open[0]
        if batch.error is not None:
            raise batch.error
        plan, valid = batch.plan, list(batch.plan.valid)
        for row, (path, fault) in sorted(batch.faults.items()):
            self._report(printable(path), fault)
            valid[row] = False
        videos = {}
        for number, stack in enumerate(plan.stacks):
            video = self._tensor(batch, stack)
            for row in batch.faults:
                self._pixels.blacken(video[row])
            if self._delivery.augment is not None:
                video = self._augmenter.apply(video, derive(batch.seed, number))
            videos[stack] = video
        batch.tensors.clear()
        self._open.popleft()
        self._uses = {
            request: uses for request, uses in self._uses.items() if uses[-1][1].batch is not batch
        }
        if batch.faults and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return FinishedBatch({**plan.content, "valid": np.array(valid)}, videos)

    def _tensor(self, batch: _OpenBatch, stack: ClipStack) -> torch.Tensor:
        if stack not in batch.tensors:
            clip = stack.clips[0]
            shape = self._pixels.shape(len(stack.clips), len(clip.frames), clip.view.size)
            batch.tensors[stack] = torch.empty(shape, dtype=self._pixels.dtype, device=self._device)
            size = sum(tensor.numel() for tensor in batch.tensors.values())
            if self._most_bytes and size * self._delivery.pixels.dtype.itemsize > self._most_bytes:
                self._health.warn_once(
                    "size",
                    "A batch is larger than the samples that were tried for the memory_budget "
                    "foretold, so the loader may exceed that. Leave it some room.",
                )
        return batch.tensors[stack]

    def _pieces(self, decoded: DecodedFrames) -> Iterator[Piece]:
        places = {number: place for place, number in enumerate(decoded.numbers)}
        form, address = decoded.format, decoded.memory.data_ptr()
        for clip, (batch, stack, row) in self._uses[decoded.request]:
            if stretches := _stretches([places.get(number) for number in clip.frames]):
                info, tensor = clip.video.info, self._tensor(batch, stack)
                cut = cut_of(clip.view, info, form)
                for first, place, count in stretches:
                    start = address + place * form.nbytes
                    yield Piece(start, count, form, cut, info.transposed, tensor, row, first)

    def _report(self, path: str, fault: str) -> None:
        if not self._delivery.skip_bad:
            raise VideoError(
                f'"{path}" {fault}. Mend or remove it, or pass skip_bad=True to have its clips '
                "marked as not valid."
            )
        message = f'"{path}" {fault}. Black clips, marked not valid, stand in.'
        self._health.warn_once(f"damaged {path}", message)


def _stretches(places: Sequence[int | None]) -> list[list[int]]:
    """Where places rise by one: the first index, the first place, and the length."""
    found: list[list[int]] = []
    follows = None
    for index, place in enumerate(places):
        if place is not None and place == follows:
            found[-1][2] += 1
        elif place is not None:
            found.append([index, place, 1])
        follows = None if place is None else place + 1
    return found
