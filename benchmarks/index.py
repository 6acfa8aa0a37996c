"""Opening a large collection with a warm index, scanning, and fetching tables. Needs no GPU.

python benchmarks/index.py
"""

import itertools
import time
from contextlib import closing
from functools import partial

from harness import Peak, collection, host_mib, main

from dali_lifecycle import PipelineManager, VideoSource
from dali_lifecycle.video.index.cache import IndexCache
from dali_lifecycle.video.index.packets import PacketTable
from dali_lifecycle.video.index.scan import scan


def prepare():
    return {"files": len(collection("256p", 200_000))}


def open_collection(count):
    files = collection("256p", count)
    with Peak(host_mib) as peak:
        started = time.perf_counter()
        source = VideoSource(files, frames=16, batch_size=8, clip_step=16, shuffle=True)
        batches = len(PipelineManager("cpu").add("data", source))
        seconds = time.perf_counter() - started
    return {"seconds": round(seconds, 2), "host MiB": peak.mib, "batches": batches}


def costs_of_a_video():
    """A scan is paid once. Fetching and unpacking a table is paid for each clip."""
    files = collection("256p", 256)
    with closing(IndexCache()) as cache:
        times = [time.perf_counter()]
        tables = cache.load_tables(files)
        times.append(time.perf_counter())
    packets = sum(len(PacketTable.unpack(packed).sizes) for packed in tables.values())
    times.append(time.perf_counter())
    for path in files:
        scan(path)
    times.append(time.perf_counter())
    costs = [round((end - start) / len(files) * 1e6) for start, end in itertools.pairwise(times)]
    return {
        "packets": packets // len(files),
        **dict(zip(["fetch µs", "unpack µs", "scan µs"], costs, strict=True)),
    }


CASES = {
    "prepare": prepare,
    "one video": costs_of_a_video,
    **{f"open {count:,}": partial(open_collection, count) for count in (20_000, 200_000)},
}

if __name__ == "__main__":
    main(CASES, gpu=False)
