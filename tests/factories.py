"""Factories of the kinds that users have, over the ten `arrays`.

Each gives the sample, whose values are its number, and a random draw.
"""

import time
from functools import partial

import numpy as np
from nvidia.dali import Pipeline, fn, ops, pipeline_def

from . import clips

SIZE, BATCH = 10, 4
READER_SETTINGS = """name files random_shuffle initial_fill pad_last_batch shuffle_after_epoch
    shard_id num_shards""".split()

small = pipeline_def(batch_size=BATCH, num_threads=2, device_id=None)


def reading(folder, draw_seed=None, **settings):
    """The settings are the reader's and the pipeline's."""
    reader = {key: settings.pop(key) for key in READER_SETTINGS if key in settings}

    @small
    def graph():
        return fn.readers.numpy(file_root=str(folder), **reader), fn.random.uniform(seed=draw_seed)

    return graph(**settings)


def shuffled(folder, **settings):
    return partial(reading, folder, random_shuffle=True, initial_fill=SIZE, **settings)


def sharded(folder, context, **settings):
    return reading(
        folder, shard_id=context.shard_id, num_shards=context.num_shards, seed=context.seed,
        shuffle_after_epoch=True, **settings,
    )  # fmt: skip


class ClassStyle(Pipeline):
    def __init__(self, folder):
        super().__init__(BATCH, 2, None, seed=16, exec_async=False, exec_pipelined=False)
        self.reader = ops.readers.Numpy(file_root=str(folder), random_shuffle=True, seed=16)
        self.draw = ops.random.Uniform(seed=16)

    def define_graph(self):
        return self.reader(name="Reader"), self.draw()


class FedByHand(Pipeline):
    def __init__(self):
        super().__init__(BATCH, 2, None)
        self.fed = 0

    def define_graph(self):
        self.input = fn.external_source()
        return self.input, fn.random.uniform()

    def iter_setup(self):
        self.feed_input(self.input, [_sample((self.fed + n) % SIZE) for n in range(BATCH)])
        self.fed += BATCH


@small
def external(callback, batch=True, batch_info=False, parallel=False):
    sample = fn.external_source(callback, batch=batch, batch_info=batch_info, parallel=parallel)
    return sample, fn.random.uniform(sample, range=(0, 1))


@pipeline_def(batch_size=BATCH, num_threads=2, device_id=None, enable_conditionals=True)
def conditional(folder):
    sample = fn.readers.numpy(file_root=str(folder), random_shuffle=True)
    draw = fn.random.uniform()
    if fn.random.coin_flip():
        draw = draw + 10
    return sample, draw


@small
def with_python_function(folder):
    sample = fn.readers.numpy(file_root=str(folder), random_shuffle=True)
    return fn.python_function(sample, function=np.copy), fn.random.uniform()


def _sample(number):
    return np.full(3, number, np.int32)


def _order(epoch):
    return np.random.default_rng(epoch).permutation(SIZE)


def by_sample(info):
    if info.idx_in_epoch >= SIZE:
        raise StopIteration
    return _sample(_order(info.epoch_idx)[info.idx_in_epoch])


def by_batch(info):
    return [_sample(n) for n in _order(info.epoch_idx)[info.iteration * BATCH :][:BATCH]]


def generated():
    for first in range(0, SIZE, BATCH):
        yield [_sample(number) for number in range(first, min(SIZE, first + BATCH))]


def parallel(start_method="spawn"):
    return external(
        by_sample, batch=False, parallel=True, py_num_workers=1, py_start_method=start_method
    )


class Tutorial:
    """An iterator that shuffles itself in `__iter__`, as in DALI's tutorial."""

    def __init__(self, random):
        self.random = random

    def __iter__(self):
        self.left = list(self.random.permutation(SIZE))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        batch, self.left = self.left[:BATCH], self.left[BATCH:]
        return [_sample(number) for number in batch]


def _indexed(random):
    order = random.permutation(SIZE)
    return external(lambda info: _sample(order[info.idx_in_epoch % SIZE]), batch=False)


SHUFFLING = {
    "iterator": lambda random: external(Tutorial(random)),
    "arrays": lambda random: external(np.stack(batch) for batch in Tutorial(random)),
    "indexed": _indexed,
}
"""Pipelines whose Python source takes its order from a generator."""


def short_videos(folder):
    return [clips.write(folder / f"{n}.webm", n, 2, codec="libvpx-vp9") for n in range(6)]


@pipeline_def(batch_size=2, num_threads=2, device_id=None, seed=1)
def decoding(files):
    """DALI has no checkpoint for this decoder."""
    data, number = fn.readers.file(files=files, random_shuffle=True, name="Reader")
    return number, fn.decoders.video(data)


SERIALISABLE = [
    "pad_last_batch", "shuffle_after_epoch", "written seeds", "class style", "static executor",
    "separated queues", "conditionals",
]  # fmt: skip


def kinds(folder):
    """By name: a factory, the arguments that `add` needs for it, and whether it shuffles."""
    sized = {"epoch_size": SIZE}
    return {
        "in order": (partial(reading, folder), {}, False),
        "named reader": (partial(reading, folder, name="Reader"), {}, False),
        "random_shuffle": (shuffled(folder), {}, True),
        "pad_last_batch": (shuffled(folder, pad_last_batch=True), {}, True),
        "shuffle_after_epoch": (partial(reading, folder, shuffle_after_epoch=True), {}, True),
        "written seeds": (shuffled(folder, seed=3, draw_seed=4), {}, True),
        "context": (partial(sharded, folder), {}, True),
        "class style": (partial(ClassStyle, folder), {}, True),
        "static executor": (shuffled(folder, exec_dynamic=False), {}, True),
        "dynamic executor": (shuffled(folder, exec_dynamic=True), {}, True),
        "pipelined only": (shuffled(folder, exec_async=False), {}, True),
        "deep queue": (shuffled(folder, prefetch_queue_depth=5), {}, True),
        "separated queues": (
            shuffled(folder, prefetch_queue_depth={"cpu_size": 3, "gpu_size": 2}), {}, True,
        ),
        "conditionals": (partial(conditional, folder), {}, True),
        "python_function": (partial(with_python_function, folder), {}, True),
        "per-sample source": (partial(external, by_sample, batch=False), sized, True),
        "per-batch source": (partial(external, by_batch, batch_info=True), sized, True),
        "generator": (partial(external, generated), sized, False),
        "iter_setup": (FedByHand, sized, False),
    }  # fmt: skip


def numbers(batches):
    return [number for batch in batches for number in batch[0][:, 0].tolist()]


def seeded_by_a_clock(folder, clock):
    """New seeds in every build. The generator leaves the pipeline without checkpoints."""

    def zeros():
        while True:
            yield np.zeros(1)

    @small
    def graph():
        shuffle = {"random_shuffle": True, "seed": next(clock), "name": "Reader"}
        sample = fn.readers.numpy(file_root=str(folder), **shuffle)
        return sample, fn.random.uniform() + fn.external_source(zeros, batch=False)

    return graph(seed=next(clock))


def seem_slow(monkeypatch, method, seconds):
    """Put the clock forward at each call of that method of DALI's pipelines."""
    clock, original, calls = time.perf_counter, getattr(Pipeline, method), []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + seconds * len(calls))
    monkeypatch.setattr(Pipeline, method, lambda *given: calls.append(1) or original(*given))
