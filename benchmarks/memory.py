"""Budgets, estimates, and the tools for other libraries' pools. Needs a GPU, CuPy and CV-CUDA.

python benchmarks/memory.py [part of a case's name ...]
"""

import itertools
import statistics
import time
from functools import partial

import numpy as np
import torch
from harness import MIB, Peak, collection, frames_per_second, gpu_mib, main
from nvidia.dali import fn, pipeline_def

from dali_lifecycle import (
    MemoryGuard,
    PipelineManager,
    VideoSource,
    find_holders,
    release_memory,
)

FLOAT = {"dtype": torch.float32, "mean": 0.45, "std": 0.225}
SETTINGS = [
    ("256p", 8, None, {"resize": 256, "crop": 224, **FLOAT}),
    ("256p", 64, "200MiB", {"resize": (112, 112)}),
    ("360p", 16, "150MiB", {"resize": 256, "crop": 224}),
    ("480p", 32, None, {"resize": 256, "crop": 224, "stride": 2, **FLOAT}),
    ("720p", 16, None, {"resize": (224, 224)}),
    ("720p", 16, "500MiB", {"resize": (224, 224), "bt709": True, **FLOAT}),
    ("720p", 16, "1GiB", {"resize": (224, 224), "shuffle": False}),
    ("720p", 16, None, {"resize": (224, 224), "shuffle": False}),
    ("1080p", 8, "150MiB", {"crop": 256}),
    ("1080p", 8, None, {"bt709": True}),
    ("1080p", 64, "2GiB", {"resize": 256, "crop": 224, **FLOAT}),
    # The estimate was not fitted to these.
    ("256p", 16, None, {"resize": (224, 224)}),
    ("360p", 8, None, {"crop": 224, **FLOAT}),
    ("480p", 16, "400MiB", {"resize": 256, "crop": 224}),
    ("720p", 8, None, {"resize": 256, "crop": 224, "stride": 8}),
]


@pipeline_def(batch_size=8, num_threads=4, device_id=0)
def raw_clips(frames):
    return fn.readers.video(
        device="gpu",
        filenames=collection("720p", 64),
        sequence_length=frames,
        random_shuffle=True,
        file_list_include_preceding_frame=False,
    )


def situation_3_raw():
    with Peak() as peak:
        pipeline = raw_clips(32)
        rate = frames_per_second(iter(pipeline.run, None), lambda batch: 8 * 32, 2, 1)
    return {"frames/s": rate, "MiB": peak.mib}


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def footprint(size, frames, budget, settings, seconds=1.0):
    """The peak of a loop that holds one batch at a time, less torch's block for that batch."""
    settings = {"shuffle": True, "clip_step": frames, "batch_size": 8, **settings}
    files = collection(size, 64, settings.pop("bt709", False))
    with PipelineManager(memory_budget=budget) as manager:
        loader = manager.add("data", VideoSource(files, frames=frames, **settings))
        estimate = loader.estimate()
        with Peak() as peak:
            batches = endless(loader)
            rate = frames_per_second(batches, lambda batch: 8 * frames, seconds, 1)
            # A model that is slower than the loader lets its queue fill.
            with_model = next(batches), time.sleep(0.3)
            del with_model
    batch = -(-estimate.batch // (2 * MIB)) * 2
    return {
        "budget": budget,
        "estimated MiB": round(estimate.held / MIB),
        "measured MiB": peak.mib - batch,
        "batch MiB": batch,
        "frames/s": rate,
        "layout": estimate.basis,
    }


def switching():
    """Ten training batches, then a whole validation pass, with the clock on each first batch."""
    settings = {"frames": 16, "batch_size": 8, "resize": (224, 224)}
    files = collection("256p", 64)
    with PipelineManager(memory_budget="2GiB") as manager:
        train = manager.add("train", VideoSource(files, clip_step=16, shuffle=True, **settings))
        val = manager.add("val", VideoSource(files, **settings))
        batches, times = iter(train), []
        for _ in range(6):
            for turn in (itertools.islice(batches, 10), iter(val)):
                started = time.perf_counter()
                for number, _ in enumerate(turn):
                    if number == 0:
                        times.append(1000 * (time.perf_counter() - started))
                    time.sleep(0.03)  # The model's step.
        warm = times[2:]
        return {
            "median ms": round(statistics.median(warm), 2),
            "worst ms": round(max(warm), 2),
            "teardowns": len(manager.reports),
        }


def policy(name, free):
    if name == "guard":
        return MemoryGuard("1GiB").step
    return free if name == "freeing each step" else lambda: None


def situation_4(name):
    """2,000 clips of 720p, from 8 to some 200 frames as in batches sorted by length.

    A copy from pinned memory stands in for the decoder.
    """
    import cupy

    frames = torch.zeros(208, 720, 1280, 3, dtype=torch.uint8).pin_memory().numpy()
    lengths = np.linspace(8, 200, 2000).astype(int) + np.random.default_rng(0).integers(0, 8, 2000)
    pool = cupy.get_default_memory_pool()
    step, idle = policy(name, pool.free_all_blocks), 0
    started = time.perf_counter()
    for length in lengths:
        clip = cupy.empty((length, 720, 1280, 3), cupy.uint8)
        clip.set(frames[:length])
        torch.from_dlpack(clip).max().item()
        del clip
        idle = max(idle, pool.free_bytes())
        step()
    return {
        "seconds": round(time.perf_counter() - started, 2),
        "most idle MiB": idle // MIB,
        "longest clip MiB": int(frames[: max(lengths)].nbytes // MIB),
    }


def situation_5(name):
    """Stacks of 16 images whose shape keeps changing."""
    import cvcuda

    images = torch.zeros(16, 1100 * 1100 * 3, dtype=torch.uint8, device="cuda")
    step, idle = policy(name, None), 0
    before = gpu_mib()
    started = time.perf_counter()
    with Peak() as peak:
        for height, width in np.random.default_rng(0).integers(200, 1100, (600, 2)).tolist():
            views = [image[: height * width * 3].view(height, width, 3) for image in images]
            cvcuda.stack([cvcuda.as_tensor(view, "HWC") for view in views])
            idle = max(idle, cvcuda.current_cache_size_inbytes())
            step()
    seconds = time.perf_counter() - started
    release_memory()
    return {
        "CV-CUDA": cvcuda.__version__,
        "seconds": round(seconds, 2),
        "peak MiB": peak.mib,
        "most idle MiB": idle // MIB,
        "MiB after release": round(gpu_mib() - before),
    }


def forgotten():
    global forgotten_output, forgotten_tensor
    before = gpu_mib()
    pipeline = raw_clips(8)
    (forgotten_output,) = pipeline.run()
    forgotten_tensor = torch.from_dlpack(pipeline.run()[0][0])
    del pipeline
    release_memory()
    pinned, holders = gpu_mib() - before, [str(holder) for holder in find_holders()]
    del forgotten_output, forgotten_tensor
    released = release_memory()
    return {
        "MiB pinned": round(pinned),
        "holders": holders,
        "then": str(released),
        "MiB left": round(gpu_mib() - before),
    }


CASES = {
    "situation 3, raw": situation_3_raw,
    "situation 3, managed": partial(footprint, "720p", 32, "300MiB", {}, 2),
    "situation 3, managed, BT.709": partial(footprint, "720p", 32, "300MiB", {"bt709": True}, 2),
    **{
        f"estimate {number}, {setting[0]} x {setting[1]}": partial(footprint, *setting)
        for number, setting in enumerate(SETTINGS)
    },
    "switching": switching,
    **{
        f"situation 4, {name}": partial(situation_4, name)
        for name in ("no guard", "guard", "freeing each step")
    },
    **{f"situation 5, {name}": partial(situation_5, name) for name in ("no guard", "guard")},
    "forgotten": forgotten,
}

if __name__ == "__main__":
    main(CASES)
