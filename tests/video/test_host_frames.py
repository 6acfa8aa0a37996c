"""Frames from the CPU reach a slot in NVDEC's layout, however FFmpeg has padded their rows."""

import av
import numpy as np
import pytest
import torch

from dali_lifecycle.video.decoding.driver import new_copier, use_device
from dali_lifecycle.video.decoding.frames import FrameFormat, HostFrames

HEIGHT, WIDTH = 480, 640


def frame_of(planes, padded):
    """A cropped frame keeps the longer rows of its source."""
    luma, blue, red = (np.pad(plane, ((0, 0), (0, plane.shape[1] * padded))) for plane in planes)
    flat = np.concatenate([luma.flatten(), blue.flatten(), red.flatten()])
    frame = av.VideoFrame.from_ndarray(flat.reshape(-1, luma.shape[1]), "yuv420p")
    frame.pts = 0
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=HEIGHT, format="yuv420p", time_base=1)
    graph.link_nodes(source, graph.add("crop", f"{WIDTH}:{HEIGHT}:0:0"), graph.add("buffersink"))
    graph.push(frame)
    cropped = graph.pull()
    assert (cropped.planes[0].line_size > WIDTH) == padded
    return cropped


@pytest.mark.parametrize("paddings", [[0], [1], [0, 0, 0], [1, 1], [1, 0, 0, 1, 0]])
def test_padded_and_tight_frames_share_a_slot(paddings):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    rng, form = np.random.default_rng(0), FrameFormat(HEIGHT, WIDTH, 2, "bt601", False, False)
    held, expected = HostFrames(), []
    held.begin(form, 8)
    for number, padded in enumerate(paddings):
        luma = rng.integers(0, 256, (HEIGHT, WIDTH), np.uint8)
        chroma = rng.integers(0, 256, (2, HEIGHT // 2, WIDTH // 2), np.uint8)
        held.add(number, frame_of([luma, *chroma], padded))
        expected += [luma.flatten(), np.stack(chroma, -1).flatten()]
    slot = torch.empty(len(paddings) * form.nbytes, dtype=torch.uint8, device=device)
    data = held.finish()
    use_device(device)
    copier = new_copier(device)
    copier.upload(slot.data_ptr(), data.ctypes.data, data.size)
    data[:] = 0
    copier.close()
    assert np.array_equal(slot.cpu(), np.concatenate(expected))
