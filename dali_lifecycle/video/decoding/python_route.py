"""Decoding with PyAV, straight into the batches.

It takes the videos that only their container can set a decoder up for, whatever the core has
failed on, and everything where there is no core. It alone says which frames are damaged.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import av
import torch
from av.video.reformatter import VideoReformatter

from ..planning.requests import Destination
from ..reading.packets import PacketReader
from ..sampling.pixels import Pixels
from . import native
from . import pixels as oracle
from .formats import planes_of
from .geometry import transform_of
from .pyav import Faults, PyavDecoder


def decode_into(
    reader: PacketReader,
    frames: Sequence[int],
    destinations: Sequence[Destination],
    pixels: Pixels,
    check_stop: Callable[[], None],
) -> Faults:
    """Write these rising frames wherever they are wanted. It works on the current stream."""
    finish_frame = native.finish_frame if native.load_if_there() else oracle.finish_frame
    table, reformatter, time_axis = reader.table, VideoReformatter(), pixels.layout.index("T")
    wanted_at = defaultdict(list)
    for destination in destinations:
        for place, number in enumerate(destination.clip.frames):
            wanted_at[number].append((destination, place))

    def deliver(number: int, frame: av.VideoFrame) -> None:
        planes, form = planes_of(frame, table, reformatter)
        for (clip, batch, row, _), place in wanted_at[number]:
            transform = transform_of(clip.view, table.info, form, pixels)
            bits = finish_frame(planes, form, transform, pixels)
            check_stop()
            # torch would start a team of threads for a copy in host memory.
            target = batch[row].select(time_axis, place).view(torch.uint8)
            if target.is_cuda:
                target.copy_(torch.from_numpy(bits.view("u1")))
            else:
                target.numpy()[...] = bits.view("u1")

    return PyavDecoder(check_stop).decode(reader, frames, deliver)
