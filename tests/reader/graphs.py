"""Pipelines with our reader, on the GPU where there is one."""

import numpy as np
import torch
from nvidia.dali import Pipeline

from dali_lifecycle import fn

from .. import clips

DEVICE, DEVICE_ID = ("gpu", 0) if torch.cuda.is_available() else ("cpu", None)
EXECUTORS = {
    "default": {},
    "synchronous": {"exec_async": False, "exec_pipelined": False},
    "pipelined": {"exec_async": False, "prefetch_queue_depth": 1},
    "asynchronous": {"exec_dynamic": False, "prefetch_queue_depth": 3},
    "separated": {"prefetch_queue_depth": {"cpu_size": 3, "gpu_size": 2}},
}


def reading(files, batch_size=4, settings=(), reader=fn.readers.video, **arguments):
    """Frames, labels and first frames, of sequences of four. `files` may be None."""
    source = {} if files is None else {"filenames": files, "labels": []}
    defaults = {"sequence_length": 4, "name": "Reader", "enable_frame_num": True, **source}
    with Pipeline(batch_size, 1, DEVICE_ID, **dict(settings)) as pipeline:
        pipeline.set_outputs(*reader(**{"device": DEVICE} | defaults | arguments))
    return pipeline


def arrays(output):
    return [np.array(sample) for sample in output.as_cpu()]


def stamps(frames):
    """The (video, frame) of each frame of a sequence."""
    return clips.stamps(torch.as_tensor(frames).permute(0, 3, 1, 2))


def checked(frames, labels, starts):
    """Each sequence's (video, first frame), once its pictures are seen to be those."""
    found = [(int(label[0]), int(start[0])) for label, start in zip(labels, starts, strict=True)]
    expected = [[(video, start + n) for n in range(4)] for video, start in found]
    assert list(map(stamps, frames)) == expected
    return found


def run(pipeline, batches):
    return [each for _ in range(batches) for each in checked(*map(arrays, pipeline.run()[:3]))]


def every_sequence(count):
    """Of that many videos of 12 frames."""
    return [(video, start) for video in range(count) for start in (0, 4, 8)]
