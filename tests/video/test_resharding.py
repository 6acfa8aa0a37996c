"""States that go on under another batch size or number of ranks."""

import json
import random
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import dali_lifecycle as dl
from dali_lifecycle._core.epochs import Cursor
from dali_lifecycle._core.seeds import derive
from dali_lifecycle.video.planning.epoch import EpochOrder
from dali_lifecycle.video.planning.shuffle import uniform

from ..clips import ids
from ..factories import reading, sharded
from .test_clip_source import placed


@contextmanager
def as_rank(rank, ranks):
    """One process plays each rank in turn, since loaders never talk to one another."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def source(count, batch_size, **settings):
    def sample(item, rng):
        return {"item": item, "draw": rng.integers(2**40)}

    return dl.ClipSource(range(count), sample, batch_size=batch_size, shuffle=True, **settings)


def valid(batches, keys=("item", "draw")):
    return [
        sample
        for batch in batches
        for sample in zip(*(batch[key][batch["valid"]].tolist() for key in keys), strict=True)
    ]


def job(clips, ranks, state, steps, **settings):
    """The batches of all ranks, and rank 0's state. No `steps` means the rest of the epoch."""
    batches, states = [], []
    for rank in range(ranks):
        with as_rank(rank, ranks), dl.PipelineManager("cpu", seed=7) as manager:
            loader = manager.add("train", clips, **settings)
            if state:
                loader.load_state_dict(state)
            own = iter(loader)
            if steps is not None:  # Rank 0 has the shortest epoch, and the others keep in step.
                steps = min(steps, len(loader) - loader.position)
            batches += islice(own, steps)
            states.append(json.loads(json.dumps(loader.state_dict())))
    return batches, states[0]


@pytest.mark.parametrize("seed", range(40))
def test_no_sample_is_lost_or_repeated(seed):
    rng = random.Random(seed)
    count = rng.randint(5, 40)
    weights = rng.choice([None, [rng.randint(1, 3) for _ in range(count)]])
    settings = {"drop_last": rng.random() < 0.3, "pad_shards": rng.random() < 0.6}
    seen, state, tail = [], None, 0
    for steps in (rng.randint(1, 3), rng.randint(0, 2), rng.randint(0, 2), None):
        ranks, batch_size = rng.randint(1, 3), rng.randint(1, 5)
        clips = source(count, batch_size, weights=weights)
        batches, state = job(clips, ranks, state, steps, **settings)
        seen += valid(batches)
        if settings["drop_last"]:
            assert all(len(batch["item"]) == batch_size for batch in batches)
            tail = max(tail, count % (batch_size * ranks))
        elif ranks == 1:
            assert all(batch["valid"].all() for batch in batches)
    whole = valid(job(source(count, count, weights=weights), 1, None, None)[0])
    assert state["epoch"] == 0 and len(set(seen)) == len(seen) and set(seen) <= set(whole)
    # An epoch that drop_last has ended stays ended, so its tail may be that of any of the jobs.
    assert set(whole[: count - tail]) <= set(seen)


@pytest.mark.parametrize("seed", range(20))
def test_epochs_of_a_chosen_size_keep_to_their_walk(seed):
    rng = random.Random(seed)
    settings = {"epoch_size": rng.randint(5, 12), "drop_last": rng.random() < 0.4}
    seen, state = [], None
    for _ in range(6):
        clips, steps = source(23, rng.randint(1, 5)), rng.choice([0, 1, 2, 99, None, None])
        batches, state = job(clips, rng.randint(1, 3), state, steps, **settings)
        seen += valid(batches, ["item"])
    walk = job(source(23, 500), 1, None, None, epoch_size=500)[0]
    assert seen and Counter(seen) == Counter(valid(walk, ["item"])[: len(seen)])


@pytest.mark.parametrize("weights", [None, range(1, 31)])
def test_two_ranks_of_two_become_one_of_four_with_the_same_epochs(weights):
    whole = valid(job(source(30, 4, weights=weights), 1, None, None, epoch_size=16)[0])
    first, state = job(source(30, 2, weights=weights), 2, None, 1, epoch_size=8)
    rest, _ = job(source(30, 4, weights=weights), 1, state, None, epoch_size=16)
    assert valid(first + rest) == whole


@pytest.mark.parametrize("drop_last", [False, True])
def test_buckets_keep_to_their_walks_from_an_epochs_end(drop_last):
    seen, state = [], None
    for ranks, sizes in [(2, {0: 4, 1: 3}), (2, {0: 4, 1: 2}), (3, 3), (1, {0: 2, 1: 5}), (1, 4)]:
        clips = source(400, sizes, bucket=lambda item: item % 2)
        batches, state = job(clips, ranks, state, None, epoch_size=14, drop_last=drop_last)
        seen += [item for (item,) in valid(batches, ["item"])]
    walk = valid(job(clips, 1, None, None, epoch_size=200)[0], ["item"])
    for key in (0, 1):
        own = {item for item in seen if item % 2 == key}
        assert own == set([item for (item,) in walk if item % 2 == key][: len(own)])
    assert state["epoch"] == 4 and len(set(seen)) == len(seen)


def test_a_live_loader_takes_the_state_of_another_batch_size(manager, videos):
    small, large = (
        manager.add(f"of {size}", dl.VideoSource(videos[:9], frames=1, batch_size=size))
        for size in (2, 5)
    )
    small.run()
    large.build()
    large.peek_sample()
    large.load_state_dict(small.state_dict())
    assert [ids(batch) for batch in large] == [[2, 3, 4], [5, 6, 7, 8]]


def test_the_stored_state_of_a_shifted_walk_goes_on(manager):
    sample = json.loads((Path(__file__).parents[1] / "samples/state-v4.json").read_text())
    batches, _ = job(source(23, 4), 1, sample["shifted walk"], None, epoch_size=10)
    assert [item for (item,) in valid(batches, ["item"])] == sample["rest of the shifted epoch"]


@pytest.mark.parametrize("kind", ["factory", "buckets"])
def test_what_refuses_in_mid_epoch_loads_at_an_epochs_end(manager, arrays, kind):
    def add(name, batch_size):
        if kind == "factory":
            return manager.add(name, partial(reading, arrays, batch_size=batch_size))
        return manager.add(name, source(10, batch_size, bucket=lambda item: item % 2))

    saved, other = add("saved", 4), add("other", 2)
    saved.set_epoch(2)
    top, middle, *_, last = [saved.state_dict(), *(saved.state_dict() for _ in saved)]
    with pytest.raises(dl.StateError, match=r"batch size.*set_epoch\(2\)"):
        other.load_state_dict(middle)
    for state, epoch in [(top, 2), (last, 3), (saved.state_dict(), 3)]:
        for ranks in (1, 2):
            other.load_state_dict({**state, "ranks": ranks})
            batches = list(other) or list(other)
            assert (other.epoch, len(batches)) == (epoch, len(other))
        with pytest.raises(dl.StateError, match=rf"seed.*set_epoch\({epoch}\)"):
            other.load_state_dict({**state, "seed": 9})


def test_a_finished_epoch_stays_finished_when_the_ranks_start_later(manager, arrays):
    saved, other = (manager.add(name, partial(sharded, arrays)) for name in ("saved", "other"))
    list(saved)
    other.load_state_dict({**saved.state_dict(), "ranks": 2})
    other.set_epoch(0)
    with as_rank(0, 2):
        assert list(other) == []


@pytest.mark.parametrize("seed", range(12))
def test_buckets_take_the_turns_that_sorting_a_whole_epoch_gives(seed):
    rng = np.random.default_rng(seed)
    members, sizes = rng.integers(1, 1500, 5), rng.integers(1, 4, 5)
    buckets = np.repeat(np.arange(5), members)
    order = EpochOrder(len(buckets), sizes.tolist(), True, buckets=buckets)
    at = placed(0, 1, drop_last=bool(seed % 2))
    slots = -(-members // sizes)
    counts = members // sizes if at.drop_last else slots
    keys = np.repeat(np.arange(5), counts)
    steps = np.concatenate([np.arange(count) for count in counts])
    times = (steps + uniform(derive("buckets", at.seed, 1), keys << 32 | steps)) / slots[keys]
    expected = keys[times.argsort(kind="stable")].tolist()
    for first in (0, int(rng.integers(len(expected))), len(expected) - 1):
        turns = [buckets[batch[0].item] for batch in order.batches(at, Cursor(1, first))]
        assert turns == expected[first:]


def test_a_start_with_buckets_does_not_grow_with_the_epoch_size(manager):
    loader = manager.add("train", source(9, 1, bucket=lambda item: item % 3), epoch_size=10**8)
    loader.run()
    loader.teardown()
    tracemalloc.start()
    try:
        for position in (0, 10**8 - 1):
            loader.load_state_dict({**loader.state_dict(), "position": position})
            assert len(loader.run()["item"]) == 1
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
