"""The reader under the manager and our iterators."""

import itertools
import json
import pickle
from dataclasses import replace

import pytest
import torch
from nvidia.dali import Pipeline, types
from nvidia.dali.plugin import pytorch as dali

import dali_lifecycle as dl
from dali_lifecycle import fn
from dali_lifecycle._core.devices import resolve_device
from dali_lifecycle._core.epochs import Cursor
from dali_lifecycle._core.source import Placement
from dali_lifecycle._dali.private.graph import Graph
from dali_lifecycle.pipelines.loader_epochs import FactorySource
from dali_lifecycle.pipelines.reader.feed import VideoFeed
from dali_lifecycle.plugin import pytorch as ours

from .. import clips, factories
from ..support import plain, resources, settles_to
from .graphs import DEVICE, DEVICE_ID, EXECUTORS, checked, every_sequence, reading


def augmented(files, settings=(), **arguments):
    with Pipeline(4, 1, DEVICE_ID, seed=1, **dict(settings)) as pipeline:
        frames, labels, starts = fn.readers.video(
            device=DEVICE, filenames=files, labels=[], sequence_length=4, enable_frame_num=True,
            random_shuffle=True, name="Reader", **arguments,
        )  # fmt: skip
        pipeline.set_outputs(frames, labels, starts, fn.random.uniform())
    return pipeline


def sequences(batches):
    return [each for batch in batches for each in checked(*batch[:3])]


SOURCES = {
    "object": augmented,
    "built object": lambda files: (pipeline := augmented(files), pipeline.build())[0],
    "synchronous floats": lambda f: augmented(f, EXECUTORS["synchronous"], dtype=types.FLOAT),
    "own seed": lambda files: augmented(files, seed=4),
    "factory": lambda files: lambda: augmented(files),
    "no checkpoints": lambda files: lambda: augmented(files, EXECUTORS["separated"], seed=4),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_epochs_are_exact_and_interruptions_invisible(videos, either_size, kind):
    with dl.PipelineManager(seed=2) as manager:
        loader = manager.add("train", SOURCES[kind](videos[:5]))
        first, second = list(loader), list(loader)
    assert sorted(sequences(first)) == sorted(sequences(second)) == every_sequence(5)
    assert sequences(first) != sequences(second)

    expected, before = plain(first + second), resources()
    with dl.PipelineManager(seed=2) as manager:
        loader, other = manager.add("train", SOURCES[kind](videos[:5])), reading(videos[:2])
        other = manager.add("other", other)
        found = []
        for batch in itertools.islice(loader, 2):
            found.append(batch)
            assert sequences(other) == every_sequence(2)
        state = json.loads(json.dumps(loader.state_dict()))
    with dl.PipelineManager(seed=2) as manager:
        loader = manager.add("train", SOURCES[kind](videos[:5]))
        loader.load_state_dict(state)
        assert plain([*found, *loader, *loader]) == expected
    assert settles_to(before)


def test_a_seed_from_a_clock_is_kept_through_a_teardown(manager, videos):
    clock = itertools.count()
    separated = EXECUTORS["separated"]
    loader = manager.add("train", lambda: augmented(videos[:5], separated, seed=next(clock)))
    batches = []
    for batch in loader:
        batches.append(batch)
        loader.teardown()
    assert sorted(sequences(batches)) == every_sequence(5)


@pytest.mark.parametrize("ranks", [2, 7])
def test_ranks_share_each_epoch(videos, ranks):
    def factory(context):
        return augmented(videos[:2], shard_id=context.shard_id, num_shards=context.num_shards)

    placement = Placement("train", resolve_device(None), 0, ranks, 1, False, False, None)
    found = []
    for rank in range(ranks):
        source = FactorySource("train", factory, None, (), None, None)
        stream = source.open(replace(placement, rank=rank), Cursor(3))
        stream.start()
        found += sequences(stream.read()[0] for _ in range(stream.size.batches))
        stream.close()
    assert sorted(found) == every_sequence(2)


def test_ragged_outputs(manager, videos, tmp_path, either_size):
    tall = clips.write(tmp_path / "tall.mp4", 1, size=(128, 96))
    for name, files in {"mixed": [videos[0], tall], "uniform": videos[:2]}.items():
        loader = manager.add(name, reading(files), outputs=list("abc"), ragged=["a"])
        assert sequences(list(batch.values()) for batch in loader) == every_sequence(2)


def test_a_pipeline_object_can_be_pickled_for_other_processes(videos):
    with dl.PipelineManager() as manager:
        manager.add("train", reading(videos[:2]))
        with pickle.loads(pickle.dumps(manager)) as copy:
            assert sequences(copy["train"]) == every_sequence(2)


@pytest.mark.parametrize("executor", ["default", "synchronous"])
@pytest.mark.parametrize("as_factory", [False, True])
def test_our_iterator_gives_what_dalis_gives(videos, either_size, executor, as_factory):
    def make():
        return augmented(videos[:5], EXECUTORS[executor], num_shards=2, pad_last_batch=True)

    options = {"output_map": list("abcd"), "reader_name": "Reader", "auto_reset": True}
    reference = dali.DALIGenericIterator(make(), **options)
    expected = [plain(batch) for _ in range(3) for batch in reference]
    original, found = make(), []
    with (
        ours.DALIGenericIterator(make if as_factory else original, **options) as train,
        ours.DALIGenericIterator(reading(videos[:2]), list("abc")) as other,
    ):
        for batch in (batch for _ in range(3) for batch in train):
            found.append(plain(batch))
            if len(found) == 3:
                assert checked(*next(other)[0].values()) == every_sequence(2)[:4]
    assert found == expected
    assert original.epoch_size("Reader") == 16


def test_a_budget(videos, either_size):
    with dl.PipelineManager(memory_budget="2GiB") as manager:
        train, val = (manager.add(name, reading(videos[:3])) for name in ("train", "val"))
        for loader in (train, val, train):
            assert sequences(loader) == every_sequence(3)
        assert sorted(manager.live) == ["train", "val"]
        assert train.estimate().held >= train.estimate().batch
    with dl.PipelineManager(memory_budget="1KiB") as manager, pytest.raises(dl.BudgetError):
        list(manager.add("train", reading(videos[:3])))


def test_a_large_batch_is_begun_once_the_one_before_the_last_is_dropped(
    manager, videos, monkeypatch
):
    monkeypatch.setattr("dali_lifecycle.pipelines.reader.feed.LARGE_BATCH_BYTES", 0)
    batches = iter(manager.add("train", reading(videos[:8])))
    feeds, read = [], VideoFeed.read
    monkeypatch.setattr(VideoFeed, "read", lambda *given: feeds.append(given[0]) or read(*given))
    first = next(batches)
    requests = []
    monkeypatch.setattr(feeds[0]._stream, "request", requests.append)
    second = next(batches)
    assert not requests
    del first
    assert requests and sequences([second]) == every_sequence(8)[4:8]


@pytest.mark.parametrize("has_dalis", [False, True])
def test_a_slow_build_with_dalis_reader_points_here(
    manager, videos, monkeypatch, caplog, has_dalis
):
    factories.seem_slow(monkeypatch, "deserialize_and_build", seconds=3)
    if has_dalis:
        monkeypatch.setattr(Graph, "has_dali_video_reader", True)
    loader = manager.add("train", reading(videos[:2]))
    assert sequences([*loader, *loader]) == every_sequence(2) * 2
    assert caplog.text.count("from dali_lifecycle import fn, ops") == has_dalis


def test_dalis_readers_are_recognised(videos):
    from nvidia.dali import fn as dalis

    for reader in (dalis.readers.video, dalis.readers.video_resize):
        with Pipeline(1, 1, 0) as pipeline:
            pipeline.set_outputs(reader(device="gpu", filenames=videos[0], sequence_length=1))
        assert Graph(pipeline).has_dali_video_reader


@pytest.mark.gpu
@pytest.mark.usefixtures("quick_search")
def test_a_teardown_returns_the_memory_and_a_busy_stream_spoils_nothing(videos, either_size):
    with dl.PipelineManager() as manager, torch.cuda.stream(torch.cuda.Stream()):
        copies = []
        for batch in manager.add("train", reading(videos)):
            torch.cuda._sleep(20_000_000)
            copies.append([part.clone() for part in batch])
        assert sequences(copies) == every_sequence(26)
        del batch, copies
    dl.release_memory()
    assert dl.find_holders() == []
