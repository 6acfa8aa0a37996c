"""The lives of hardware decoders, and what happens when one fails."""

import itertools
import logging
import re
import threading
import time
import weakref
from ctypes import CFUNCTYPE, c_int, c_void_p

import numpy as np
import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import capabilities, driver
from dali_lifecycle.video.engine import decode, stream
from dali_lifecycle.video.engine import source as engine

from .. import clips
from ..clips import ids, samples
from ..reader.graphs import reading
from ..support import plain, resources, settles_to

OUT_OF_MEMORY, UNKNOWN_ERROR = 2, 999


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


@pytest.mark.parametrize("fault", ["fails", "hangs", "loses a frame", "adds a frame"])
def test_the_cpu_stands_in_where_a_decoder_fails(
    manager, videos, nvdec, monkeypatch, caplog, fault
):
    loader = manager.add("data", dl.VideoSource(videos[:8], frames=9, batch_size=2, decoders=1))
    right, over, before = plain(list(loader)), threading.Event(), len(nvdec.packets)
    loader.teardown()
    idle = resources()

    def fail_on_one_video(call):
        if len(nvdec.packets) != before + 3:  # The two before it only warm the decoder up.
            return call()
        if fault.endswith("frame"):
            return 0 if fault == "loses a frame" else call() or call()
        over.wait(30 if fault == "hangs" else 0)
        return UNKNOWN_ERROR

    nvdec.hooks["cuvidParseVideoData"] = fail_on_one_video
    monkeypatch.setattr(decode, "STALL_SECONDS", 2 if fault == "hangs" else 60)
    try:
        assert plain(list(loader)) == right == plain(list(loader))
    finally:
        over.set()
    assert caplog.text.count("The GPU could not decode") == 1 and ".mp4" in caplog.text
    assert ("is stuck" in caplog.text) == (fault == "hangs")
    loader.teardown()
    assert settles_to(idle) and nvdec.alive == 0


def test_a_teardown_gives_up_on_a_stuck_decoder(manager, videos, nvdec, monkeypatch, caplog):
    stuck, over = threading.Event(), threading.Event()
    loader = manager.add("data", dl.VideoSource(videos, frames=2, batch_size=2, decoders=1))
    loader.run(), loader.teardown()
    idle = resources()
    nvdec.hooks["cuvidParseVideoData"] = lambda call: (stuck.set(), over.wait(30), call())[-1]
    loader.build()
    assert stuck.wait(30)
    monkeypatch.setattr(decode, "STALL_SECONDS", 0.2)
    loader.teardown()
    assert "is stuck" in caplog.text
    over.set()
    assert settles_to(idle) and nvdec.alive == 0


@pytest.fixture
def stuck_on_the_cpu(in_ffmpeg, monkeypatch):
    """The core's next packet hangs in FFmpeg. Gives an event for that, and one that ends it."""
    stuck, over, kind = threading.Event(), threading.Event(), CFUNCTYPE(c_int, c_void_p, c_void_p)
    calls = itertools.count()

    def hanging(real):
        def send(context, packet):
            if next(calls) == 0:
                stuck.set(), over.wait(30)
            return kind(real)(context, packet)

        return kind(send)

    in_ffmpeg("avcodec_send_packet", hanging)
    monkeypatch.setattr(decode, "WATCH_SECONDS", 0.05)
    monkeypatch.setattr(decode, "STALL_SECONDS", 1.5)
    yield stuck, over
    over.set()


def is_freed(reference):
    return any(reference() is None or time.sleep(0.02) for _ in range(500))


def test_a_stuck_cpu_thread_is_replaced_and_its_batch_is_kept(videos, stuck_on_the_cpu, caplog):
    with dl.PipelineManager("cpu") as manager:
        source = dl.VideoSource(videos[:6], frames=4, batch_size=2, cpu_threads=1)
        batches = list(manager.add("data", source))
    assert [ids(batch) for batch in batches] == [[0, 1], [2, 3], [4, 5]]
    assert caplog.text.count("is stuck") == 1
    memory = [weakref.ref(batch["video"]) for batch in batches]
    del batches
    assert is_freed(memory[1]) and is_freed(memory[2]) and memory[0]() is not None
    stuck_on_the_cpu[1].set()
    assert is_freed(memory[0])


def test_a_teardown_keeps_the_batch_of_a_stuck_thread(videos, stuck_on_the_cpu, monkeypatch):
    (stuck, over), memory, empty = stuck_on_the_cpu, [], torch.empty

    def watched(*arguments, **settings):
        memory.append(weakref.ref(tensor := empty(*arguments, **settings)))
        return tensor

    monkeypatch.setattr(decode, "STALL_SECONDS", 60)
    with dl.PipelineManager("cpu") as manager:
        loader = manager.add("data", dl.VideoSource(videos, frames=4, batch_size=2, cpu_threads=1))
        monkeypatch.setattr(torch, "empty", watched)
        loader.build()
        assert stuck.wait(30)
        monkeypatch.setattr(decode, "STALL_SECONDS", 0.5)
    assert memory[0]() is not None
    over.set()
    assert all(map(is_freed, memory))


def test_a_video_that_hangs_every_decoder_is_named(videos, stuck_on_the_cpu, monkeypatch):
    monkeypatch.setattr(decode, "decode_into", lambda *_: stuck_on_the_cpu[1].wait(30) and {})
    with dl.PipelineManager("cpu") as manager:
        loader = manager.add("data", dl.VideoSource(videos, frames=4, batch_size=2, cpu_threads=1))
        with pytest.raises(dl.PipelineError, match=r"got stuck on .*00\.mp4"):
            loader.run()
        stuck_on_the_cpu[1].set()
        assert ids(loader.run()) == [0, 1]


def test_a_slow_start_of_the_decoders_holds_no_batch_up(manager, videos, nvdec, monkeypatch):
    monkeypatch.setattr(stream, "HELPED_BATCHES", 4)
    over = threading.Event()
    nvdec.hooks["cuvidCreateDecoder"] = lambda call: (over.wait(30), call())[-1]
    batches = iter(manager.add("data", dl.VideoSource(videos, frames=4, batch_size=2)))
    found = [ids(next(batches)) for _ in range(12)]
    made = nvdec.made
    over.set()
    assert found == [[n, n + 1] for n in range(0, 24, 2)] and made == 0


def test_a_card_without_memory_is_no_fault_of_the_video(manager, videos, nvdec, caplog):
    loader = manager.add("data", dl.VideoSource(videos, frames=2, batch_size=2, skip_bad=True))
    nvdec.hooks["cuvidCreateDecoder"] = lambda call: OUT_OF_MEMORY
    with pytest.raises(dl.OutOfMemoryError):
        loader.run()
    nvdec.hooks.clear()
    assert all_ids(loader) == list(range(26)) and not caplog.text


def test_without_the_drivers_library_the_cpu_serves(manager, videos, monkeypatch, caplog):
    def library(name):
        raise OSError(f"lib{name}.so.1: cannot open shared object file")

    caplog.set_level(logging.INFO, "dali_lifecycle")
    with monkeypatch.context() as patch:
        patch.setattr(driver, "library", library)
        card = capabilities.query_card(torch.device("cuda", 0))
    monkeypatch.setattr(engine, "query_card", lambda *_: card)
    loader = manager.add("data", dl.VideoSource(videos, frames=2, batch_size=8))
    assert all_ids(loader) == list(range(26))
    (line,) = caplog.messages
    assert "26 of 26 videos on the CPU" in line and "libnvidia-decode" in line


@pytest.mark.parametrize(("cpu_threads", "helps"), [(0, False), (2, True), (None, True)])
def test_the_cpu_helps_a_loop_that_waits(manager, videos, nvdec, monkeypatch, cpu_threads, helps):
    monkeypatch.setattr(stream, "HELPED_BATCHES", 4)
    nvdec.hooks["cuvidParseVideoData"] = lambda call: time.sleep(0.002) or call()
    source = dl.VideoSource(videos, frames=4, batch_size=2, decoders=1, cpu_threads=cpu_threads)
    with manager.session(manager.add("data", source).name) as loader:
        # The CPU may be through the first pass before a real card has made its decoder.
        assert all_ids(loader) == all_ids(loader) == list(range(26))
    report = manager.reports[-1]
    assert {"planning", "reading", "GPU decoding"} <= report.busy_seconds.keys()
    assert ("CPU decoding" in report.busy_seconds) == helps
    assert 0 < report.busy_seconds["GPU decoding"] < report.seconds
    assert re.search(r"busy: .*GPU decoding \d+%", str(report))


def test_by_default_the_cpu_rests_while_batches_are_ready(manager, videos, nvdec, monkeypatch):
    monkeypatch.setattr(stream, "HELPED_BATCHES", 4)
    loader = manager.add("data", dl.VideoSource(videos * 2, frames=2, batch_size=1, decoders=1))
    live, on_the_cpu = None, []
    for _ in itertools.islice(loader, 20):
        live = live or manager._residency.session("data")._stream
        while live._ready.qsize() < live._depth:
            time.sleep(0.001)
        on_the_cpu.append(live.busy_seconds()["CPU decoding"])
    assert 0 < on_the_cpu[6] == on_the_cpu[-1]


@pytest.mark.gpu
def test_a_dropped_batch_is_not_reused_while_the_model_still_reads_it(manager, videos):
    loader = manager.add("data", dl.VideoSource(videos, frames=4, batch_size=2, decoders=2))
    copies = []
    for batch in loader:
        torch.cuda._sleep(100_000_000)
        copies.append({"video": batch["video"].clone()})
    assert [number for copy in copies for number in ids(copy)] == list(range(26))


@pytest.mark.parametrize("first_use", [len, lambda loader: loader.run()], ids=["len", "run"])
def test_a_pipeline_object_takes_decoders_over_at_once(manager, videos, nvdec, first_use):
    train, val = (manager.add(name, reading(videos[:4])) for name in ("train", "val"))
    len(train)  # Its short session may have the time to make decoders of its own.
    before = nvdec.made
    list(train), first_use(val), val.run()
    assert nvdec.alive == nvdec.made - before > 0
