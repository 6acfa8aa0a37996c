"""Decoding with PyAV, straight into the batches.

It takes the videos that only their container can set a decoder up for, whatever the core has
failed on, and everything where there is no core. It alone says which frames are damaged.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import av
import torch
from av.video.reformatter import VideoReformatter

from ..planning.requests import Destination
from ..reading.packets import PacketReader
from ..sampling.pixels import OutputOptions
from ..sampling.plans import View
from ..scanning.packets import PacketTable
from ..storage import Unreadable
from . import native
from . import pixels as oracle
from .formats import planes_of
from .geometry import transform_of
from .pyav import Faults, PyavDecoder


def decode_into(
    reader: PacketReader,
    frames: Sequence[int],
    destinations: Sequence[Destination],
    options: OutputOptions,
    check_stop: Callable[[], None],
) -> Faults:
    """Write these rising frames wherever they are wanted. It works on the current stream."""
    finish_frame = native.finish_frame if native.load_if_there() else oracle.finish_frame
    table, reformatter = reader.table, VideoReformatter()
    wanted_at = defaultdict(list)
    for destination in destinations:
        for place, number in enumerate(destination.clip.frames):
            wanted_at[number].append((destination, place))

    def deliver(number: int, frame: av.VideoFrame) -> None:
        planar = functools.cache(functools.partial(planes_of, frame, table, reformatter))
        for (clip, batch, row, _), place in wanted_at[number]:
            pixels = options.decoded_pixels(clip.format)
            planes, form = planar(pixels.channels == 1)
            view = _view_of_values(clip.view, frame, table) if pixels.channels == 1 else clip.view
            transform = transform_of(view, table.info, form, pixels)
            bits = finish_frame(planes, form, transform, pixels)
            check_stop()
            # torch would start a team of threads for a copy in host memory.
            target = batch[row].select(pixels.layout.index("T"), place).view(torch.uint8)
            if target.is_cuda:
                target.copy_(torch.from_numpy(bits.view("u1")))
            else:
                target.numpy()[...] = bits.view("u1")

    return PyavDecoder(check_stop).decode(reader, frames, deliver)


def _view_of_values(view: View, frame: av.VideoFrame, table: PacketTable) -> View:
    """A palette's numbers are names, so nothing lies between two of them."""
    if table.info.codec in ("gif", "apng") and frame.format.name in ("bgra", "rgba"):
        raise Unreadable(
            "is an animated GIF or PNG, whose frames have colours and no palette's numbers; read "
            'it as "rgb24", or save masks as a folder of PNG files'
        )
    return view._replace(interpolation="nearest") if frame.format.has_palette else view
