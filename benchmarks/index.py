"""Opening a large collection with a warm index cache. Needs no GPU.

python benchmarks/index.py
"""

import time
from functools import partial

from harness import Peak, collection, host_mib, main

from dali_lifecycle import PipelineManager, VideoSource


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


CASES = {
    "prepare": prepare,
    **{f"open {count:,}": partial(open_collection, count) for count in (20_000, 200_000)},
}

if __name__ == "__main__":
    main(CASES, gpu=False)
