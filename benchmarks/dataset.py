"""A torch Dataset of Clips with 5 ms of Python in each sample, beside its peers. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE
python benchmarks/dataset.py [part of a case's name ...]
"""

import itertools
import os
import random
import time
import timeit
from functools import partial

import peers
import real_data
import torch
from harness import main

from dali_lifecycle import Clip, DatasetSource, PipelineManager, VideoSet, open_video

COLLECTIONS = ("kinetics", "web")
PYTHON_SECONDS = 0.005
WORKERS = 8


def count_to(number):
    for _ in range(number):
        pass


STEPS = round(PYTHON_SECONDS * 10**5 / min(timeit.repeat(lambda: count_to(10**5), number=1)))
work = partial(count_to, STEPS)
"""It stands for tokenising and the like. Unlike a wait, it takes longer if the cores are busy."""


class Clips(torch.utils.data.Dataset):
    def __init__(self, name):
        self.name, self.paths = name, real_data.files(name)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        work()
        video = open_video(self.paths[number])
        side = min(video.height, video.width) * 224 // 256
        corner = random.randint(0, video.height - side), random.randint(0, video.width - side)
        frames = real_data.draw(self.name, video.frames, random)
        clip = Clip(video, frames, box=(*corner, side, side), size=(224, 224))
        return {"video": clip, "label": number % 400}


def dataset_source(name, workers=WORKERS):
    return DatasetSource(Clips(name), batch_size=8, shuffle=True, num_workers=workers)


def measured(source):
    """The rate, the cores that the main process keeps busy, and each stage's busy share."""
    with PipelineManager() as manager:
        loader = manager.add("data", source)
        passes = itertools.chain.from_iterable(itertools.repeat(loader))
        batches = (batch["video"] for batch in passes)
        real_data.rate_of(batches, 0.7, 0.3)
        started, used = time.perf_counter(), time.process_time()
        rate = real_data.rate_of(batches, 2, 0.01)
        cores = (time.process_time() - used) / (time.perf_counter() - started)
        manager.teardown()
        report = str(manager.reports[-1])
        return {"clips/s": rate, "main's cores": round(cores, 1), "report": report}


def ours(name):
    reference, found = measured(real_data.video_source(name)), measured(dataset_source(name))
    share = round(found["clips/s"] / reference["clips/s"], 2)
    return {"share": share, "DatasetSource": found, "VideoSource": reference}


def peer(name):
    def finish(frames, random):
        work()
        return peers.crop_224(frames, random)

    videos, draw = VideoSet(real_data.files(name)), partial(real_data.draw, name)
    # Its workers deliver in waves, so the span is longer than ours.
    rate = real_data.rate_of(peers.torchcodec_cpu(videos, draw, finish), 3.5, 1.5)
    return {"clips/s": rate, "workers": len(os.sched_getaffinity(0))}


def switch():
    """Seconds to the first batch of each loader in turn. The first round also tries samples."""
    with PipelineManager() as manager:
        other = manager.add("other", real_data.video_source("kinetics"))
        loader = manager.add("workers", dataset_source("kinetics"))
        seconds = {"other": [], "workers": []}
        for each in [other, loader] * 3:
            started = time.perf_counter()
            each.run()
            seconds[each.name].append(round(time.perf_counter() - started, 2))
        return {**seconds, "report": str(manager.reports[-2])}


def prepare():
    milliseconds = round(1000 * min(timeit.repeat(work, number=1)), 1)
    paths = {name: len(real_data.files(name)) for name in COLLECTIONS}
    return {"ms of Python": milliseconds, **paths}


CASES = {"prepare": prepare, "a switch to 8 workers": switch}
for name in COLLECTIONS:
    CASES[f"{name}, DatasetSource and VideoSource"] = partial(ours, name)
    CASES[f"{name}, peer: a DataLoader with torchcodec"] = partial(peer, name)

if __name__ == "__main__":
    main(CASES)
