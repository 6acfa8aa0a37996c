"""VideoSource beside one raw DALI pipeline, and what its switches cost. Needs a GPU.

python benchmarks/video.py [part of a case's name ...]
"""

import itertools
import statistics
import time
from functools import partial

import torch
from harness import Peak, collection, frames_per_second, gpu_mib, host_mib, main
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_lifecycle import PipelineManager, VideoSource

EVERY_CLIP = {"frames": 16, "batch_size": 8, "clip_step": 16, "resize": (224, 224)}
RAW_SECONDS = {"720p": 15, "256p": 5}
"""Some 60 batches. Over a dozen, the rate varies by 15% from run to run."""


@pipeline_def(batch_size=8, num_threads=4, device_id=0)
def raw_pipeline(files, shuffle):
    frames = fn.readers.video(
        device="gpu",
        filenames=files,
        sequence_length=16,
        random_shuffle=shuffle,
        file_list_include_preceding_frame=False,
    )
    return fn.resize(frames, size=(224, 224))


def raw(size, shuffle):
    with Peak() as peak:
        batches = DALIGenericIterator(raw_pipeline(collection(size, 128), shuffle), ["video"])
        rate = frames_per_second(batches, lambda batch: 8 * 16, RAW_SECONDS[size])
    return {"frames/s": rate, "MiB": peak.mib}


def managed(size, shuffle):
    source = VideoSource(collection(size, 512), shuffle=shuffle, **EVERY_CLIP)
    with PipelineManager() as manager, Peak() as peak:
        rate = frames_per_second(iter(manager.add("data", source)), lambda batch: 8 * 16, 4, 50)
    return {"frames/s": rate, "MiB": peak.mib}


def seconds_to_a_batch(loader):
    started = time.perf_counter()
    loader.run()
    torch.cuda.synchronize()
    return round(time.perf_counter() - started, 3)


def prepare():
    return {"files": len(collection("256p", 200_000))}


def large():
    """A process's first batch, and then direct switches between two loaders in full flow."""
    source = VideoSource(collection("256p", 200_000), shuffle=True, **EVERY_CLIP)
    with PipelineManager() as manager:
        loaders = [manager.add(name, source, seed=seed) for seed, name in enumerate("ab")]
        times, peaks = [], []
        for loader in itertools.islice(itertools.cycle(loaders), 7):
            with Peak(host_mib) as peak:
                times.append(seconds_to_a_batch(loader))
                for _ in range(50):
                    loader.run()
            peaks.append(peak.mib)
    switches = {"median": statistics.median(times[1:]), "worst": max(times[1:])}
    return {"first batch, s": times[0], "switch, s": switches, "host MiB": peaks}


def switches():
    """What the card holds after a teardown, against before the first batch and after 10 turns."""
    before, left = gpu_mib(), []
    source = VideoSource(collection("256p", 512), shuffle=True, **EVERY_CLIP)
    with PipelineManager() as manager:
        loaders = [manager.add(name, source, seed=seed) for seed, name in enumerate("ab")]
        for turns in (10, 100):
            for loader in itertools.islice(itertools.cycle(loaders), turns):
                for _ in range(3):
                    loader.run()
            manager.teardown()
            left.append(gpu_mib() - before)
    return {"MiB left": round(left[0]), "growth over 100": round(left[1] - left[0])}


CASES = {
    "prepare": prepare,
    "shuffled 720p, raw": partial(raw, "720p", True),
    "shuffled 720p, managed": partial(managed, "720p", True),
    "shuffled 256p, raw": partial(raw, "256p", True),
    "shuffled 256p, managed": partial(managed, "256p", True),
    "in order 720p, raw": partial(raw, "720p", False),
    "in order 720p, managed": partial(managed, "720p", False),
    "200,000 files": large,
    "100 switches": switches,
}

if __name__ == "__main__":
    main(CASES)
