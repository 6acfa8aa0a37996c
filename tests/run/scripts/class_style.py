"""Training and validation in turn, in DALI's oldest style: DEVICE VIDEO VIDEO VIDEO."""

import json
import sys

import nvidia.dali.ops as ops
import nvidia.dali.types as types
from nvidia.dali.pipeline import Pipeline
from nvidia.dali.plugin import pytorch

device, *files = sys.argv[1:]


class Clips(Pipeline):
    def __init__(self, files, shuffle):
        device_id = 0 if device == "gpu" else None
        super().__init__(3, 2, device_id, seed=16, exec_async=False, exec_pipelined=False)
        self.reader = ops.VideoReader(
            device=device, filenames=files, labels=[], sequence_length=4, random_shuffle=shuffle,
            initial_fill=16, dtype=types.FLOAT,
        )  # fmt: skip

    def define_graph(self):
        return self.reader(name="Reader")


loaders = []
for pipeline in (Clips(files[:2], True), Clips(files[2:], False)):
    pipeline.build()
    size = pipeline.epoch_size("Reader")
    loaders.append(pytorch.DALIGenericIterator(pipeline, ["video", "label"], size))
epochs = []
for loader in loaders * 2:
    epochs.append(sorted(int(label) for (batch,) in loader for label in batch["label"]))
    loader.reset()
print(json.dumps(epochs))
