"""Videos whose frames carry their own numbers.

The top half has two rows of eight bars: the video's id, and the frame's number. The bottom half
has two flat colours.
"""

import os
import struct
from fractions import Fraction

import av
import numpy as np
import torch

from dali_lifecycle import PipelineManager, VideoSource

COLOURS = np.array([(190, 50, 60), (40, 170, 90)])
OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "14", "bf": "2", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "crf": "14", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "0"},
    "libvpx": {"deadline": "realtime", "qmax": "8", "b": "2M"},
    "libsvtav1": {"preset": "8", "crf": "10"},
}


def picture(video, number, size):
    height, width = size
    frame = np.empty((height, width, 3), np.uint8)
    bit = np.arange(width) * 8 // width
    frame[: height // 4] = 255 * (video >> bit & 1)[:, None]
    frame[height // 4 : height // 2] = 255 * (number >> bit & 1)[:, None]
    frame[height // 2 :] = COLOURS[np.arange(width) * 2 // width]
    return frame


def write(path, video=0, frames=12, size=(96, 128), **settings):
    return encode(path, [picture(video, number, size) for number in range(frames)], **settings)


def encode(
    path, pictures, codec="libx264", pixels="yuv420p", rate=30, ticks=None, bt709=False,
    turns=0, options=(), container=None, muxing=(),
):  # fmt: skip
    """`ticks` are the frames' times, counted in frames.

    With `turns`, the frames are stored on their side and tagged for players to turn back.
    """
    pictures = [np.rot90(array, turns) for array in pictures]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", format=container, options=dict(muxing)) as file:
        chosen = {"g": "10", **OPTIONS.get(codec, {"qmax": "2"}), **dict(options)}
        if codec == "libx265" and len(pictures) < 3:
            # With B-frames allowed, x265 takes so few frames' DTS from uninitialised memory.
            chosen["x265-params"] += ":bframes=0"
        stream = file.add_stream(codec, rate, chosen)
        context = stream.codec_context
        context.height, context.width = pictures[0].shape[:2]
        context.pix_fmt = pixels
        if codec == "mpeg4":
            context.thread_count = 1  # Or the machine's cores would decide the number of slices.
        if bt709:
            context.colorspace = 1
        for tick, array in zip(ticks or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), "rgb24").reformat(
                format=pixels,
                dst_colorspace="ITU709" if bt709 else "ITU601",
                dst_color_range="JPEG" if pixels.startswith("yuvj") else "MPEG",
                interpolation=0x40002,  # Bilinear, rounded accurately.
            )
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    if codec == "libsvtav1":
        # As root, it gives the calling thread a real-time priority, which starves other processes.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    if turns:
        a, b = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
        set_display_matrix(path, a, b, -b, a)
    return str(path)


def set_display_matrix(path, a, b, c, d):
    data = bytearray(path.read_bytes())
    start = data.rindex(b"tkhd") + 44
    struct.pack_into(">5i", data, start, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(data)


def stamps(clip):
    """The (video, frame) of each frame of a T x C x H x W clip of levels 0..255."""
    height, width = clip.shape[-2:]
    columns = [(2 * bit + 1) * width // 16 for bit in range(8)]
    lit = clip.cpu()[:, 1, [height // 8, 3 * height // 8]][..., columns] > 127
    return [tuple(pair) for pair in (lit * 2 ** torch.arange(8)).sum(-1).tolist()]


def numbers(clip):
    return [number for _, number in stamps(clip)]


def ids(batch):
    """The videos that a batch shows."""
    return [stamps(clip)[0][0] for clip in batch["video"]]


def colour_error(clip):
    height, width = clip.shape[-2:]
    found = clip.cpu()[:, :, 3 * height // 4, [width // 4, 3 * width // 4]].transpose(1, 2)
    return np.abs(found.numpy() - COLOURS).max()


def samples(videos, *, device=None, epoch=0, batch_size=4, **settings):
    """One epoch of a VideoSource, as a dict for each sample."""
    with PipelineManager(device) as manager:
        loader = manager.add("data", VideoSource(videos, batch_size=batch_size, **settings))
        loader.set_epoch(epoch)
        return [
            {key: value[row].cpu() for key, value in batch.items()}
            for batch in loader
            for row in range(len(batch["video"]))
        ]
