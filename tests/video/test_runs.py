"""Decoding only the planned packets gives what decoding from the start gives."""

from contextlib import closing
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dali_lifecycle as dl
from dali_lifecycle.video.decoding.pyav import decode_frames
from dali_lifecycle.video.engine.files import VideoFiles
from dali_lifecycle.video.planning.runs import plan_runs, split_at_keys
from dali_lifecycle.video.scanning.packets import PacketTable
from dali_lifecycle.video.scanning.scan import scan

from .. import clips

FRAMES = 60
X264, X265 = "b-adapt=0:keyint=17:", "log-level=none:b-adapt=0:keyint=17:scenecut=0:rc-lookahead=9:"
STREAMS = {
    "closed.mp4": ("libx264", {"x264-params": X264 + "bframes=2:b-pyramid=none"}),
    "pyramid.mp4": ("libx264", {"x264-params": X264 + "bframes=7:b-pyramid=normal:ref=4"}),
    "open.mp4": ("libx264", {"x264-params": X264 + "bframes=2:b-pyramid=none:open-gop=1"}),
    "open_pyramid.mkv": ("libx264", {"x264-params": X264 + "bframes=5:open-gop=1"}),
    "open_pyramid.ts": ("libx264", {"x264-params": X264 + "bframes=5:open-gop=1"}),
    "long.mp4": ("libx264", {"g": "60", "x264-params": "b-adapt=0:bframes=3:scenecut=0"}),
    "refresh.mp4": ("libx264", {"x264-params": X264 + "bframes=0:intra-refresh=1"}),
    "slices.mp4": ("libx264", {"x264-params": X264 + "bframes=2:slices=3:cqm=jvt"}),
    "fields.ts": ("libx264", {"x264-params": X264 + "bframes=2:interlaced=1"}),
    "hevc_open.mp4": ("libx265", {"x265-params": X265 + "bframes=5:open-gop=1"}),
    "hevc_closed.ts": ("libx265", {"x265-params": X265 + "bframes=3:open-gop=0"}),
    "hevc_radl.mp4": ("libx265", {"x265-params": X265 + "min-keyint=17:open-gop=0:radl=2"}),
    "hevc_layers.mp4": ("libx265", {"x265-params": X265 + "bframes=7:temporal-layers=3"}),
    "mpeg4.avi": ("mpeg4", {"bf": "2"}),
    "mpeg2.mpg": ("mpeg2video", {"bf": "2"}),
    "vp8.webm": ("libvpx", {}),
    "vp9.webm": ("libvpx-vp9", {"auto-alt-ref": "1", "lag-in-frames": "16"}),
    "av1.mp4": ("libsvtav1", {"g": "17"}),
}
LISTS = st.lists(st.integers(0, FRAMES - 1), min_size=1, max_size=12)


@pytest.fixture(scope="module", params=STREAMS)
def stream(request, tmp_path_factory):
    """A moving texture, in which a wrong reference shows, with the luma of each of its frames."""
    codec, options = STREAMS[request.param]
    texture = (
        np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    pictures = [np.roll(texture, (n, 3 * n), (0, 1)) for n in range(FRAMES)]
    path = clips.encode(
        tmp_path_factory.mktemp("runs") / request.param, pictures, codec, options=options
    )
    with av.open(path) as file:
        return path, [frame.to_ndarray() for frame in file.decode(video=0)]


@given(LISTS.map(set).map(sorted))
@settings(max_examples=25)
def test_planned_decoding_equals_decoding_from_the_start(stream, frames):
    path, whole = stream
    found = []
    deliver = lambda number, frame: found.append((number, frame.to_ndarray()))  # noqa: E731
    with closing(VideoFiles()) as files:
        decode = lambda reader: decode_frames(reader, frames, deliver)  # noqa: E731
        assert files.use(dl.VideoSet(path)[0], decode) == {}
    assert [number for number, _ in found] == frames
    assert all(np.array_equal(planes, whole[number]) for number, planes in found)


def test_hardware_decoders_give_the_frames_of_a_whole_decode(stream, nvdec, manager, caplog):
    (video,) = dl.VideoSet(stream[0])

    def some(item, rng):
        frames = rng.integers(FRAMES, size=1 + item % 6)
        return {"video": dl.Clip(video, frames), "frames": frames}

    one = {"batch_size": 1, "decoders": 1}
    whole = manager.add("whole", dl.VideoSource([video], frames=FRAMES, **one)).run()
    for batch in manager.add("some", dl.ClipSource(range(30), some, **one)):
        assert torch.equal(batch["video"][0], whole["video"][0][batch["frames"][0]])
    for stride in (4, 7):
        source = dl.VideoSource([video], frames=8, stride=stride, clip_step=1, **one)
        strided = manager.add(f"stride {stride}", source)
        for start, batch in zip(range(6), strided, strict=False):
            assert torch.equal(batch["video"][0], whole["video"][0][start::stride][:8])
    assert "could not decode" not in caplog.text and nvdec.made <= 1
    assert bool(nvdec.packets) == (video.info.cpu_reason == "")


@pytest.mark.parametrize(("length", "step"), [(1, 1), (1, 17), (2, 5), (7, 1)])
def test_decoders_that_pause_give_the_frames_of_a_whole_decode(
    stream, route, left_to_python, length, step
):
    video = dl.open_video(stream[0])
    whole = dl.Clip(video).read(route)
    needs_python = bool(left_to_python)
    frames = sorted({*range(0, FRAMES, step), *range(36, FRAMES, 7)})
    for first in range(0, len(frames), length):
        wanted = frames[first : first + length]
        assert torch.equal(dl.Clip(video, wanted).read(route), whole[wanted])
    assert bool(left_to_python) == needs_python


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each ten frames are stored as I P B B P B B P B B."""
    options = {"x264-params": "b-adapt=0:bframes=2:b-pyramid=none"}
    path = clips.write(tmp_path_factory.mktemp("table") / "a.mp4", 0, 40, options=options)
    return PacketTable.unpack(scan(path).packed_table)


@pytest.mark.parametrize(
    ("frames", "packets"),
    [
        ([0], [[0]]),
        ([9], [[0, 1, 4, 7]]),
        ([5, 9], [[0, 1, 4, 6, 7]]),
        ([3, 33], [[0, 1], [30, 31]]),
        ([8, 10], [[0, 1, 4, 7, 9, 10]]),
        (range(40), [list(range(40))]),
    ],
)
def test_the_fewest_packets(table, frames, packets):
    assert [run.packets for run in plan_runs(table, frames)] == packets


@pytest.mark.parametrize(
    ("frames", "bridge", "packets"),
    [
        ([6, 13], 5, [[0, 1, 4], [10, 11]]),
        ([6, 13], 6, [[0, 1, 4, 7, 10, 11]]),
        ([13, 33], 18, [[10, 11], [30, 31]]),
        ([13, 33], 19, [[10, 11, 14, 17, 20, 21, 24, 27, 30, 31]]),
    ],
)
def test_a_run_may_go_on_to_a_near_key_frame(table, frames, bridge, packets):
    assert [run.packets for run in plan_runs(table, frames, bridge)] == packets


def test_a_run_does_not_go_on_through_other_parameters(table):
    preambles = np.array(table.preambles)
    preambles[20:30] += 1
    assert len(plan_runs(replace(table, preambles=preambles), [13, 33], 19)) == 2


def test_long_reads_are_shared_out_at_key_frames(table):
    parts = [split_at_keys(table, list(range(3, 40)), least) for least in (1, 7, 8, 37)]
    lengths = [list(map(len, each)) for each in parts]
    assert lengths == [[7, 10, 10, 10], [7, 10, 10, 10], [17, 10, 10], [37]]
