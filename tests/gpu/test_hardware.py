"""The fast route, and what happens when it fails."""

import threading

import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import nvdec, pool

from ..clips import ids, samples

pytestmark = pytest.mark.gpu


def test_gpu_and_cpu_agree_on_order_draws_and_nearly_on_pixels(videos):
    settings = {"shuffle": True, "resize": range(48, 90), "crop": 40, "crop_mode": "random"}
    runs = [samples(videos, device=d, frames=4, hflip=0.5, **settings) for d in ("cuda", "cpu")]
    for gpu, cpu in zip(*runs, strict=True):
        assert (gpu["index"], gpu["start"]) == (cpu["index"], cpu["start"])
        assert (gpu["video"].float() - cpu["video"]).abs().mean() < 3


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_the_cpu_stands_in_where_the_gpu_fails(manager, videos, monkeypatch, caplog, fault):
    decode, over = nvdec.NvdecPipeline.__iter__, threading.Event()

    def failing(pipeline):
        for read, frames in zip(pipeline._reads, decode(pipeline), strict=False):
            if read.video.row == 3:
                over.wait(30 if fault == "hangs" else 0)
                raise RuntimeError("the decoder gave up")
            yield frames

    monkeypatch.setattr(nvdec.NvdecPipeline, "__iter__", failing)
    monkeypatch.setattr(pool, "STALL_SECONDS", 4 if fault == "hangs" else 60)
    loader = manager.add("data", dl.VideoSource(videos[:8], frames=2, batch_size=2, decoders=2))
    try:
        assert [number for batch in loader for number in ids(batch)] == list(range(8))
    finally:
        over.set()
    assert caplog.text.count("The GPU could not decode") == 1 and "03.mp4" in caplog.text


def test_a_dropped_batch_is_not_reused_while_the_model_still_reads_it(manager, videos):
    loader = manager.add("data", dl.VideoSource(videos, frames=4, batch_size=2, decoders=2))
    copies = []
    for batch in loader:
        torch.cuda._sleep(100_000_000)
        copies.append({"video": batch["video"].clone()})
    assert [number for copy in copies for number in ids(copy)] == list(range(26))
