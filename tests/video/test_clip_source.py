"""Samples of any shape."""

import multiprocessing
import shutil
import time
from collections import Counter, deque
from dataclasses import make_dataclass, replace

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nvidia.dali import Pipeline, fn, types

import dali_lifecycle as dl
from dali_lifecycle._core.epochs import Cursor
from dali_lifecycle._core.source import Placement
from dali_lifecycle._core.state import LoaderState
from dali_lifecycle.video.planning.epoch import EpochOrder
from dali_lifecycle.video.reading.packets import PacketReader

from .. import clips
from ..clips import stamps
from ..support import plain


@pytest.fixture(scope="module", params=[0, 1, 2])
def textured(request, tmp_path_factory):
    """A video with fine detail in its brightness, and its upright frames as FFmpeg gives them."""
    rng, turns = np.random.default_rng(0), request.param
    rows, columns = np.mgrid[:96, :128]
    tint = np.stack([rows // 2, columns // 3, (rows + columns) // 4], -1)
    grain = rng.integers(40, 170, (48, 64, 1)).repeat(2, 0).repeat(2, 1)
    pictures = [(np.roll(grain, (n, 2 * n), (0, 1)) + tint).astype(np.uint8) for n in range(30)]
    path = clips.encode(tmp_path_factory.mktemp("textured") / "a.mp4", pictures, turns=turns)
    with av.open(path) as file:
        stored = [
            f.reformat(format="rgb24", interpolation=0x42002).to_ndarray() for f in file.decode()
        ]
    whole = np.rot90(np.stack(stored), -turns, (1, 2))
    return dl.VideoSet(path)[0], whole


def stretched(frames, size):
    pipeline = Pipeline(1, 1, None)
    with pipeline:
        clip = fn.external_source(lambda: [np.ascontiguousarray(frames)], layout="FHWC")
        pipeline.set_outputs(fn.resize(clip, size=size, dtype=types.FLOAT))
    return torch.from_numpy(np.array(pipeline.run()[0][0])).permute(0, 3, 1, 2)


@st.composite
def cuts(draw):
    height, width = draw(st.integers(1, 96)), draw(st.integers(1, 128))
    return {
        "frames": draw(st.lists(st.integers(0, 29), min_size=1, max_size=8)),
        "box": (
            draw(st.integers(0, 96 - height)),
            draw(st.integers(0, 128 - width)),
            height,
            width,
        ),
        "size": draw(st.none() | st.tuples(st.integers(1, 150), st.integers(1, 150))),
        "hflip": draw(st.booleans()),
    }


@given(st.lists(cuts(), min_size=1, max_size=4))
@settings(max_examples=15)
def test_any_clip_equals_the_same_cut_from_a_full_decode(textured, route, asked):
    video, whole = textured
    sample = lambda item, rng: {"clips": [dl.Clip(video, **cut) for cut in asked]}  # noqa: E731
    with dl.PipelineManager(route) as manager:
        batch = manager.add("data", dl.ClipSource(range(1), sample, batch_size=1)).run()
    for cut, (found,) in zip(asked, batch["clips"], strict=True):
        top, left, height, width = cut["box"]
        expected = whole[cut["frames"], top : top + height, left : left + width]
        expected = stretched(expected, cut["size"] or (height, width))
        expected = expected.flip(-1) if cut["hflip"] else expected
        assert found.shape == expected.shape
        error = (found.cpu() - expected).abs()
        assert error.mean() < 1.5 and error.max() < 6


def nested(video, rng):
    start = int(rng.integers(6))
    return {
        "views": [dl.Clip(video, [start, start + 5], size=size) for size in ((48, 64), 32)],
        "next": {"clip": dl.Clip(video, times=[(start + 6.5) / 30]), "gap": 6.5},
        "start": start,
        "caption": f"video {video.row}",
    }


def test_a_batch_is_collated_as_torch_would(manager, videos):
    loader = manager.add(
        "data", dl.ClipSource(dl.VideoSet(videos), nested, batch_size=8, shuffle=True)
    )
    peeked, batches = loader.peek_sample(), list(loader)
    assert [len(batch["valid"]) for batch in batches] == [8, 8, 8, 2] and len(loader) == 4
    assert plain(peeked["views"]) == plain([view[0] for view in batches[0]["views"]])
    assert peeked["caption"] == batches[0]["caption"][0]
    seen = []
    for batch in batches:
        assert list(batch) == ["views", "next", "start", "caption", "valid"]
        assert batch["next"]["gap"].dtype == torch.float64
        assert batch["start"].device == batch["views"][0].device
        for row, start in enumerate(batch["start"].tolist()):
            seen.append(video := int(batch["caption"][row].split()[1]))
            for view in batch["views"]:
                assert stamps(view[row]) == [(video, start), (video, start + 5)]
            assert stamps(batch["next"]["clip"][row]) == [(video, start + 6)]
    assert sorted(seen) == list(range(26)) != seen


def test_interruptions_and_budgets_are_invisible(videos):
    source = dl.ClipSource(
        dl.VideoSet(videos), nested, batch_size=4, shuffle=True, dtype=torch.float16
    )
    pixels = lambda batches: plain([[batch["views"], batch["next"]] for batch in batches])  # noqa: E731
    with dl.PipelineManager() as first, dl.PipelineManager(memory_budget="110MiB") as second:
        a, b = first.add("data", source), second.add("data", source)
        whole = [list(a), list(a)]
        a.reset()
        begun = [a.run(), a.run()]
        b.load_state_dict(a.state_dict())
        assert pixels([*begun, *b]) == pixels(whole[1]) != pixels(whole[0])


def test_clips_of_a_sample_share_their_frames(manager, long_video, monkeypatch):
    (video,) = dl.VideoSet(long_video)
    read, read_run = [], PacketReader.read
    spy = lambda reader, run: read.extend(run.packets) or read_run(reader, run)  # noqa: E731
    monkeypatch.setattr(PacketReader, "read", spy)
    rates = lambda item, rng: {step: dl.Clip(video, range(0, 20, step)) for step in (1, 4)}  # noqa: E731
    batch = manager.add("data", dl.ClipSource([0], rates, batch_size=1)).run()
    assert clips.numbers(batch[4][0]) == [0, 4, 8, 12, 16] and sorted(read) == list(range(20))


def test_times_take_the_frame_that_is_showing(manager, tmp_path):
    (video,) = dl.VideoSet(clips.write(tmp_path / "a.mp4", 1, 5, ticks=[0, 1, 2, 9, 20]))
    sample = lambda item, rng: {"video": dl.Clip(item, times=[0.29, 0.3, 0.033, 0, 0.67])}  # noqa: E731
    batch = manager.add("data", dl.ClipSource([video], sample, batch_size=1)).run()
    assert clips.numbers(batch["video"][0]) == [2, 3, 1, 0, 4]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"frames": [3, 12]}, "no frame 12: the video has the frames 0 to 11"),
        ({"frames": [-1, 0]}, "no frame -1"),
        ({"frames": [0.5, 1]}, "no frame 0.5"),
        ({"frames": []}, "sequence of numbers"),
        ({"frames": range(10**12)}, "limit"),
        ({"frames": [0]}, "cannot share a batch.*1 frames"),
        ({"frames": None, "times": [0, 9]}, "time 9 s is outside"),
        ({"times": [0, 0]}, "not both"),
        ({"box": (0, 100, 50, 50)}, "outside the picture, which is 96 high and 128 wide"),
        ({"size": (8, 0)}, "size="),
        ({"hflip": 0.3}, "True or False"),
        ({"size": (8, 9)}, "cannot share a batch.*9x8.*bucket="),
        ({"no_such_argument": 1}, "sample raised TypeError"),
    ],
)
def test_a_bad_clip_names_its_item_and_loses_nothing(manager, videos, wrong, message):
    faults = {5: wrong}

    def sample(video, rng):
        return {"video": dl.Clip(video, **{"frames": [0, 1], **faults.get(video.row, {})})}

    loader = manager.add("data", dl.ClipSource(dl.VideoSet(videos[:8]), sample, batch_size=2))
    batches, found = iter(loader), []
    with pytest.raises(dl.LifecycleError, match=message) as caught:
        for batch in batches:
            found += clips.ids(batch)
    assert caught.match(r"item 5 .*05\.mp4") and found == [0, 1, 2, 3]
    faults.clear()
    assert [number for batch in batches for number in clips.ids(batch)] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda n, rng: [n], "must return a dict"),
        (lambda n, rng: {"valid": n}, 'without the key "valid"'),
        (
            lambda n, rng: {"a": 1, **({"b": 2} if n else {})},
            "item 0 .* and item 1 .* cannot share",
        ),
        (lambda n, rng: {"a": None}, "item 0 .*NoneType"),
        (lambda n, rng: {"a": dl.Clip("a.mp4", [0])}, "needs a Video"),
        (lambda n, rng: next(iter([])), "raised StopIteration for item 0"),
    ],
)
def test_a_sample_that_cannot_be_collated(manager, sample, message):
    with pytest.raises(dl.LifecycleError, match=message):
        manager.add("data", dl.ClipSource(range(2), sample, batch_size=2)).run()


def test_with_skip_bad_a_damaged_sample_is_black_and_not_valid(manager, damaged, videos):
    bad, good = dl.VideoSet([damaged, videos[0]])
    pair = lambda n, rng: {"a": dl.Clip(bad, [n]), "b": dl.Clip(good, [0])}  # noqa: E731
    batch = manager.add("data", dl.ClipSource([5, 25, 35], pair, batch_size=3, skip_bad=True)).run()
    assert batch["valid"].tolist() == [True, False, True]
    assert (
        batch["a"].flatten(1).any(1).tolist() == batch["b"].flatten(1).any(1).tolist() == [1, 0, 1]
    )


def test_a_batch_holds_one_bucket(manager, videos):
    def sample(video, rng):
        return {"video": dl.Clip(video, range(1 + video.row % 3), size=(32, 64 + video.row % 3))}

    source = dl.ClipSource(
        dl.VideoSet(videos),
        sample,
        batch_size=4,
        shuffle=True,
        bucket=lambda video: (torch.tensor(video.row % 3), float("nan")),
    )
    loader = manager.add("data", source)
    epochs = [[clips.ids(batch) for batch in loader] for _ in range(2)]
    assert epochs[0] != epochs[1] and (len(loader), loader.num_samples) == (8, 26)
    for epoch in epochs:
        assert sorted(number for batch in epoch for number in batch) == list(range(26))
        assert all(len({number % 3 for number in batch}) == 1 for batch in epoch)


def placed(rank, ranks, **settings):
    return replace(
        Placement("a", torch.device("cpu"), rank, ranks, 3, False, True, None), **settings
    )


def state_at(order, position, ranks):
    size = order.epoch_size(placed(0, ranks))
    sizes = size.data_size, size.batch_size, size.batches
    return LoaderState("clips", 3, *sizes, ranks, 0, position, False, None, order.identity)


BUCKETS = st.lists(st.integers(0, 3), min_size=1, max_size=60).map(
    lambda keys: np.unique(keys, return_inverse=True)[1]
)


@given(BUCKETS, st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_ranks_cover_buckets_exactly(buckets, batch_size, ranks, shuffle, pad):
    order = EpochOrder(len(buckets), batch_size, shuffle, buckets=buckets)
    seen, steps = [], set()
    for at in (placed(rank, ranks, pad_shards=pad) for rank in range(ranks)):
        batches, size = list(order.batches(at, Cursor(1))), order.epoch_size(at)
        assert (len(batches), sum(map(len, batches))) == (size.batches, size.samples)
        assert all(len({buckets[draw.item] for draw in batch}) == 1 for batch in batches)
        assert list(order.batches(at, Cursor(1, min(2, len(batches))))) == batches[2:]
        seen += [draw.item for batch in batches for draw in batch if draw.valid]
        steps.add(tuple(buckets[batch[0].item] for batch in batches))
    assert sorted(seen) == list(range(len(buckets))) and (len(steps) == 1 or not pad)


@given(BUCKETS, st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.integers(0, 9))
def test_buckets_resume_on_another_number_of_ranks(buckets, batch_size, before, after, position):
    order = EpochOrder(len(buckets), batch_size, True, buckets=buckets)
    position = min(position, order.epoch_size(placed(0, before)).batches)
    batches = []
    for rank in range(before):
        batches += list(order.batches(placed(rank, before), Cursor()))[:position]
    for at in (placed(rank, after) for rank in range(after)):
        batches += order.batches(at, order.reshard(at, state_at(order, position, before)))
    seen = [draw.item for batch in batches for draw in batch if draw.valid]
    assert sorted(seen) == list(range(len(buckets)))


@pytest.mark.parametrize("bucket", [None, lambda item: item % 2])
def test_weights_draw_in_proportion_and_keep_the_length(manager, bucket):
    weights = [0, 1, 2, 5] * 500
    source = dl.ClipSource(
        range(2000),
        lambda item, rng: {"item": item},
        batch_size=500,
        weights=weights,
        bucket=bucket,
    )
    loader = manager.add("data", source)
    epochs = [torch.cat([batch["item"] for batch in loader]).tolist() for _ in range(2)]
    assert epochs[0] != epochs[1]
    for items in epochs:
        counts = Counter(item % 4 for item in items)
        assert len(items) == 2000 and counts[0] == 0
        assert [counts[n] for n in (1, 2, 3)] == pytest.approx([250, 500, 1250], abs=70)


def test_a_source_is_not_a_loader(videos):
    for source in (
        dl.ClipSource([0], dict, batch_size=1),
        dl.VideoSource(videos, frames=1, batch_size=1),
    ):
        for use in (iter, lambda source: source[0]):
            with pytest.raises(dl.UsageError, match=r"manager\.add"):
                use(source)


def test_a_light_bucket_is_drawn_too(manager):
    source = dl.ClipSource(
        range(9), lambda n, rng: {"n": n}, batch_size=9, weights=[0.01] + [1] * 8, bucket=bool
    )
    assert sorted(len(batch["n"]) for batch in manager.add("data", source)) == [1, 8]


def test_a_teardown_does_not_wait_for_a_sample_that_hangs(manager):
    entered, over = multiprocessing.RawValue("b"), multiprocessing.RawValue("b")

    def sample(item, rng):
        if item == 2 and not over.value:
            entered.value = True
            time.sleep(600)
        return {"item": item}

    loader = manager.add("data", dl.ClipSource(range(4), sample, batch_size=1, num_workers=1))
    over.value = True
    loader.estimate()
    over.value = False
    loader.run()
    while not entered.value:
        time.sleep(0.01)
    loader.teardown()
    over.value = True
    assert not multiprocessing.active_children()
    assert [int(loader.run()["item"]) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    "sample",
    [
        lambda video, draw: {"clip": dl.Clip(video, [draw(12)])},
        lambda video, draw: {"views": [dl.Clip(video, [0], hflip=bool(draw(2)))]},
        lambda video, draw: {"caption": ["a dog", "a cat"][draw(2)]},
        lambda video, draw: {"more": {"noise": np.array([draw(9), np.nan])}},
    ],
)
def test_a_sample_that_draws_from_another_generator_gets_one_warning(manager, videos, sample):
    items, other = [dl.VideoSet(videos[0])[0]] * 20, np.random.default_rng(0)
    exact = dl.ClipSource(items, lambda video, rng: sample(video, rng.integers), batch_size=10)
    assert len(list(manager.add("exact", exact))) == 2

    ported = dl.ClipSource(items, lambda video, rng: sample(video, other.integers), batch_size=10)
    with pytest.warns(dl.LifecycleWarning, match="two different answers.*Draw from rng") as caught:
        loader = manager.add("ported", ported)
        loader.estimate()
        assert len([*loader, *loader]) == 4
    assert len(caught) == 1


Pair = make_dataclass("Pair", ["first", "second"])


@pytest.mark.parametrize(
    "items",
    [
        lambda videos, order: [make_dataclass("Row", ["video"])(videos[n]) for n in order],
        lambda videos, order: [Pair(videos[0], (n / 10, 1)) for n in order],
        lambda videos, order: [Pair(videos, Pair(videos[0], [n / 10])) for n in order],
        lambda videos, order: [dl.Clip(videos[0], [n]) for n in order],
        lambda videos, order: [(videos[0], np.array(n / 10)) for n in order],
        lambda videos, order: [(videos[0], deque([n / 10])) for n in order],
        lambda videos, order: torch.utils.data.Subset(videos, order),
        lambda videos, order: torch.utils.data.Subset(range(4), torch.tensor(order)),
        lambda videos, order: torch.tensor(order),
        lambda videos, order: np.array(order),
        lambda videos, order: [f"/data/{n}/a.mp4" for n in order],
        lambda videos, order: [(videos[0], n / 10) for n in order],
        lambda videos, order: [{"video": videos[0], "at": np.float32(n / 10)} for n in order],
        lambda videos, order: [(videos[0], torch.tensor([n / 10])) for n in order],
        lambda videos, order: [(videos[0], range(n, n + 2)) for n in order],
        lambda videos, order: [(videos[0], (None, 1, 0.5, 1)[n]) for n in order],
        lambda videos, order: torch.tensor(order) / 10,
        lambda videos, order: np.array(order) / 10,
        lambda videos, order: [(n, np.float32, torch.eye(2).to_sparse()) for n in order],
        lambda videos, order: [(n, torch.empty(2, device="meta")) for n in order],
    ],
)
def test_a_state_is_refused_if_the_items_come_in_another_order(manager, videos, items):
    def add(name, order):
        listed = items(dl.VideoSet(videos), order)
        return manager.add(name, dl.ClipSource(listed, lambda item, rng: {"n": 0}, batch_size=2))

    loader = add("saved", [0, 1, 2, 3])
    loader.run()
    add("same", [0, 1, 2, 3]).load_state_dict(loader.state_dict())
    for name, order in (("swapped", [0, 2, 1, 3]), ("reversed", [3, 2, 1, 0])):
        with pytest.raises(dl.StateError, match="list order has changed"):
            add(name, order).load_state_dict(loader.state_dict())


def test_items_with_floats_resume_on_moved_videos_and_from_version_2(manager, videos, tmp_path):
    def add(name, path):
        items = [(video, n / 10) for video in dl.VideoSet([path]) for n in range(4)]
        return manager.add(name, dl.ClipSource(items, lambda it, rng: {"at": it[1]}, batch_size=2))

    saved, moved = add("saved", videos[0]), add("moved", shutil.copy(videos[0], tmp_path))
    saved.run()
    state = saved.state_dict()
    identity = {**state["identity"], "list order": "3a7867896b0a7890"}  # As version 2 computed it.
    for sample in (state, {**state, "version": 2, "identity": identity}):
        moved.load_state_dict(sample)
        assert [batch["at"].tolist() for batch in moved] == [[0.2, 0.3]]
