"""Scripts with DALI's video reader, run with DALI's imports and with ours. Needs a GPU.

python benchmarks/make_collections.py FOOTAGE kinetics
python benchmarks/reader.py [part of a case's name ...]

Each case runs its script with DALI's `fn` and `ops`, and then with ours. Peaks are the card's,
counted from after a first short use of both, which loads code that stays.
"""

import itertools
import statistics
import time
from functools import partial

import nvidia.dali
import torch
from harness import DATA, Peak, collection, gpu_mib, linked, main, video
from nvidia.dali import Pipeline, types
from nvidia.dali.plugin import pytorch as dali_iterators

import dali_lifecycle
from dali_lifecycle import PipelineManager, VideoSource, release_memory
from dali_lifecycle.plugin import pytorch as our_iterators

IMPORTS = {"DALI": nvidia.dali, "ours": dali_lifecycle}
ITERATORS = {nvidia.dali: dali_iterators, dali_lifecycle: our_iterators}
READER = {"device": "gpu", "file_list_include_preceding_frame": False}
MEAN, STD = (0.45, 0.45, 0.45), (0.225, 0.225, 0.225)
BUDGET = "300MiB"


def graph(define, batch_size=8):
    with Pipeline(batch_size, 4, 0, seed=16) as pipeline:
        pipeline.set_outputs(define())
    return pipeline


def runs(pipeline):
    while True:
        yield pipeline.run()


def managed(source, **settings):
    with PipelineManager(**settings) as manager:
        yield from itertools.chain.from_iterable(itertools.repeat(manager.add("data", source)))


def steady(batches, batch_size=8, seconds=1.0):
    """The rate of a loop that holds each batch until the next has come, and its peak."""
    release_memory()
    with Peak() as peak:
        for span in (seconds / 2, seconds):
            batch, count, started = next(batches), 0, time.perf_counter()
            while time.perf_counter() - started < span:
                batch, count = next(batches), count + batch_size
            torch.cuda.synchronize()
            rate = count / (time.perf_counter() - started)
    del batch
    batches.close()
    return {"clips/s": round(rate, 1), "peak MiB": peak.mib}


def with_each_import(script):
    """Each import's figures, and ours over DALI's."""
    files = collection("256p", 2)
    for package in IMPORTS.values():
        reader = partial(package.fn.readers.video, filenames=files, sequence_length=2, **READER)
        graph(partial(reader, dtype=types.FLOAT)).run()
    found = {name: script(package) for name, package in IMPORTS.items()}
    return found | {"ours / DALI": ratios(found["ours"], found["DALI"])}


def ratios(ours, other):
    return {key: round(ours[key] / value, 2) for key, value in other.items() if "left" not in key}


def alternating(package, driver):
    """Situation 1: class style, synchronous, 8 x 25 float frames of 720p, for two epochs."""

    class Clips(Pipeline):
        def __init__(self, videos, shuffle):
            super().__init__(8, 2, 0, seed=16, exec_async=False, exec_pipelined=False)
            self.reader = package.ops.VideoReader(
                filenames=collection("720p", videos), sequence_length=25, random_shuffle=shuffle,
                initial_fill=16, dtype=types.FLOAT, **READER,
            )  # fmt: skip

        def define_graph(self):
            return self.reader(name="Reader")

    release_memory()
    before, clips = gpu_mib(), 0
    with Peak() as peak, PipelineManager() as manager:
        loaders = pipelines = [Clips(16, True), Clips(2, False)]
        if driver == "manager":
            loaders = [manager.add(str(n), pipeline) for n, pipeline in enumerate(pipelines)]
        else:
            iterator = ITERATORS[package].DALIGenericIterator
            loaders = [iterator(p, ["a"], reader_name="Reader", auto_reset=True) for p in pipelines]
        started = time.perf_counter()
        for loader in loaders * 2:
            for batch in loader:
                clips += len(batch[0] if driver == "manager" else batch[0]["a"])
        torch.cuda.synchronize()
        rate = clips / (time.perf_counter() - started)
        del batch, loader, loaders, pipelines
    release_memory()
    return {"clips/s": round(rate, 1), "peak MiB": peak.mib, "MiB left": round(gpu_mib() - before)}


def whole_frames(package):
    """Situation 3: 8 x 32 whole frames of 720p."""
    files = collection("720p", 64)
    arguments = {"filenames": files, "sequence_length": 32, "random_shuffle": True, **READER}
    return graph(partial(package.fn.readers.video, **arguments))


def footprint():
    return with_each_import(lambda package: steady(runs(whole_frames(package))))


def footprint_under_a_budget():
    """DALI's reader cannot fit itself to a budget, so its manager has none."""

    def script(package):
        budget = BUDGET if package is dali_lifecycle else None
        return steady(managed(whole_frames(package), memory_budget=budget))

    return with_each_import(script)


def kinetics():
    originals = sorted((DATA / "kinetics").glob("*.*"))
    if not originals:
        raise SystemExit("Run benchmarks/make_collections.py first.")
    files = linked(originals, DATA / "kinetics-links", 2000)

    def define(fn):
        frames = fn.readers.video_resize(
            filenames=files, sequence_length=16, stride=4, random_shuffle=True, resize_shorter=256,
            skip_vfr_check=True, **READER,
        )  # fmt: skip
        return fn.crop_mirror_normalize(
            frames, crop=(224, 224), mirror=fn.random.coin_flip(), output_layout="FCHW",
            crop_pos_x=fn.random.uniform(range=(0, 1)), crop_pos_y=fn.random.uniform(range=(0, 1)),
            mean=[255 * value for value in MEAN], std=[255 * value for value in STD],
        )  # fmt: skip

    found = with_each_import(lambda p: steady(runs(graph(partial(define, p.fn))), seconds=2))
    source = VideoSource(
        files, batch_size=8, frames=16, stride=4, clip_step=64, shuffle=True, random_start=False,
        resize=256, crop=224, crop_mode="random", hflip=0.5, dtype=torch.float32,
        mean=MEAN, std=STD,
    )  # fmt: skip
    found["VideoSource"] = steady(managed(source), seconds=2)
    return found | {"ours / VideoSource": ratios(found["ours"], found["VideoSource"])}


def in_order(package):
    reader = partial(package.fn.readers.video, filenames=[str(video("720p"))], **READER)
    return steady(runs(graph(partial(reader, sequence_length=1))))


def turn_back(package):
    """From asking a pipeline of 20,000 files for a batch, while another is live, to having it."""

    def factory(count):
        files = collection("256p", count)
        arguments = {"filenames": files, "sequence_length": 16, "random_shuffle": True, **READER}
        return lambda: graph(partial(package.fn.readers.video, **arguments))

    times = []
    with PipelineManager() as manager:
        train, val = (iter(manager.add(str(count), factory(count))) for count in (20_000, 16))
        # DALI's reader opens every file each time, so its first build is as a turn back.
        for _ in range(1 if package is nvidia.dali else 4):
            for _ in range(8):
                next(val)
            started = time.perf_counter()
            next(train)
            times.append(time.perf_counter() - started)
            for _ in range(8):
                next(train)
    return {"seconds": round(statistics.median(times[1:] or times), 3)}


CASES = {
    "situation 1, iterators": partial(with_each_import, partial(alternating, driver="iterators")),
    "situation 1, manager": partial(with_each_import, partial(alternating, driver="manager")),
    "situation 3": footprint,
    "situation 3, budget": footprint_under_a_budget,
    "kinetics": kinetics,
    "in order": partial(with_each_import, in_order),
    "turn back": partial(with_each_import, turn_back),
}

if __name__ == "__main__":
    main(CASES, timeout=40)
