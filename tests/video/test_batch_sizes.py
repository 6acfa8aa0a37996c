"""Batch sizes by bucket, and epochs of a chosen size."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dali_lifecycle as dl
from dali_lifecycle._core.epochs import Cursor
from dali_lifecycle.video.planning.epoch import EpochOrder

from ..support import plain
from .test_clip_source import BUCKETS, placed, state_at

SIZES = st.lists(st.integers(1, 6), min_size=4, max_size=4)
RANKS = st.integers(1, 4)


def numbers(count, **settings):
    return dl.ClipSource(range(count), lambda item, rng: {"item": item}, **settings)


def items(loader):
    return [batch["item"].tolist() for batch in loader]


@given(BUCKETS, SIZES, RANKS, st.booleans(), st.booleans())
def test_ranks_take_the_same_steps_with_each_buckets_size(buckets, sizes, ranks, shuffle, drop):
    order = EpochOrder(len(buckets), sizes[: buckets.max() + 1], shuffle, buckets=buckets)
    seen, steps = [], set()
    for at in (placed(rank, ranks, drop_last=drop) for rank in range(ranks)):
        batches, size = list(order.batches(at, Cursor(1))), order.epoch_size(at)
        assert (len(batches), sum(map(len, batches))) == (size.batches, size.samples)
        keys = [buckets[batch[0].item] for batch in batches]
        short = Counter(k for k, batch in zip(keys, batches, strict=True) if len(batch) != sizes[k])
        assert all(len(batch) <= sizes[key] for key, batch in zip(keys, batches, strict=True))
        assert max(short.values(), default=0) <= (not drop)
        seen += [draw.item for batch in batches for draw in batch if draw.valid]
        steps.add(tuple(keys))
    assert len(steps) == 1 and len(set(seen)) == len(seen) and (drop or len(seen) == len(buckets))


@given(BUCKETS, SIZES, RANKS, RANKS, st.integers(0, 9))
def test_they_resume_on_another_number_of_ranks(buckets, sizes, before, after, position):
    order = EpochOrder(len(buckets), sizes[: buckets.max() + 1], True, buckets=buckets)
    position = min(position, order.epoch_size(placed(0, before)).batches)
    batches = []
    for rank in range(before):
        batches += list(order.batches(placed(rank, before), Cursor()))[:position]
    for at in (placed(rank, after) for rank in range(after)):
        batches += order.batches(at, order.reshard(at, state_at(order, position, before)))
    seen = [draw.item for batch in batches for draw in batch if draw.valid]
    assert sorted(seen) == list(range(len(buckets)))


@pytest.mark.parametrize("batch_size", [{0: 4, 1: 2, 2: 9}, lambda key: 4 - 2 * key])
def test_a_dict_or_a_function_gives_the_sizes(manager, batch_size):
    loader = manager.add("data", numbers(11, batch_size=batch_size, bucket=lambda item: item % 2))
    assert items(loader) == [[0, 2, 4, 6], [1, 3], [5, 7], [8, 10], [9]]
    assert (len(loader), loader.num_samples, loader.batch_size) == (5, 11, 4)


def test_a_state_is_refused_after_the_sizes_change(manager):
    def add(name, batch_size):
        return manager.add(name, numbers(20, batch_size=batch_size, bucket=lambda item: item % 2))

    saved = add("saved", {0: 4, 1: 2})
    saved.run()
    for name, batch_size in (("other", {0: 4, 1: 3}), ("one", 4)):
        with pytest.raises(dl.StateError, match="has changed"):
            add(name, batch_size).load_state_dict(saved.state_dict())


# A sample counts as at least one pixel of "rgb24", which adds 3 bytes to each of the other format.
@pytest.mark.parametrize(
    ("format", "nbytes"), [("rgb24", 2 * 12 * 3 * 32 * 32), ("rgb48", 2 * (12 * 6 * 32 * 32 + 3))]
)
def test_the_estimate_is_of_the_heaviest_bucket_however_rare(manager, videos, format, nbytes):
    def sample(long, rng):
        return {"video": dl.Clip(video, range(12 if long else 1), size=32, format=format)}

    video, rare = dl.VideoSet(videos)[0], [False] * 5000 + [True] * 2
    clips = dl.ClipSource(rare, sample, batch_size={False: 16, True: 2}, bucket=bool)
    assert manager.add("data", clips).estimate().batch == nbytes


def test_augment_takes_the_largest_batch_though_it_is_not_the_heaviest(videos):
    def sample(video, rng):
        return {"video": dl.Clip(video, range(12 if video.row < 2 else 1), size=32)}

    clips = dl.ClipSource(
        dl.VideoSet(videos[:8]), sample, batch_size={True: 1, False: 6},
        bucket=lambda video: video.row < 2, augment=lambda clips: clips,
    )  # fmt: skip
    with dl.PipelineManager(memory_budget="100MiB") as manager:
        shapes = [batch["video"].shape[:2] for batch in manager.add("data", clips)]
    assert shapes == [(1, 12), (1, 12), (6, 1)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": {0: 2}}, "Pass bucket="),
        ({"batch_size": {"0": 2}, "bucket": str}, "no batch_size for the bucket '1' of item 1"),
        ({"batch_size": lambda key: 2 - key, "bucket": int}, "bucket 2 of item 2 .* not 0"),
        ({"batch_size": lambda key: 8 / 2, "bucket": int}, "whole number .* not 4.0"),
    ],
)
def test_wrong_sizes_are_refused(settings, message):
    with pytest.raises(dl.ConfigurationError, match=message):
        numbers(3, **settings)


@given(BUCKETS, st.integers(4, 24), st.integers(1, 5), RANKS, st.booleans(), st.booleans())
@settings(max_examples=50)
def test_epochs_walk_through_each_bucket(buckets, count, batch_size, ranks, shuffle, drop):
    order = EpochOrder(len(buckets), batch_size, shuffle, buckets=buckets).with_epoch_size(count)
    if drop:
        shares = Counter(buckets[d.item] for b in order.batches(placed(0, 1), Cursor()) for d in b)
        # One of several buckets that would never come is refused, which the next test checks.
        drop = len(shares) == 1 or min(shares.values()) >= batch_size
    walk = []
    for epoch in range(4):
        draws = []
        for at in (placed(rank, ranks, drop_last=drop) for rank in range(ranks)):
            batches, size = list(order.batches(at, Cursor(epoch))), order.epoch_size(at)
            assert (len(batches), sum(map(len, batches))) == (size.batches, size.samples)
            assert size == order.epoch_size(placed(0, ranks, drop_last=drop))
            assert size.samples == count or drop
            assert list(order.batches(at, Cursor(epoch, min(2, len(batches))))) == batches[2:]
            draws += [draw for batch in batches for draw in batch]
        assert all(draw.valid for draw in draws) and len({d.place for d in draws}) == len(draws)
        walk += [draw.item for draw in sorted(draws)]
    for key, members in enumerate(np.bincount(buckets)):
        own = [item for item in walk if buckets[item] == key]
        laps = [own[start : start + members] for start in range(0, len(own), members)]
        assert all(len(set(lap)) == len(lap) for lap in laps)


def test_a_bucket_that_would_never_come_is_refused(manager):
    clips = numbers(1000, batch_size=8, bucket=lambda item: item >= 950)
    with pytest.raises(dl.ConfigurationError, match="5 samples for the bucket of item 950"):
        len(manager.add("short", clips, epoch_size=100, drop_last=True))
    assert len(manager.add("long", clips, epoch_size=160, drop_last=True)) == 20


def test_short_epochs_join_into_the_usual_ones(manager):
    clips = numbers(10, batch_size=2, shuffle=True)
    usual, short = manager.add("usual", clips), manager.add("short", clips, epoch_size=4)
    assert (len(short), short.num_samples) == (2, 4)
    assert [batch for _ in range(5) for batch in items(short)] == items(usual) + items(usual)


def test_a_video_that_comes_twice_gives_other_clips_and_resumes(manager, long_video):
    clips = dl.VideoSource(long_video, frames=1, batch_size=4, shuffle=True)
    whole, cut, resumed = (manager.add(name, clips, epoch_size=10) for name in "abc")
    expected, first = list(whole), cut.run()
    resumed.load_state_dict(cut.state_dict())
    assert plain([first, *resumed]) == plain(expected)
    assert [len(batch["video"]) for batch in expected] == [4, 4, 2]
    assert len({start for batch in expected for start in batch["start"].tolist()}) > 6
    with pytest.raises(dl.StateError, match="data size is 12"):
        manager.add("longer", clips, epoch_size=12).load_state_dict(cut.state_dict())


@pytest.mark.parametrize("bucket", [None, lambda item: item % 2])
def test_with_weights_an_epoch_draws_so_many(manager, bucket):
    clips = numbers(3, batch_size=500, weights=[0, 1, 3], bucket=bucket)
    counts = Counter(np.concatenate(items(manager.add("data", clips, epoch_size=2000))).tolist())
    assert counts.total() == 2000 and counts[0] == 0 and 1400 < counts[2] < 1600


@pytest.mark.parametrize("epoch_size", [0, 2.0, 2, 10**10])
def test_a_wrong_epoch_size_is_refused(manager, epoch_size):
    with pytest.raises(dl.ConfigurationError, match="epoch_size"):
        manager.add("data", numbers(3, batch_size=1, bucket=int), epoch_size=epoch_size)
