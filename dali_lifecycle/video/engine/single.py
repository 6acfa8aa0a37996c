"""One clip or sound, now: the read and decode stages without a stream around them.

Each call has threads of its own, so a fork inherits none. Only hardware decoders are kept, because
they are slow to make: one for each codec and depth, and for each call that runs at the same time.
"""

import functools
import os
import time
from collections import defaultdict
from contextlib import closing, suppress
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
from ..decoding.tasks import Task
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest, Destination
from ..sampling.pixels import LEVELS, OutputOptions, Pixels
from ..sampling.plans import AudioPlan, ClipPlan
from ..scanning.info import VideoInfo
from ..storage import Version
from .context import Context
from .decode import STALL_SECONDS, Decoders, SpareDecoder
from .read import read_request

_CPU = torch.device("cpu")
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
    info = request.video.info
    kept = _spares[device, info.codec, info.bit_depth]
    spares: SpareParts = {}
    specs: tuple[tuple[DecoderSpec, ...], ...] = ()
    if request.frames and not card.cpu_reason(info):
        KEEPERS.add(_close_spares)
        spare = _take_spare(kept, info)
        spares, specs = {"": spare} if spare.handle else {}, (spare.specs,)
    config = DecoderConfig(specs, 1, 0, len(request.frames), ahead=0, together=1)
    context = Context(device, card, config, options, None, _refused, _once)
    decoders = Decoders(context)
    try:
        if request.sound is not None:
            decoders.start({request: [Task(request, [0])]})
        else:
            with uninterrupted():
                decoders.open(spares, larger=False)
            decoders.start({request: read_request(context, request)})
        while not decoders.wait(0):
            pass
    finally:
        # However the call ends, nothing writes to the tensor afterwards.
        with uninterrupted(), closing(context.files):
            for pool in context.pools:
                pool.cancel()
            decoders.close(spares)
            kept += spares.values()
            for pool in context.pools:
                pool.close(time.monotonic() + STALL_SECONDS)
    if request.error is not None:
        raise request.error
    if request.faults:
        fault = request.faults[min(request.faults)]
        raise VideoError(f'"{printable(request.video.path)}" {fault}.')


def _take_spare(kept: list[SpareDecoder], info: VideoInfo) -> SpareDecoder:
    """It grows to the largest frames that it has met, and after that is never made again."""
    wanted = DecoderSpec.of([info])
    try:
        spare = kept.pop()
    except IndexError:
        return SpareDecoder((wanted,), None)
    height, width = map(max, wanted[2:4], spare.specs[0][2:4])
    return SpareDecoder((wanted._replace(height=height, width=width),), spare.handle)


def _close_spares() -> None:
    for kept in list(_spares.values()):
        with suppress(IndexError):
            while True:
                kept.pop().close()


os.register_at_fork(after_in_child=_spares.clear)  # They are the parent's to close.
