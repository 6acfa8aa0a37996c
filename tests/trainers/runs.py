"""Small training runs that note what they see.

Their model is sensitive to every pixel, and has momentum, so equal weights mean equal runs.
"""

from itertools import chain

import torch
from torch import nn

import dali_lifecycle as dl

from ..clips import ids
from ..support import plain

TRAIN, VAL, BATCH = 14, 10, 4


class Stopped(Exception):
    pass


class OneAtATime(dl.Callback):
    def __init__(self, manager):
        self.manager = manager
        manager.callbacks.append(self)

    def on_build(self, loader):
        assert self.manager.live == [loader.name]


def new_manager(videos, budget=None):
    """Four training batches an epoch, and three of validation."""
    manager = dl.PipelineManager(seed=3, memory_budget=budget)
    rows = [(path, number % 2) for number, path in enumerate(videos)]
    settings = {"frames": 2, "batch_size": BATCH, "resize": 32, "dtype": torch.float32}
    manager.add("train", dl.VideoSource(rows[:TRAIN], shuffle=True, **settings))
    manager.add("val", dl.VideoSource(rows[:VAL], **settings))
    manager.add("other", dl.VideoSource(rows[TRAIN : TRAIN + 5], **settings))
    if budget is None:
        OneAtATime(manager)
    return manager


class Model(nn.Module):
    def __init__(self, stop_after=None):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(2 * 3 * 32 * 43, 2)
        self.trained, self.evaluated = [], []
        self.stop_after = stop_after

    def forward(self, pixel_values, labels):
        if self.training and len(self.trained) == self.stop_after:
            raise Stopped
        (self.trained if self.training else self.evaluated).append(
            ids({"video": 255 * pixel_values})
        )
        logits = self.linear(pixel_values.flatten(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def optimiser(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.9)

    def weights(self):
        return plain(dict(self.state_dict()))


def passes(batches, length):
    """The ids of each pass of `length` batches."""
    return [list(chain(*batches[at : at + length])) for at in range(0, len(batches), length)]


def assert_exact_epochs(batches, count):
    epochs = passes(batches, 4)
    assert [sorted(epoch) for epoch in epochs] == [list(range(TRAIN))] * count
    assert len(set(map(tuple, epochs))) == count
