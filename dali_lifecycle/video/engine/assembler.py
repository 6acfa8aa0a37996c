"""The batches that are under way: their memory, and which requests each still waits for."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..._core.seeds import derive
from ...errors import VideoError
from ..index.video import Video
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest, Destination, plan_requests
from ..sampling.pixels import OutputOptions
from ..sampling.plans import BatchPlan, ClipStack
from .augmenter import Augmenter
from .finished import FinishedBatch
from .health import FileHealth
from .outage import MOST_FAILURES, outage_error
from .sounds import BatchSounds

MOST_STAND_INS = 128
"""That are tried for one row, where there are too few videos to make an outage."""


@dataclass(eq=False)
class _OpenBatch:
    plan: BatchPlan
    seed: int
    number: int
    tensors: dict[ClipStack, torch.Tensor]
    sounds: BatchSounds
    awaited: set[DecodeRequest] = field(default_factory=set)
    faults: dict[int, tuple[Video, str]] = field(default_factory=dict)
    """The video and what is wrong with it, by the rows that it spoils."""
    replaced: dict[int, list[tuple[Video, str]]] = field(default_factory=dict)
    """The faults for which a row has been given another clip."""
    error: BaseException | None = None


class Assembler:
    """Belongs to the prefetcher's thread, and works on that thread's stream."""

    def __init__(
        self,
        device: torch.device,
        options: OutputOptions,
        health: FileHealth,
        most_bytes: int | None,
    ) -> None:
        self._device = device
        self._options = options
        self._health = health
        self._most_bytes = most_bytes
        """Of a batch, as a budget counts it."""
        self._numbers = itertools.count()
        self._open: deque[_OpenBatch] = deque()
        self._augmenter: Augmenter | None = None

    def build(self, batch_size: int) -> None:
        if (augment := self._options.augment) is not None:
            self._augmenter = Augmenter(self._device, self._options.pixels, augment, batch_size)
            self._augmenter.build()

    def close(self) -> None:
        self._open.clear()
        augmenter, self._augmenter = self._augmenter, None
        if augmenter is not None:
            augmenter.close()

    def __len__(self) -> int:
        """The batches that are under way."""
        return len(self._open)

    @property
    def augments(self) -> bool:
        return self._augmenter is not None

    @property
    def next_is_decoded(self) -> bool:
        return bool(self._open) and not self._open[0].awaited

    def begin(self, plans: Sequence[tuple[BatchPlan, int]]) -> list[DecodeRequest]:
        """Take on batches with their seeds. Their clips share the requests that are returned."""
        batches = [
            _OpenBatch(plan, seed, n, self._allocate(plan), BatchSounds(plan, n, self._device))
            for (plan, seed), n in zip(plans, self._numbers, strict=False)
        ]
        destinations = []
        for batch in batches:
            for stack, tensor in batch.tensors.items():
                destinations += [(batch.number, each) for each in _destinations(stack, tensor)]
        requests = plan_requests(destinations)
        for batch in batches:
            clips = (clip for stack in batch.plan.stacks for clip in stack.clips)
            batch.awaited = {requests[clip.video.path] for clip in clips} | {*batch.sounds.rows}
        self._open += batches
        return [*requests.values(), *(each for batch in batches for each in batch.sounds.rows)]

    def note_decoded(self, request: DecodeRequest) -> None:
        for batch in self._open:
            if request not in batch.awaited:
                continue
            batch.awaited.remove(request)
            batch.error = batch.error or request.error
            if request.sound is not None and request.faults:
                fault = request.faults[0]
                batch.faults.setdefault(batch.sounds.rows[request], (request.video, fault))
            for clip, tensor, row, _ in request.destinations if request.faults else ():
                spoilt = request.faults.keys() & clip.frames
                for stack, own in batch.tensors.items():
                    if spoilt and tensor is own:
                        fault = request.faults[min(spoilt)]
                        batch.faults[stack.first_row + row] = clip.video, fault

    def begin_stand_ins(self) -> list[DecodeRequest]:
        """Give the spoilt rows of the oldest batch other clips, if its plan has any."""
        batch, replan = self._open[0], self._open[0].plan.replan
        if not (batch.faults and replan and self._options.skip_bad) or batch.error:
            return []
        for row, fault in sorted(batch.faults.items()):
            (tried := batch.replaced.setdefault(row, [])).append(fault)
            videos = len({video.path for video, _ in tried})
            if videos >= MOST_FAILURES or len(tried) > MOST_STAND_INS:
                raise outage_error(videos, *fault)
        plan = replan(batch.seed, {row: len(tried) for row, tried in batch.replaced.items()})
        tensors: dict[ClipStack, torch.Tensor] = {}
        destinations = []
        for stack, (old, tensor) in zip(plan.stacks, batch.tensors.items(), strict=True):
            same_size = stack.clips[0].view.size == old.clips[0].view.size
            tensors |= (
                {stack: tensor} if same_size else self._allocate(plan._replace(stacks=[stack]))
            )
            for each in _destinations(stack, tensors[stack]):
                if stack.first_row + each.row in batch.faults:
                    destinations.append((batch.number, each))
        requests = [*plan_requests(destinations).values()]
        batch.plan, batch.tensors = plan._replace(replan=replan), tensors
        batch.awaited, batch.faults = {*requests}, {}
        return requests

    def finish_next(self) -> FinishedBatch:
        """The oldest batch, which must be decoded."""
        batch = self._open.popleft()
        if batch.error is not None:
            raise batch.error
        valid = list(batch.plan.valid)
        for fault in itertools.chain(*batch.replaced.values()):
            self._report(*fault, "Other sequences, with their own labels,")
        for row, fault in sorted(batch.faults.items()):
            self._report(*fault, "Black clips, marked not valid,")
            valid[row] = False
            batch.sounds.silence(row)
        videos = {}
        for number, (stack, video) in enumerate(batch.tensors.items()):
            format = stack.clips[0].format
            for row in batch.faults:
                if 0 <= row - stack.first_row < len(video):
                    self._options.decoded_pixels(format).blacken(video[row - stack.first_row])
            if self._augmenter is not None and format == "rgb24":
                video = self._augmenter.apply(video, derive(batch.seed, number))
            videos[stack] = video
        if batch.faults and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        faults = batch.faults | {row: tried[0] for row, tried in batch.replaced.items()}
        content, sounds = batch.plan.content, batch.sounds.tensors
        return FinishedBatch(content, videos, valid, sounds, batch.seed, faults)

    def _allocate(self, plan: BatchPlan) -> dict[ClipStack, torch.Tensor]:
        tensors, nbytes = {}, 0
        for stack in plan.stacks:
            clip = stack.clips[0]
            pixels = self._options.decoded_pixels(clip.format)
            shape = pixels.shape(len(stack.clips), len(clip.frames), clip.view.size)
            tensors[stack] = torch.empty(shape, dtype=pixels.dtype, device=self._device)
            finished = self._options.pixels if clip.format == "rgb24" else pixels
            nbytes += tensors[stack].numel() * finished.dtype.itemsize
        if self._most_bytes and nbytes > self._most_bytes:
            self._health.warn_once(
                "size",
                "A batch is larger than the samples that were tried for the memory_budget "
                "foretold, so the loader may exceed that. Leave it some room.",
            )
        # Decoders write on streams of their own, so the memory must be theirs by then. torch fills
        # it in deterministic mode, and cudaMallocAsync hands it out while the model still reads it.
        if self._device.type == "cuda" and (
            torch.are_deterministic_algorithms_enabled()
            or torch.cuda.get_allocator_backend() != "native"
        ):
            torch.cuda.current_stream().synchronize()
        return tensors

    def _report(self, video: Video, fault: str, others: str) -> None:
        path = printable(video.path)
        if not self._options.skip_bad:
            raise VideoError(f'"{path}" {fault}. Mend or remove it, or pass skip_bad=True.')
        self._health.warn_once(f"damaged {path}", f'"{path}" {fault}. {others} stand in.')


def _destinations(stack: ClipStack, tensor: torch.Tensor) -> list[Destination]:
    start, step = tensor.data_ptr(), tensor.nbytes // len(stack.clips)
    return [Destination(clip, tensor, n, start + n * step) for n, clip in enumerate(stack.clips)]
