"""Teardown, peeking and switching of users' own pipelines, beside raw DALI. Needs a GPU.

python benchmarks/lifecycle.py [part of a case's name ...]
"""

import gc
import statistics
import time
from functools import partial

import torch
from harness import DATA, MIB, Peak, collection, frames_per_second, gpu_mib, main, video
from nvidia.dali import Pipeline, backend, fn, ops, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_lifecycle import PipelineManager


class ClipPipeline(Pipeline):
    """Situation 1: class style, synchronous, 8 clips of 25 float frames at 720p."""

    def __init__(self, clips=16):
        super().__init__(8, 2, 0, seed=16, exec_async=False, exec_pipelined=False)
        listing = DATA / f"list-{clips}.txt"
        listing.write_text(f"{video('720p')} 0 0 25\n" * clips)
        self.reader = ops.VideoReader(
            device="gpu",
            file_list=str(listing),
            file_list_frame_num=True,
            file_list_include_preceding_frame=False,
            sequence_length=25,
            random_shuffle=True,
            initial_fill=16,
            dtype=types.FLOAT,
        )

    def define_graph(self):
        return self.reader(name="Reader")


@pipeline_def(batch_size=8, num_threads=4, device_id=0)
def many_crops():
    """Situation 2: the two large and eight small crops of DINO, and a label."""
    frames, label = fn.readers.video(
        device="gpu",
        filenames=collection("720p", 4),
        labels=[],
        sequence_length=16,
        random_shuffle=True,
        dtype=types.FLOAT,
        file_list_include_preceding_frame=False,
    )
    sizes = [224] * 2 + [96] * 8
    return (*(fn.random_resized_crop(frames, size=size) for size in sizes), label)


@pipeline_def(batch_size=8, num_threads=4, device_id=0)
def small_clips(size="256p"):
    frames = fn.readers.video(
        device="gpu",
        filenames=collection(size, 64),
        sequence_length=16,
        random_shuffle=True,
        name="Reader",
        file_list_include_preceding_frame=False,
    )
    return fn.resize(frames, size=(224, 224))


def raw_left(factory):
    before = gpu_mib()
    pipeline = factory()
    pipeline.run()
    pipeline.run()
    live = gpu_mib() - before
    del pipeline
    gc.collect()
    return {"MiB live": round(live), "MiB left": round(gpu_mib() - before)}


def managed_left(variant):
    if variant == "collector off":
        gc.disable()
    manager = PipelineManager()
    manager.add("train", ClipPipeline, outputs=["video", "label"])
    before, kept, error = gpu_mib(), 0, None
    try:
        with manager.session("train") as loader:
            batch = loader.run()
            if variant == "batch kept":
                kept = batch["video"].nbytes / MIB
            else:
                del batch
            if variant == "exception":
                raise ValueError
    except ValueError as caught:
        error = caught
    left = gpu_mib() - before - kept
    return {"MiB left": round(left), "report": str(manager.reports[-1]), "kept": repr(error)}


def peek():
    manager = PipelineManager()
    loader = manager.add("crops", many_crops)
    before = gpu_mib()
    sample = [output.cpu() for output in loader.peek_sample()]
    torch.cuda.empty_cache()
    left = gpu_mib() - before
    same = all(torch.equal(a, b[0].cpu()) for a, b in zip(sample, loader.run(), strict=True))
    sample = manager.teardown() or loader.peek_sample()
    with_sample = gpu_mib() - before
    return {"MiB left": round(left), "with the sample": round(with_sample), "delivered first": same}


def alternate():
    """Three epochs beside a model, on a card that ballast has filled up to 1.15 trainings."""
    model = torch.nn.Sequential(torch.nn.Conv3d(3, 16, 3), torch.nn.AdaptiveAvgPool3d(1)).cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001)
    manager = PipelineManager()
    for name in ("train", "val"):
        manager.add(name, ClipPipeline, outputs=["video", "label"])

    def run_pass(name):
        with manager.session(name) as loader, torch.set_grad_enabled(name == "train"):
            for batch in loader:
                loss = model(batch["video"][:, :, ::8, ::8].permute(0, 4, 1, 2, 3)).mean()
                if name == "train":
                    loss.backward()
                    optimiser.step()
                    optimiser.zero_grad()
            del batch, loss

    run_pass("train"), run_pass("val")  # cuDNN loads its code.
    with Peak() as alone:
        run_pass("train")
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - int(1.15 * alone.mib) * MIB, dtype=torch.uint8, device="cuda"
    )
    with Peak() as both:
        for _ in range(3):
            run_pass("train"), run_pass("val")
    pipelines = [ClipPipeline(), ClipPipeline()]
    try:
        batches = [next(DALIGenericIterator(one, ["video", "label"])) for one in pipelines]
        raw = f"{len(batches)} pipelines fit"
    except (MemoryError, RuntimeError):
        raw = "out of memory"
    return {
        "MiB, training alone": alone.mib,
        "MiB, alternating": both.mib,
        "MiB of ballast": ballast.nbytes // MIB,
        "raw": raw,
    }


def throughput(size):
    rates = {"raw": [], "managed": []}
    for _ in range(2):
        raw = DALIGenericIterator(small_clips(size), ["video"], reader_name="Reader")
        rates["raw"].append(frames_per_second(raw, lambda batch: 8 * 16, 2))
        del raw
        with PipelineManager() as manager:
            batches = iter(manager.add("data", partial(small_clips, size)))
            rates["managed"].append(frames_per_second(batches, lambda batch: 8 * 16, 2))
    return {**rates, "ratio": round(sum(rates["managed"]) / sum(rates["raw"]), 3)}


@pipeline_def(batch_size=2, num_threads=2, device_id=0)
def short_clips():
    return fn.readers.video(
        device="gpu",
        filenames=[str(video("256p"))],
        sequence_length=4,
        file_list_include_preceding_frame=False,
    )


def overhead():
    """The median cycle of build, one batch and teardown, among two million objects."""
    objects = [[number] for number in range(2_000_000)]
    manager = PipelineManager()
    loader = manager.add("data", short_clips)

    def by_hand():
        pipeline = short_clips()
        torch.as_tensor(pipeline.run()[0].as_tensor(), device="cuda").clone()
        del pipeline
        torch.cuda.synchronize()
        backend.ReleaseUnusedMemory()
        torch.cuda.empty_cache()

    def managed():
        loader.reset()
        loader.run()
        loader.teardown()

    times = {by_hand: [], managed: []}
    for _ in range(11):
        for cycle, taken in times.items():
            started = time.perf_counter()
            cycle()
            taken.append(1000 * (time.perf_counter() - started))
    raw, ours = map(statistics.median, times.values())
    return {"objects": len(objects), "raw ms": round(raw, 1), "ms more": round(ours - raw, 1)}


def switches():
    manager = PipelineManager()
    loaders = [manager.add(name, short_clips) for name in ("train", "val")]
    used = []
    for number in range(104):
        loaders[number % 2].reset()
        loaders[number % 2].run()
        if number in (3, 103):
            manager.teardown()
            used.append(gpu_mib())
    return {"MiB of growth over 100 switches": used[1] - used[0]}


CASES = {
    "situation 1, raw": partial(raw_left, ClipPipeline),
    **{
        f"situation 1, {variant}": partial(managed_left, variant)
        for variant in ("managed", "collector off", "batch kept", "exception")
    },
    "alternating": alternate,
    "situation 2, raw": partial(raw_left, many_crops),
    "situation 2, managed": peek,
    "throughput": partial(throughput, "256p"),
    "overhead": overhead,
    "100 switches": switches,
}

if __name__ == "__main__":
    main(CASES)
