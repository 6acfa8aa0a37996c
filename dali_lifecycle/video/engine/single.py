"""One clip or sound, now: the read and decode stages without a stream around them.

A video that is read again soon keeps its decoder and its table, so a loop over its clips goes on
from the last one. Otherwise only hardware decoders are kept, because they are slow to make: one for
each codec and depth, and for each call that runs at the same time. A fork uses none of all this.
"""

import functools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Hashable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch

from ..._core.devices import parse_device, resolve_device
from ..._core.interrupts import uninterrupted
from ..._core.source import SpareParts
from ..._core.warn import Once
from ...errors import DeviceError, VideoError
from ...memory.usage import KEEPERS
from ..decoding.capabilities import NvdecCapabilities, query_card
from ..decoding.config import DecoderConfig, DecoderSpec
from ..decoding.tasks import Pauses, Task
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest, Destination
from ..sampling.pixels import LEVELS, OutputOptions, Pixels
from ..sampling.plans import AudioPlan, ClipPlan
from ..scanning.info import VideoInfo
from ..storage import Version
from ..workers import lock_for_forks
from .context import Context
from .decode import STALL_SECONDS, Decoders, SpareDecoder
from .read import read_request

VIDEOS_RECENT = 4
"""A video is read again soon if it is among the last so many."""
FRAMES_NEAR = 64
"""A clip that starts within so many frames after the last will likely be followed by another."""

_CPU = torch.device("cpu")
_CONFIG = DecoderConfig((), 1, 0, least_frames=sys.maxsize, ahead=0, together=1, in_order=True)
_recent: dict[Hashable, "_Reader"] = {}
_remembering = lock_for_forks()
_spares: defaultdict[tuple[torch.device, str, int], list[SpareDecoder]] = defaultdict(list)
_refused: dict[str, Version | None] = {}
_once = Once()


def read_clip(clip: ClipPlan, device: Any, pixels: Pixels) -> torch.Tensor:
    device, options, info = _usable(device), OutputOptions(_first_like(pixels)), clip.video.info
    pixels = options.decoded_pixels(clip.format)
    shape = pixels.shape(1, len(clip.frames), clip.view.size)
    tensor = torch.empty(shape[1:], dtype=pixels.dtype, device=device)
    if device.type == "cuda":
        # Decoders write on streams of their own, and queued work may still use this memory.
        torch.cuda.current_stream(device).synchronize()
    destination = Destination(clip, tensor[None], 0, tensor.data_ptr())
    request = DecodeRequest(clip.video, 0, [destination], sorted(set(clip.frames)))
    card = query_card(device, [] if info.cpu_reason else [(info.codec, info.bit_depth)])
    _decode(request, device, card, options)
    return tensor


def read_sound(sound: AudioPlan, device: Any) -> torch.Tensor:
    device = _usable(device)
    # torch would fill it with a team of threads, which a forked process does not have.
    tensor = torch.empty(sound.channels, sound.length, dtype=torch.float32, device=_CPU)
    (target := tensor.numpy()).fill(0)
    if sound.video.info.has_audio is not False:
        request = DecodeRequest(sound.video, 0, sound=(sound, target))
        _decode(request, _CPU, query_card(_CPU), OutputOptions(LEVELS))
    return tensor.to(device)


@functools.lru_cache
def _first_like(pixels: Pixels) -> Pixels:
    """That one has its table of floats already."""
    return pixels


def _usable(given: Any) -> torch.device:
    if (device := parse_device(given)) is not None and device.type == "cpu":
        return _CPU
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except RuntimeError as error:
        raise DeviceError(
            f"read({given!r}) cannot use CUDA in this process ({error}). In a forked worker, call "
            "read() and move the batch afterwards, return the Clip itself to a DatasetSource, or "
            'give the DataLoader multiprocessing_context="spawn".'
        ) from None
    return resolve_device(device)


def _decode(
    request: DecodeRequest, device: torch.device, card: NvdecCapabilities, options: OutputOptions
) -> None:
    info, frames = request.video.info, request.frames
    key, keeps = (device, request.video.path, DecoderSpec.of([info])), False
    before = _recent.pop(key, None) if frames else None
    request.goes_on = before is not None and 0 < frames[0] - before.last_frame <= FRAMES_NEAR
    reader = before if before and before.is_open else _Reader(device, card, options, info)
    try:
        reader.decode(request, options)
        keeps = before is not None and not request.faults and request.error is None
    finally:
        # However the call ends, nothing writes to the tensor afterwards.
        with uninterrupted():
            if not keeps:
                reader.close()
            if frames:
                _remember(key, reader)
    if request.error is not None:
        raise request.error
    if request.faults:
        fault = request.faults[min(request.faults)]
        raise VideoError(f'"{printable(request.video.path)}" {fault}.')


class _Reader:
    """A decoder, its threads and one video's table. It serves one call at a time."""

    def __init__(
        self, device: torch.device, card: NvdecCapabilities, options: OutputOptions, info: VideoInfo
    ) -> None:
        self.is_open, self.last_frame = False, -1
        self._kept = _spares[device, info.codec, info.bit_depth]
        self._spares: SpareParts = {}
        self._context = Context(device, card, _CONFIG, options, None, _refused, _once)
        self._decoders = Decoders(self._context)

    def decode(self, request: DecodeRequest, options: OutputOptions) -> None:
        context = self._context
        context.options = options
        if request.sound is not None:
            self._decoders.start({request: [Task(request, [0])]})
        else:
            if not self.is_open:
                self._open(request.video.info)
            if not request.goes_on:
                context.pauses = Pauses()
            self.last_frame = request.frames[-1]
            self._decoders.start({request: read_request(context, request)})
        while not self._decoders.wait(0):
            pass
        context.files.rest()

    def close(self) -> None:
        self.is_open, pools = False, self._context.pools
        with closing(self._context.files):
            for pool in pools:
                pool.cancel()
            self._decoders.close(self._spares)
            while self._spares:
                self._kept.append(self._spares.popitem()[1])
            for pool in pools:
                pool.close(time.monotonic() + STALL_SECONDS)

    def _open(self, info: VideoInfo) -> None:
        with uninterrupted():
            if not self._context.card.cpu_reason(info):
                spare = _take_spare(self._kept, info)
                self._spares = {"": spare} if spare.handle else {}
                self._context.config = replace(_CONFIG, decoders=(spare.specs,))
            KEEPERS.add(_close_all)
            self._decoders.open(self._spares, larger=False)
        self.is_open = True


def _remember(key: Hashable, reader: _Reader) -> None:
    with _remembering:
        # Another thread may have read the same video meanwhile.
        dropped = [_recent.pop(old, None) for old in (key, *list(_recent)[: 1 - VIDEOS_RECENT])]
        _recent[key] = reader
    for old in dropped:
        if old and old.is_open:
            old.close()


def _take_spare(kept: list[SpareDecoder], info: VideoInfo) -> SpareDecoder:
    """It grows to the largest frames that it has met, and after that is never made again."""
    wanted = DecoderSpec.of([info])
    try:
        spare = kept.pop()
    except IndexError:
        return SpareDecoder((wanted,), None)
    height, width = map(max, wanted[2:4], spare.specs[0][2:4])
    return SpareDecoder((wanted._replace(height=height, width=width),), spare.handle)


def _close_all() -> None:
    for key in list(_recent):
        if reader := _recent.pop(key, None):
            reader.close()
    for kept in list(_spares.values()):
        with suppress(IndexError):
            while True:
                kept.pop().close()


os.register_at_fork(after_in_child=_spares.clear)  # They are the parent's to close.
os.register_at_fork(after_in_child=_recent.clear)
