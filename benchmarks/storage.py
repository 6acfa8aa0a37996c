"""Kinetics from files, from tar shards and from a slow server, and webdataset on the same shards.

python benchmarks/make_collections.py FOOTAGE
python benchmarks/storage.py [part of a case's name ...]

Without a GPU it runs on the CPU, where the decoding is the limit.
"""

import itertools
import json
import os
import subprocess
import sys
import tarfile
import time
import urllib.request
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

import peers
import torch
from harness import DATA, main
from real_data import CLIPS, FRAMING, draw, endless, files

from dali_lifecycle import VideoSet, VideoSource
from dali_lifecycle.video.index.index import PacketTables
from dali_lifecycle.video.index.scanners import Scanners
from dali_lifecycle.video.index.writing import write_index
from dali_lifecycle.video.planning.runs import plan_runs
from dali_lifecycle.video.sampling.regular import RegularRecipe

GPU = torch.cuda.is_available()
FOLDER = DATA / "kinetics-shards"
INDEX = FOLDER / "videos.index"
SHARDS = 40
VIDEOS_A_SHARD = 200
PATTERN = f"train-{{000..{SHARDS - 1:03}}}.tar"
LATENCY = 0.03


def shard_names():
    return [str(FOLDER / f"train-{number:03}.tar") for number in range(SHARDS)]


def prepare():
    """The shards are links to one, as the files are links to a few. Each video is scanned once."""
    originals = files("kinetics")[:VIDEOS_A_SHARD]
    if not INDEX.exists():
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / "label").write_text("0")
        first, *others = shard_names()
        with tarfile.open(first, "w", dereference=True) as tar:
            for number, path in enumerate(originals):
                tar.add(path, f"{number:06}{Path(path).suffix}")
                tar.add(FOLDER / "label", f"{number:06}.cls")
        for name in itertools.filterfalse(os.path.exists, others):
            os.symlink(first, name)
        arguments = dict.fromkeys(["root", "segments", "columns", "multi_label", "encoding"])
        write_index(FOLDER / PATTERN, str(INDEX), None, arguments, ScanningOnce)
    return {"videos": len(VideoSet(FOLDER / PATTERN, index=INDEX))}


class ScanningOnce(Scanners):
    def __init__(self, paths):
        super().__init__(paths[:1])
        self._futures = {}

    def submit(self, files, folder):
        member = os.path.basename(files[0].name)
        if member not in self._futures:
            self._futures[member] = super().submit(files, folder)
        own = Future()
        self._futures[member].add_done_callback(lambda done: own.set_result(done.result()))
        return own


def rate(batches, warm_up=1.5, seconds=3):
    """Clips a second, and the cores that this process used meanwhile."""
    next(batches)
    for span in (warm_up, seconds):
        started, used, count = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - started < span:
            count += len(next(batches))
        if GPU:
            torch.cuda.synchronize()
        taken = time.perf_counter() - started
    return {
        "clips/s": round(count / taken),
        "cores": round((time.process_time() - used) / taken, 1),
    }


def ours(videos, **settings):
    source = VideoSource(
        videos, batch_size=8, shuffle=True, **CLIPS["kinetics"], **FRAMING, **settings
    )
    with closing(endless(source)) as batches:
        return rate(batches)


def mean_span():
    """The bytes from the first to the last packet that a clip needs."""
    random, spans = Random(0), []
    for video in VideoSet(FOLDER / PATTERN, index=INDEX)[:VIDEOS_A_SHARD]:
        table = PacketTables().stored(video)
        for _ in range(10):
            runs = plan_runs(table, draw("kinetics", video.frames, random))
            first, last = runs[0].packets[0], runs[-1].packets[-1]
            spans.append(table.offsets[last] + table.sizes[last] - table.offsets[first])
    return sum(map(int, spans)) / len(spans)


def from_a_server():
    command = [sys.executable, Path(__file__).with_name("slow_server.py"), FOLDER, str(LATENCY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        videos = VideoSet(f"{url}/{PATTERN}", index=f"{url}/{INDEX.name}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        before, started = json.load(opener.open(f"{url}/counts")), time.perf_counter()
        planned = []
        plan = RegularRecipe.plan
        RegularRecipe.plan = lambda *given: planned.append(len(given[-1])) or plan(*given)
        result = ours(videos)
        after, taken = json.load(opener.open(f"{url}/counts")), time.perf_counter() - started
    requests, fetched, cpu = (after[key] - before[key] for key in ("requests", "bytes", "cpu"))
    return result | {
        "requests a clip": round(requests / sum(planned), 2),
        "bytes over span": round(fetched / sum(planned) / mean_span(), 2),
        "server's cores": round(cpu / taken, 2),
    }


def with_webdataset():
    """Its workers stream the shards, and torchcodec decodes each video from memory."""
    import webdataset
    from torchcodec.decoders import VideoDecoder

    def clip(sample):
        random = Random()
        decoder = VideoDecoder(sample["mp4"], seek_mode="approximate", num_ffmpeg_threads=1)
        frames = draw("kinetics", decoder.metadata.num_frames, random)
        return peers.crop_224(decoder.get_frames_at(frames).data, random)

    clips = (
        webdataset.WebDataset(shard_names(), shardshuffle=SHARDS).repeat().shuffle(100, initial=1)
    )
    workers = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(
        clips.map(clip), peers.BATCH_SIZE, num_workers=workers, pin_memory=GPU
    )
    batches = (batch.cuda(non_blocking=True) if GPU else batch for batch in loader)
    return {"clips/s": rate(batches, warm_up=3)["clips/s"]}


CASES = {
    "prepare": prepare,
    "files": lambda: ours(files("kinetics")),
    "shards": partial(ours, FOLDER / PATTERN, index=INDEX),
    "server": from_a_server,
    "webdataset": with_webdataset,
}

if __name__ == "__main__":
    main(CASES, gpu=GPU)
