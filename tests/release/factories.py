"""Factories of both styles, and their batches as plain data.

Saved states hold DALI checkpoints of these graphs, so their operators must stay as they are.
"""

from functools import partial

import numpy as np
import nvidia.dali
import torch
from nvidia.dali import Pipeline, fn, ops, pipeline_def, types

import dali_lifecycle as dl

from . import video_reader

DALI = tuple(map(int, nvidia.dali.__version__.split(".")[:2]))
SEED = 7
SIZE, BATCH = 19, 3
DRAW = {"range": (0, 10**6), "dtype": types.INT32}

small = pipeline_def(batch_size=BATCH, num_threads=1, device_id=None)


def write_arrays(folder):
    for number in range(SIZE):
        np.save(folder / f"{number:02}.npy", np.array([number], np.int32))
    return folder


@small
def reading(folder, draw_seed=None, reader=()):
    sample = fn.readers.numpy(file_root=str(folder), **dict(reader))
    return sample, fn.random.uniform(seed=draw_seed, **DRAW)


def sharded(folder, context, draw_seed=None, pipeline_seed=None, **reader):
    shard = {"shard_id": context.shard_id, "num_shards": context.num_shards}
    return reading(folder, draw_seed, {**shard, **reader}, seed=pipeline_seed)


class ClassStyle(Pipeline):
    def __init__(self, folder, **shard):
        super().__init__(BATCH, 1, None, seed=16, exec_async=False, exec_pipelined=False)
        self.reader = ops.readers.Numpy(
            file_root=str(folder), random_shuffle=True, initial_fill=5, seed=16, **shard
        )
        self.draw = ops.random.Uniform(seed=16, **DRAW)

    def define_graph(self):
        return self.reader(name="Reader"), self.draw()


class ShardedClassStyle(ClassStyle):
    def __init__(self, folder, context):
        super().__init__(folder, shard_id=context.shard_id, num_shards=context.num_shards)


@small
def external(source):
    sample = fn.external_source(source, batch=False)
    return sample, fn.random.uniform(**DRAW)


def showing_the_context(context):
    known = [context.seed, context.shard_id, context.num_shards]
    return external(lambda info: np.array([*known, info.epoch_idx, info.idx_in_epoch]))


def generating(context):
    return external(np.array([100 * context.shard_id + number]) for number in range(SIZE))


def with_draws(batch, generator):
    return (*batch, torch.randint(10**6, (len(batch[0]),), generator=generator))


def with_a_draw(sample):
    return torch.cat([sample.cpu(), torch.randint(10**6, (1,))])


def cases(folder):
    """By name: a factory, and the arguments of `add`."""
    shuffled = {"random_shuffle": True, "initial_fill": 5}
    function = partial(sharded, folder, **shuffled)
    return {
        "function without a context": (partial(reading, folder, reader=shuffled), {}),
        "class without a context": (partial(ClassStyle, folder), {}),
        "function": (function, {}),
        "class": (partial(ShardedClassStyle, folder), {"outputs": ["sample", "draw"]}),
        "in order": (partial(sharded, folder), {}),
        "shuffle_after_epoch": (partial(sharded, folder, shuffle_after_epoch=True), {}),
        "written seeds": (
            partial(sharded, folder, draw_seed=4, pipeline_seed=5, seed=6, **shuffled), {},
        ),
        "drop_last": (function, {"drop_last": True}),
        "unpadded shards": (function, {"pad_shards": False}),
        "transform": (function, {"transform": with_draws}),
        "external_source": (showing_the_context, {"epoch_size": 7}),
        "generator": (generating, {"epoch_size": 7}),
    }  # fmt: skip


def cases_since_0_2(folder):
    """Likewise, but a pipeline may stand in the factory's place."""
    function, _ = cases(folder)["function"]
    shuffled = {"random_shuffle": True, "initial_fill": 5}
    return {
        "pipeline without a context": (reading(folder, reader=shuffled), {}),
        "seeded pipeline without a context": (reading(folder, reader=shuffled, seed=5), {}),
        "function with its own seed": (function, {"seed": 21}),
        "per_clip by position": (function, {"transform": dl.per_clip(with_a_draw, key=0)}),
    }


def cases_since_0_3(folder):
    return {"video reader": (video_reader.factory, {})}


CASES = {"0.1.0": cases, "0.2.0": cases_since_0_2, "0.3.0": cases_since_0_3}
NAMES = {release: list(listed(None)) for release, listed in CASES.items()}
SHARDED = {
    release: [name for name in names if "without a context" not in name]
    for release, names in NAMES.items()
}


def is_comparable(name):
    """The samples are of DALI 2.4. From one seed, 2.1 makes another shuffle_after_epoch order."""
    return name != "shuffle_after_epoch" or DALI >= (2, 4)


def add(manager, name, folder):
    (release,) = (release for release, names in NAMES.items() if name in names)
    factory, options = CASES[release](folder)[name]
    return manager.add(name, factory, **options)


def describe(batch):
    if isinstance(batch, dict):
        return {key: output.flatten().tolist() for key, output in batch.items()}
    assert isinstance(batch, tuple)
    return [output.flatten().tolist() for output in batch]


def one_pass(loader):
    return [describe(batch) for batch in loader]


def epochs(name, folder):
    """This rank's batches of two epochs."""
    with dl.PipelineManager("cpu", seed=SEED) as manager:
        loader = add(manager, name, folder)
        return {f"epoch {n}": one_pass(loader) for n in range(2)}
