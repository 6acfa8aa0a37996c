"""The lives of hardware decoders, and what happens when one fails."""

import logging
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video import engine
from dali_lifecycle.video.decoding import capabilities, config, pool

from .. import clips
from ..clips import ids, samples
from ..support import plain, resources, settles_to


def all_ids(loader):
    return [number for batch in loader for number in ids(batch)]


@pytest.mark.parametrize(
    ("codec", "sizes"),
    [
        ("libx264", [(96, 128), (130, 146), (144, 160), (130, 146), (160, 96), (96, 128)]),
        ("libvpx-vp9", [(160, 160), (160, 211), (160, 212), (130, 135), (160, 211)]),
    ],
)
def test_one_decoder_takes_every_size_bit_for_bit(tmp_path, nvdec, monkeypatch, codec, sizes):
    noise = np.random.default_rng(0).integers(0, 256, (6, 160, 212, 3), np.uint8)
    paths = [
        clips.encode(tmp_path / f"{number}.mp4", noise[:, :height, :width], codec)
        for number, (height, width) in enumerate(sizes)
    ]
    on_the_card = samples(paths, frames=6, batch_size=1, decoders=1)
    assert (nvdec.made, nvdec.alive) == (1, 0)
    monkeypatch.setattr(
        engine, "query_card", lambda *_: capabilities.NvdecCapabilities(0, {}, "no")
    )
    assert plain(samples(paths, frames=6, batch_size=1)) == plain(on_the_card)


def test_a_switch_hands_decoders_over_and_a_teardown_frees_them(manager, videos, nvdec):
    a, b = (
        manager.add(name, dl.VideoSource(videos, frames=4, batch_size=2, decoders=1))
        for name in "ab"
    )
    assert [ids(loader.run()) for loader in (a, b, a, b)] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert all_ids(a) == all_ids(a) == list(range(26)) and nvdec.made == nvdec.alive == 1
    manager.teardown()
    assert nvdec.alive == 0


@pytest.mark.parametrize("fault", ["raises", "hangs", "loses a frame", "adds a frame"])
def test_the_cpu_stands_in_where_a_decoder_fails(
    manager, videos, nvdec, monkeypatch, caplog, fault
):
    loader = manager.add("data", dl.VideoSource(videos[:8], frames=9, batch_size=2, decoders=1))
    right, over, before = plain(list(loader)), threading.Event(), nvdec.calls
    loader.teardown()
    idle = resources()

    def fail_on_one_video(frames):
        # The second decoder tries again without shortcuts, and the third gets the next video.
        retrying = fault != "hangs" and nvdec.made == made + 2
        if not frames or not (retrying or nvdec.calls == before + 4):
            return frames
        if fault.endswith("frame"):
            return frames[1:] if fault == "loses a frame" else [frames[0], *frames]
        over.wait(30 if fault == "hangs" else 0)
        raise RuntimeError("the decoder gave up")

    nvdec.after_call, made = fail_on_one_video, nvdec.made
    monkeypatch.setattr(pool, "STALL_SECONDS", 2 if fault == "hangs" else 60)
    try:
        assert plain(list(loader)) == right == plain(list(loader))
    finally:
        over.set()
    assert caplog.text.count("The GPU could not decode") == 1 and "03.mp4" in caplog.text
    loader.teardown()
    assert settles_to(idle) and nvdec.alive == 0


def test_a_card_without_memory_is_no_fault_of_the_video(manager, videos, nvdec, caplog):
    def refuse(frames):
        raise RuntimeError("cuvidCreateDecoder returned CUDA_ERROR_OUT_OF_MEMORY")

    loader = manager.add("data", dl.VideoSource(videos, frames=2, batch_size=2, skip_bad=True))
    nvdec.after_call = refuse
    with pytest.raises(dl.OutOfMemoryError):
        loader.run()
    nvdec.after_call = list
    assert all_ids(loader) == list(range(26)) and not caplog.text


@pytest.mark.parametrize("stamps", ["right", "lost", "first lost", "of the next picture"])
def test_pictures_before_a_clip_are_not_put_out(
    tmp_path, nvdec, manager, monkeypatch, caplog, stamps
):
    monkeypatch.setattr(config, "CALL_BYTES", 0)  # Several calls, each with a stamp.
    options = {"g": "60", "x264-params": "bframes=0:scenecut=0"}
    (video,) = dl.VideoSet(clips.write(tmp_path / "a.mp4", 0, 50, (160, 192), options=options))
    put_out = []

    def restamped(frames):
        put_out.extend(frames)
        times = [frame.getPTS() * (stamps != "lost") for frame in frames]
        times = [0 if stamps == "first lost" and t >> 32 == 41 else t for t in times]
        times = [0, *times] if stamps == "of the next picture" else times
        return [
            SimpleNamespace(getPTS=t.__int__, framesize=f.framesize, GetPtrToPlane=f.GetPtrToPlane)
            for f, t in zip(frames, times, strict=False)
        ]

    nvdec.after_call = restamped
    sample = lambda item, rng: {"video": dl.Clip(video, [40, 49])}  # noqa: E731
    loader = manager.add("data", dl.ClipSource([0], sample, batch_size=1, decoders=1))
    for _ in range(2):
        put_out.clear()
        assert [clips.numbers(batch["video"][0]) for batch in loader] == [[40, 49]]
    if stamps == "right":
        assert nvdec.made == 1 and len(put_out) < 20
    else:
        assert nvdec.made == 2 and len(put_out) == 50
    assert not caplog.text


def test_vp9_packets_go_one_by_one_to_a_decoder_that_shows_one_frame_a_packet(
    tmp_path, nvdec, caplog
):
    path = clips.write(tmp_path / "a.webm", 4, 12, (160, 192), codec="libvpx-vp9")
    nvdec.after_call = lambda frames: frames[:2]
    (found,) = samples([path], frames=12)
    assert clips.numbers(found["video"]) == list(range(12)) and not caplog.text


@pytest.mark.parametrize(
    ("missing", "fix"), [("library", "pip install pynvvideocodec"), ("driver", "libnvidia-decode")]
)
def test_without_its_libraries_the_cpu_serves(manager, videos, monkeypatch, caplog, missing, fix):
    def load(name):
        if missing == "driver":
            raise OSError(f"{name}: cannot open shared object file")

    caplog.set_level(logging.INFO, "dali_lifecycle")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PyNvVideoCodec", None)
        patch.setattr(capabilities.ctypes, "CDLL", load)
        patch.setattr(capabilities, "nvdec_library", capabilities.nvdec_library.__wrapped__)
        card = capabilities.query_card(torch.device("cuda", 0))
    monkeypatch.setattr(engine, "query_card", lambda *_: card)
    assert all_ids(manager.add("data", dl.VideoSource(videos, frames=2, batch_size=8))) == list(
        range(26)
    )
    (line,) = caplog.messages
    assert "26 of 26 videos on the CPU" in line and fix in line


@pytest.mark.gpu
def test_gpu_and_cpu_agree_on_order_draws_and_nearly_on_pixels(videos):
    settings = {"shuffle": True, "resize": range(48, 90), "crop": 40, "crop_mode": "random"}
    runs = [samples(videos, device=d, frames=4, hflip=0.5, **settings) for d in ("cuda", "cpu")]
    for gpu, cpu in zip(*runs, strict=True):
        assert (gpu["index"], gpu["start"]) == (cpu["index"], cpu["start"])
        assert (gpu["video"].float() - cpu["video"]).abs().mean() < 1


@pytest.mark.gpu
def test_a_dropped_batch_is_not_reused_while_the_model_still_reads_it(manager, videos):
    loader = manager.add("data", dl.VideoSource(videos, frames=4, batch_size=2, decoders=2))
    copies = []
    for batch in loader:
        torch.cuda._sleep(100_000_000)
        copies.append({"video": batch["video"].clone()})
    assert [number for copy in copies for number in ids(copy)] == list(range(26))
