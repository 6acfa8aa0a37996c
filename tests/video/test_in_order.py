"""Decoders that go on where they stopped, and a look-ahead that follows the loop."""

import itertools
import threading
import time
from ctypes import CFUNCTYPE, c_int, c_void_p
from random import Random

import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import config
from dali_lifecycle.video.engine.stream import has_room

from .. import clips
from ..reader.graphs import reading, run

FRAMES = 240
REORDERING = {
    "libx264": {"g": "40", "bf": "5", "b_strategy": "0", "x264-params": "open-gop=1"},
    "libx265": {"x265-params": "log-level=none:keyint=40:bframes=4:b-adapt=0:scenecut=0"},
    "mpeg4": {"g": "40", "bf": "2"},
}


@pytest.fixture(scope="module", params=["libx264", "libvpx-vp9"])
def lone_key(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("lone") / "a.mp4"
    return clips.write(path, 0, FRAMES, (128, 128), codec=request.param, options={"g": "999"})


@pytest.fixture
def packets(route, request, in_ffmpeg):
    """Call it for the number of packets that decoders of either kind have been given."""
    sent, kind = [], CFUNCTYPE(c_int, c_void_p, c_void_p)

    def counting(real):
        return kind(lambda context, packet: sent.append(packet) or kind(real)(context, packet))

    in_ffmpeg("avcodec_send_packet", counting)
    on_the_card = (
        request.getfixturevalue("nvdec").packets if "nvdec" in request.fixturenames else []
    )
    return lambda: sum(map(bool, sent + on_the_card))


def numbers(loader):
    return [clips.numbers(clip) for batch in loader for clip in batch["video"]]


@pytest.fixture
def little_room(monkeypatch):
    """As if the batches were large: only one fits ahead of a loop that does not wait."""
    monkeypatch.setattr(config, "AHEAD_BYTES", 1)


@pytest.mark.parametrize("kind", ["VideoSource", "ClipSource"])
def test_no_packet_is_decoded_twice_after_a_lone_key_frame(
    lone_key, route, packets, little_room, kind
):
    (video,), settings = dl.VideoSet(lone_key), {"batch_size": 2, "decoders": 2}
    wanted = [list(range(start, start + 5)) for start in range(0, FRAMES, 5)]
    if kind == "VideoSource":
        source = dl.VideoSource([video], frames=5, clip_step=5, **settings)
    else:
        source = dl.ClipSource(wanted, lambda it, _: {"video": dl.Clip(video, it)}, **settings)
    with dl.PipelineManager(route) as manager:
        assert numbers(manager.add("data", source)) == wanted
    assert FRAMES <= packets() <= FRAMES + 2  # A hardware decoder warms up on one.


def test_the_reader_decodes_no_packet_twice(lone_key, route, packets, monkeypatch):
    monkeypatch.setattr(config, "MOST_AHEAD", 1)  # Or it would read ahead into the next epochs.
    batches = FRAMES // 8 - 10
    device = "gpu" if route == "cuda" else "cpu"
    found = run(reading([lone_key], batch_size=2, device=device), batches)
    assert found == [(0, start) for start in range(0, 8 * batches, 4)]
    assert 8 * batches <= packets() < 1.2 * FRAMES


def test_clips_that_overlap_cost_the_same_all_along(lone_key, route, packets, little_room):
    source = dl.VideoSource([lone_key], frames=8, clip_step=4, batch_size=2, decoders=3)
    with dl.PipelineManager(route) as manager:
        found = numbers(manager.add("data", source))
    assert found[:59] == [list(range(start, start + 8)) for start in range(0, FRAMES - 7, 4)]
    assert packets() < 4 * FRAMES


def test_videos_that_share_one_decoder_start_again(lone_key, tmp_path, route, little_room):
    (other := tmp_path / "b.mp4").symlink_to(lone_key)
    videos = dl.VideoSet([lone_key, other])

    def sample(start, rng):
        return {str(n): dl.Clip(videos[n], [start + n, start + 2]) for n in range(2)}

    source = dl.ClipSource(range(0, 32, 4), sample, batch_size=1, decoders=1)
    with dl.PipelineManager(route) as manager:
        for start, batch in zip(range(0, 32, 4), manager.add("data", source), strict=True):
            assert [clips.numbers(batch[n][0]) for n in "01"] == [
                [start, start + 2],
                [start + 1, start + 2],
            ]


@pytest.mark.parametrize("codec", REORDERING)
def test_any_rising_frames_are_those_of_the_whole_video(tmp_path, route, little_room, codec):
    path = clips.write(
        tmp_path / "a.mp4", 0, 90, (144, 144), codec=codec, options=REORDERING[codec]
    )
    (video,), random = dl.VideoSet(path), Random(0)
    wanted = [list(range(90))]
    for share, size in ((1, 7), (0.5, 3), (0.15, 2)):
        frames = [frame for frame in range(90) if random.random() < share]
        wanted += [frames[first : first + size] for first in range(0, len(frames), size)]
    source = dl.ClipSource(
        wanted, lambda it, _: {"x": dl.Clip(video, it)}, batch_size=1, decoders=2
    )
    with dl.PipelineManager(route) as manager:
        found = [batch["x"][0] for batch in manager.add("data", source)]
    for frames, clip in zip(wanted, found, strict=True):
        assert torch.equal(clip, found[0][frames])


@pytest.mark.parametrize(
    ("fault", "packet"),
    [("fails", 25), ("adds a frame", 25), *(("loses a frame", n) for n in (11, 12, 13))],
)
def test_a_decoder_that_goes_wrong_on_the_way_shifts_no_frame(
    manager, lone_key, nvdec, little_room, fault, packet
):
    def go_wrong_once(call):
        if len(nvdec.packets) != packet:
            return call()
        return {"fails": lambda: 999, "loses a frame": int}.get(fault, lambda: call() or call())()

    nvdec.hooks["cuvidParseVideoData"] = go_wrong_once
    source = dl.VideoSource([lone_key], frames=5, clip_step=5, batch_size=2, decoders=1)
    found = numbers(itertools.islice(manager.add("data", source), 8))
    assert np.ravel(found).tolist() == list(range(80))


def test_damage_spoils_the_same_clips_however_they_are_decoded(damaged, little_room):
    settings = {"frames": 1, "clip_step": 1, "skip_bad": True, "device": "cpu"}
    at_once = clips.samples([damaged], batch_size=64, **settings)
    in_turn = clips.samples([damaged], batch_size=2, **settings)
    assert not all(sample["valid"] for sample in in_turn)
    for one, other in zip(in_turn, at_once, strict=False):
        assert one["valid"] == other["valid"]
        assert not one["valid"] or torch.equal(one["video"], other["video"])


def test_damage_in_one_part_spoils_a_clip_that_decoders_share(damaged, little_room):
    settings = {"frames": 16, "clip_step": 4, "skip_bad": True, "device": "cpu", "batch_size": 1}
    found = clips.samples([damaged], **settings)
    assert [bool(sample["valid"]) for sample in found] == [True] * 2 + [False] * 5
    assert clips.numbers(found[1]["video"]) == list(range(4, 20))
    assert not any(sample["video"].any() for sample in found[2:])


def test_the_look_ahead_grows_while_the_loop_waits_and_shrinks_again(
    manager, videos, nvdec, little_room
):
    slow = threading.Event()
    nvdec.hooks["cuvidParseVideoData"] = lambda call: time.sleep(0.003 * slow.is_set()) or call()
    source = dl.VideoSource(videos * 4, frames=2, batch_size=1, shuffle=True, decoders=2)
    loader = manager.add("data", source)
    batches, estimate = iter(loader), loader.estimate()
    next(batches), next(batches)  # As a trainer does that prefetches.
    stream = manager._residency.session("data")._stream

    def held_after(count):
        """The batches ahead of a loop that never waits."""
        for _ in range(count):
            while stream._ready.qsize() < stream._depth:
                time.sleep(0.001)
            held = stream._begun - stream._asked
            next(batches)
        return held

    assert held_after(5) == 1
    slow.set()
    list(itertools.islice(batches, 20))
    slow.clear()
    assert 1 < held_after(1) <= estimate.parts["prefetched frames"] // estimate.batch
    assert held_after(40) == 1


@pytest.mark.parametrize("codec", REORDERING)
def test_no_group_is_decoded_twice_near_its_end(tmp_path, route, packets, little_room, codec):
    options = REORDERING[codec]
    path = clips.write(tmp_path / "a.mp4", 0, 120, (144, 144), codec=codec, options=options)
    source = dl.VideoSource([path], frames=1, clip_step=1, batch_size=2, decoders=2)
    with dl.PipelineManager(route) as manager:
        assert np.ravel(numbers(manager.add("data", source))).tolist() == list(range(120))
    assert packets() <= 120 + 10  # A key frame with leading pictures serves two groups.


@pytest.mark.parametrize(("free", "grows"), [(100, True), (11, True), (9, False), (0, False)])
def test_the_look_ahead_does_not_grow_on_a_full_card(monkeypatch, free, grows):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 100))
    assert has_room(torch.device("cuda", 0)) == grows
    assert has_room(torch.device("cpu"))
