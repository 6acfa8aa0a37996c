"""A DALI script that knows nothing of dali-lifecycle. unedited.py runs it with and without `run`.

It reads each case's files from its input as JSON, and prints a line of JSON for each case.
"""

import json
import multiprocessing
import os
import sys
import threading
import time

import torch
from nvidia.dali import Pipeline, fn, ops, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

DEVICE, DEVICE_ID = ("gpu", 0) if torch.cuda.is_available() else ("cpu", None)


class Clips(Pipeline):
    def __init__(self, files, shuffle, frames=25):
        super().__init__(8, 2, DEVICE_ID, seed=16, exec_async=False, exec_pipelined=False)
        self.reader = ops.VideoReader(
            device=DEVICE, filenames=files, sequence_length=frames, random_shuffle=shuffle,
            initial_fill=16, dtype=types.FLOAT, file_list_include_preceding_frame=False,
        )  # fmt: skip

    def define_graph(self):
        return self.reader(name="Reader")


@pipeline_def(batch_size=8, num_threads=4, device_id=DEVICE_ID, seed=16)
def resized(files):
    video = fn.experimental.readers.video(
        device=DEVICE, filenames=files, sequence_length=16, stride=4, random_shuffle=True,
        name="Reader",
    )  # fmt: skip
    return fn.crop(fn.resize(video, resize_shorter=256), crop=(224, 224))


def iterator(pipeline):
    return DALIGenericIterator(pipeline, ["video"], reader_name="Reader", auto_reset=True)


def now():
    if DEVICE == "gpu":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def used_mib():
    free, total = torch.cuda.mem_get_info(0) if DEVICE == "gpu" else (0, 0)
    return (total - free) / 2**20


def alternating(files):
    """Two epochs of training and validation in turn, on 8 x 25 float frames."""
    loaders = [iterator(Clips(files, True)), iterator(Clips(files[:2], False))]
    started = now()
    clips = sum(len(batch["video"]) for loader in loaders * 2 for (batch,) in loader)
    return {"clips/s": round(clips / (now() - started), 1)}


def shuffled(files):
    started = now()
    loader = iterator(resized(files))
    batches = (batch for _ in range(sys.maxsize) for (batch,) in loader)
    next(batches)
    first = now() - started
    for seconds, least in ((1, 8), (2, 24)):
        started, cpu, clips = now(), time.process_time(), 0
        while time.perf_counter() - started < seconds or clips < least:
            clips += len(next(batches)["video"])
    spent = now() - started
    return {
        "clips/s": round(clips / spent, 1),
        "seconds to the first batch": round(first, 1),
        "cores busy": round((time.process_time() - cpu) / spent, 1),
    }


def measure(name, files, small):
    """The peak is the card's, counted from after a first short use, which loads code that stays."""

    def watch():
        while True:
            used.append(used_mib())
            time.sleep(0.01)

    case = alternating if name == "situation 1" else shuffled
    if case is alternating:
        next(iterator(Clips(small, False, frames=2)))
    now()
    used = [used_mib()]
    threading.Thread(target=watch, daemon=True).start()
    found = case(files) | {"peak MiB": round(max(used) - used[0])}
    print(json.dumps({name: found}), flush=True)
    os._exit(0)  # Readers are still decoding.


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    small = cases.pop("small")
    for name, files in cases.items():
        process = multiprocessing.get_context("fork").Process(
            target=measure, args=(name, files, small)
        )
        process.start()
        process.join(35)
        process.kill()
        process.join()
