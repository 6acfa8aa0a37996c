"""The batch stage: a batch's tensors, from their allocation to their delivery."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..._core.containers import map_leaves
from ..._core.seeds import derive
from ...errors import VideoError
from ..index.video import Video
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest, Destination, plan_requests
from ..sampling.plans import AudioStack, BatchPlan, ClipStack
from ..storage import Unreadable, Version
from .augmenter import Augmenter
from .context import Context

MOST_FAILURES = 32
"""So many different videos in a row are an outage."""
MOST_STAND_INS = 128
"""That are tried for one row, where there are too few videos to make an outage."""

Fault = tuple[Video, str]
"""A video, and what is wrong with it."""


class Batch:
    """The stream's thread makes and finishes it, on its own CUDA stream. The consumer takes it."""

    def __init__(self, context: Context, plan: BatchPlan, seed: int, number: int) -> None:
        self._context = context
        self._plan = plan
        self.seed = seed
        self._number = number
        self.videos = self._allocate(plan.stacks)
        self.sounds: dict[AudioStack, torch.Tensor] = {}
        """They wait in host memory, so they count in no budget."""
        self.valid = list(plan.valid)
        self.awaited: set[DecodeRequest] = set()
        self.faults: dict[int, Fault] = {}
        """By the rows that they spoil. After `finish`, also those for which others stand in."""
        self._replaced: dict[int, list[Fault]] = {}
        """The faults for which a row has been given another clip."""
        self.sound_rows: dict[DecodeRequest, int] = {}
        self._error: BaseException | None = None
        for stack in plan.sounds:
            self._add_sounds(stack)

    def note_decoded(self, request: DecodeRequest) -> None:
        self.awaited.remove(request)
        self._error = self._error or request.error
        if not request.faults:
            return
        if request.sound is not None:
            self.faults.setdefault(self.sound_rows[request], (request.video, request.faults[0]))
        for clip, tensor, row, _ in request.destinations:
            spoilt = request.faults.keys() & clip.frames
            for stack, own in self.videos.items():
                if spoilt and tensor is own:
                    self.faults[stack.first_row + row] = clip.video, request.faults[min(spoilt)]

    def plan_stand_ins(self) -> list[DecodeRequest]:
        """Give the spoilt rows other clips, if the plan has any. Returns what to wait for then."""
        replan = self._plan.replan
        if not (self.faults and replan and self._context.options.skip_bad) or self._error:
            return []
        for row, fault in sorted(self.faults.items()):
            (tried := self._replaced.setdefault(row, [])).append(fault)
            videos = len({video.path for video, _ in tried})
            if videos >= MOST_FAILURES or len(tried) > MOST_STAND_INS:
                raise _outage_error(videos, *fault)
        plan = replan(self.seed, {row: len(tried) for row, tried in self._replaced.items()})
        before, self.videos, self._plan = self.videos, {}, plan._replace(replan=replan)
        for stack, (old, tensor) in zip(plan.stacks, before.items(), strict=True):
            same_size = stack.clips[0].view.size == old.clips[0].view.size
            self.videos |= {stack: tensor} if same_size else self._allocate([stack])
        requests = list(plan_requests(self.destinations(only_spoilt=True)).values())
        self.awaited, self.faults = set(requests), {}
        return requests

    def finish(self, augmenter: Augmenter | None) -> None:
        """Once it waits for nothing. Raises what has gone wrong."""
        if self._error is not None:
            raise self._error
        for fault in itertools.chain(*self._replaced.values()):
            self._report(*fault, "Other sequences, with their own labels,")
        for row, fault in sorted(self.faults.items()):
            self._report(*fault, "Black clips, marked not valid,")
            self._blank(row)
        for row, cause in self._plan.failed:
            self._context.once.log(cause, f"{cause} Another sample, marked not valid, stands in.")
            self._blank(row)
        for number, (stack, video) in enumerate(self.videos.items()):
            if augmenter is not None and stack.clips[0].format == "rgb24":
                self.videos[stack] = augmenter.apply(video, derive(self.seed, number))
        if (self.faults or self._plan.failed) and self._context.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.faults |= {row: tried[0] for row, tried in self._replaced.items()}

    def delivered(self) -> Any:
        """With its pixels in place, for the current CUDA stream.

        A batch has every tensor on the device. A list of samples keeps its other values in place.
        """
        device, content = self._context.device, self._plan.content
        for video in self.videos.values() if device.type == "cuda" else ():
            # Otherwise a later batch could take its memory while the model still reads it.
            video.record_stream(torch.cuda.current_stream(device))
        if not self._plan.stacked:
            samples = zip(map_leaves(self._own_row, content), self.valid, strict=True)
            return [_marked(sample, valid) for sample, valid in samples]
        return map_leaves(self._filled, _marked(content, np.array(self.valid)))

    def _own_row(self, value: Any) -> Any:
        return self._filled(value)[0] if isinstance(value, ClipStack | AudioStack) else value

    def _filled(self, value: Any) -> Any:
        if isinstance(value, ClipStack):
            return self.videos[value]
        if isinstance(value, AudioStack):
            value = self.sounds[value]
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            return value.to(self._context.device, non_blocking=True)
        return value

    def _allocate(self, stacks: Sequence[ClipStack]) -> dict[ClipStack, torch.Tensor]:
        context, options = self._context, self._context.options
        tensors, nbytes = {}, 0
        for stack in stacks:
            clip = stack.clips[0]
            pixels = options.decoded_pixels(clip.format)
            shape = pixels.shape(len(stack.clips), len(clip.frames), clip.view.size)
            tensors[stack] = torch.empty(shape, dtype=pixels.dtype, device=context.device)
            finished = options.pixels if clip.format == "rgb24" else pixels
            nbytes += tensors[stack].numel() * finished.dtype.itemsize
        if context.budgeted_batch_bytes and nbytes > context.budgeted_batch_bytes:
            context.once.log(
                "size",
                "A batch is larger than the samples that were tried for the memory_budget "
                "foretold, so the loader may exceed that. Leave it some room.",
            )
        # Decoders write on streams of their own, so the memory must be theirs by then. torch fills
        # it in deterministic mode, and cudaMallocAsync hands it out while the model still reads it.
        if context.device.type == "cuda" and (
            torch.are_deterministic_algorithms_enabled()
            or torch.cuda.get_allocator_backend() != "native"
        ):
            torch.cuda.current_stream().synchronize()
        return tensors

    def _add_sounds(self, stack: AudioStack) -> None:
        shape = len(stack.sounds), stack.sounds[0].channels, stack.sounds[0].length
        pinned = self._context.device.type == "cuda"
        tensor = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pinned)
        self.sounds[stack] = tensor
        for row, (sound, target) in enumerate(zip(stack.sounds, tensor.numpy(), strict=True)):
            if sound.video.info.has_audio is False:
                target.fill(0)
            else:
                request = DecodeRequest(sound.video, self._number, sound=(sound, target))
                self.sound_rows[request] = stack.first_row + row

    def destinations(self, only_spoilt: bool = False) -> Iterator[tuple[int, Destination]]:
        for stack, tensor in self.videos.items():
            start, step = tensor.data_ptr(), tensor.nbytes // len(stack.clips)
            for row, clip in enumerate(stack.clips):
                if not only_spoilt or stack.first_row + row in self.faults:
                    yield self._number, Destination(clip, tensor, row, start + row * step)

    def _blank(self, row: int) -> None:
        self.valid[row] = False
        for stack, video in self.videos.items():
            if 0 <= row - stack.first_row < len(video):
                pixels = self._context.options.decoded_pixels(stack.clips[0].format)
                pixels.blacken(video[row - stack.first_row])
        for sounds, tensor in self.sounds.items():
            if 0 <= row - sounds.first_row < len(tensor):
                tensor.numpy()[row - sounds.first_row] = 0

    def _report(self, video: Video, fault: str, others: str) -> None:
        path = printable(video.path)
        if not self._context.options.skip_bad:
            raise VideoError(f'"{path}" {fault}. Mend or remove it, or pass skip_bad=True.')
        self._context.once.log(("damaged", path), f'"{path}" {fault}. {others} stand in.')


def _marked(content: Any, valid: Any) -> Any:
    return {**content, "valid": valid} if isinstance(content, Mapping) else content


def requests_of(batches: Sequence[Batch]) -> list[DecodeRequest]:
    """What new batches wait for. Their clips share one request for each file."""
    requests = plan_requests(pair for batch in batches for pair in batch.destinations())
    for batch in batches:
        clips = (clip for stack in batch.videos for clip in stack.clips)
        batch.awaited = {*(requests[clip.video.path] for clip in clips), *batch.sound_rows}
    return [*requests.values(), *(each for batch in batches for each in batch.sound_rows)]


class Outage:
    """Tells a few bad videos, which `skip_bad` gets past, from a mount or a server that is gone.

    It has the failures since a sample was last read. It outlives a teardown, so a retry raises too.
    """

    def __init__(self, expects_damage: bool = False) -> None:
        self._expects_damage = expects_damage
        """A list of what is still to do starts with all the damaged videos of earlier runs."""
        self._videos: dict[str, Video] = {}
        self._samples: set[tuple[int, int]] = set()
        """Each by its batch's seed and its row, so that a batch that is read again counts once."""
        self._versions: list[Version | None] = []
        """Of the videos, when they were last looked at."""

    def note(self, batch: Batch, epoch_samples: int) -> None:
        """Raises if too many videos have failed in a row, or as many samples as an epoch has."""
        if not (batch.faults or self._videos):
            return
        rows = {s.first_row + n for s in batch.videos for n in range(len(s.clips))}
        rows |= {s.first_row + n for s in batch.sounds for n in range(len(s.sounds))}
        for row in range(len(batch.valid)):
            self._samples.add((batch.seed, row))
            if row in batch.faults:
                video, fault = batch.faults[row]
                self._videos[video.path] = video
                if len(self._videos) >= MOST_FAILURES or len(self._samples) >= epoch_samples:
                    self._raise_unless_back(video, fault)
            elif row in rows:  # A sample of text alone says nothing about the storage.
                self._end()

    def _raise_unless_back(self, video: Video, fault: str) -> None:
        before, self._versions = self._versions, list(map(_version, self._videos.values()))
        if any(old != new for old, new in zip(before, self._versions, strict=False)):
            self._end()  # The others are back, so this one is bad by itself.
        elif self._expects_damage and None not in self._versions:
            self._end()
        elif len(self._videos) > 1 or self._versions == [None]:  # One damaged file is no outage.
            raise _outage_error(len(self._videos), video, fault)

    def _end(self) -> None:
        self._videos, self._samples, self._versions = {}, set(), []


def _version(video: Video) -> Version | None:
    with suppress(Unreadable):
        return video.index.storage.locate_anew(video.path).version()
    return None


def _outage_error(count: int, last: Video, fault: str) -> VideoError:
    return VideoError(
        f'"{printable(last.path)}" {fault}, which makes {count} in a row that cannot be read. '
        f"skip_bad does not get past {MOST_FAILURES} such videos, or past all that there are. "
        "Check the mount, the server and the credentials; the loader goes on from the same batch "
        "once the videos are back."
    )
