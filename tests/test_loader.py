import pickle
import time
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import dali_lifecycle as dl

from .factories import numbers, reading, shuffled
from .support import plain


@pytest.fixture
def loader(manager, arrays):
    return manager.add("data", shuffled(arrays))


@pytest.fixture(scope="module")
def epochs(arrays):
    with dl.PipelineManager() as manager:
        loader = manager.add("data", shuffled(arrays))
        return [plain(list(loader)) for _ in range(4)]


def test_sizes_leave_the_loader_as_it_was(manager, loader):
    assert (len(loader), loader.batch_size, loader.num_samples) == (3, 4, 10)
    assert (manager.live, manager.reports, loader.epoch, loader.position) == ([], [], 0, 0)


def test_drop_last(manager, arrays):
    loader = manager.add("data", partial(reading, arrays), drop_last=True)
    assert (len(loader), loader.num_samples, numbers(loader)) == (2, 8, list(range(8)))


def test_run_stops_once_and_starts_the_next_epoch(loader, epochs):
    assert plain([loader.run() for _ in range(3)]) == epochs[0]
    with pytest.raises(StopIteration):
        loader.run()
    assert plain(loader.run()) == epochs[1][0]
    assert (loader.epoch, loader.position) == (1, 1)


def test_a_new_pass_skips_an_epoch_only_if_batches_were_delivered(loader, epochs):
    iter(loader)
    old = iter(loader)
    assert plain(next(old)) == epochs[0][0]
    assert plain(list(loader)) == epochs[1]
    with pytest.raises(dl.UsageError, match="replaced by a newer pass"):
        next(old)


def test_reset_and_set_epoch(loader, epochs):
    list(loader)
    loader.reset()
    assert plain(list(loader)) == epochs[0]
    loader.sampler.set_epoch(3)
    assert plain(list(loader)) == epochs[3]
    with pytest.raises(dl.ConfigurationError, match="at least 0"):
        loader.set_epoch(-1)


def test_a_reset_after_every_epoch_gets_one_warning(loader, epochs):
    with pytest.warns(dl.LifecycleWarning, match=r"repeats epoch 0.*Remove the reset") as caught:
        for _ in range(4):
            assert plain(list(loader)) == epochs[0]
            loader.reset()
    assert [item.filename for item in caught] == [__file__]


def test_a_reset_after_every_epoch_that_is_cut_short(loader):
    for steps in (1, 1, 1, 1, 2, 2):
        for _ in range(steps):
            loader.run()
        loader.reset()
    loader.run(), loader.run()
    with pytest.warns(dl.LifecycleWarning, match="Remove the reset"):
        loader.reset()


def test_a_peek_into_a_batch_of_the_users_own_class_or_a_list_of_samples(manager, arrays):
    class Batch:
        def __init__(self, outputs):
            self.x, self.scale = outputs[0] + 1, 2

    sample = manager.add("a", partial(reading, arrays), transform=Batch).peek_sample()
    assert (sample.x.tolist(), sample.scale) == ([1, 1, 1], 2)
    listed = manager.add(
        "b", partial(reading, arrays), transform=lambda b: [{"x": x} for x in b[0]]
    )
    assert listed.peek_sample()["x"].tolist() == [0, 0, 0]


@dataclass(frozen=True)
class Pair:
    left: object
    right: object


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_peek_finds_the_sample_in_any_structure(manager, arrays, batch_size):
    def nest(batch):
        x = batch["x"][:, :2] + torch.tensor([1, 2], device=batch["x"].device)
        return {
            "views": [x, -x],
            "deep": {"cameras": [{"clip": x}, {"clip": -x}], "pair": Pair(x, (x, [x]))},
            "captions": [[f"{word} {n}" for n in range(len(x))] for word in ("a", "b")],
            "tuple": tuple(f"{n}.mp4" for n in range(len(x))),
            "boxes": [{"xy": torch.zeros(7 + n, 4)} for n in range(len(x))],
            "draw": [draw.repeat(len(x)) for draw in batch["draw"]],
        }

    factory = partial(reading, arrays, batch_size=batch_size)
    loader = manager.add("a", factory, outputs=["x", "draw"], ragged=["draw"], transform=nest)
    sample = loader.peek_sample()
    assert [view.tolist() for view in sample["views"]] == [[1, 2], [-1, -2]]
    assert [view["clip"].tolist() for view in sample["deep"]["cameras"]] == [[1, 2], [-1, -2]]
    pair = sample["deep"]["pair"]
    assert pair.left.tolist() == pair.right[0].tolist() == pair.right[1][0].tolist() == [1, 2]
    assert (sample["captions"], sample["tuple"]) == (["a 0", "b 0"], "0.mp4")
    assert sample["boxes"]["xy"].shape == (7, 4) and sample["draw"].shape == (batch_size,)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("cell", [lambda texts: texts, lambda texts: {"en": texts}])
def test_a_peek_gives_the_rows_own_list(manager, videos, batch_size, cell):
    def add_keys(batch):
        return {**batch, "copied": [*batch["texts"]], "views": [batch["index"]] * 2}

    rows = [(path, cell([f"{n}a", f"{n}b"])) for n, path in enumerate(videos[:3])]
    table = dl.VideoSet(rows, columns={"path": 0, "texts": 1})
    source = dl.VideoSource(table, frames=1, batch_size=batch_size)
    sample = manager.add("video", source, transform=add_keys).peek_sample()
    assert sample["texts"] == sample["copied"] == cell(["0a", "0b"]) and sample["views"] == [0, 0]
    source = dl.ClipSource(table, lambda video, rng: video.columns, batch_size=batch_size)
    assert manager.add("clips", source).peek_sample()["texts"] == cell(["0a", "0b"])


def test_a_peek_gives_the_next_sample_and_restores_what_was_live(manager, arrays, loader):
    other = manager.add("other", partial(reading, arrays))
    for live in ([], ["other"], ["data"], ["other"]):
        manager.teardown()
        for name in live:
            manager.build(name)
        sample = loader.peek_sample()
        assert manager.live == live
        if loader.position == len(loader):
            iter(loader)
        assert plain(sample) == plain([output[0] for output in loader.run()])
    assert other.position == 0


def test_an_empty_epoch_has_nothing_to_peek_at(manager, arrays):
    loader = manager.add("data", partial(reading, arrays, batch_size=11), drop_last=True)
    assert list(loader) == []
    with pytest.raises(dl.UsageError, match="no batch to peek at"):
        loader.peek_sample()


def test_kept_batches_are_not_overwritten(manager, loader):
    kept = [(batch, plain(batch)) for batch in loader]
    list(loader)
    manager.close()
    assert all(plain(batch) == copy for batch, copy in kept)


def test_a_random_transform_survives_interruptions(manager, arrays):
    def jitter(batch, generator):
        return {"noise": torch.rand(len(batch[0]), generator=generator)}

    calm, rough = (manager.add(name, shuffled(arrays), transform=jitter) for name in "ab")
    for batch in list(calm):
        assert rough.peek_sample()["noise"] == batch["noise"][0]
        assert plain(rough.run()) == plain(batch)
        rough.teardown()
    assert len({batch["noise"][0].item() for _ in range(2) for batch in calm}) == 6


def test_a_transform_may_be_a_module(manager, arrays):
    loader = manager.add("data", partial(reading, arrays), transform=torch.nn.Identity())
    assert numbers(loader) == list(range(10))


def test_a_transform_cannot_end_the_epoch(manager, arrays):
    loader = manager.add("data", shuffled(arrays), transform=lambda batch: next(iter(())))
    with pytest.raises(dl.PipelineError, match="cut the epoch short"):
        list(loader)


def test_a_manager_can_be_pickled_unless_it_is_live(manager, arrays):
    loader = manager.add("data", partial(reading, arrays))
    loader.run()
    with pytest.raises(dl.UsageError, match=r"teardown\(\) first"):
        pickle.dumps(manager)
    manager.teardown()
    with pickle.loads(pickle.dumps(manager)) as copy:
        assert plain(copy.run("data")) == plain(loader.run())


@pytest.mark.parametrize("settings", [{}, {"shuffle": True}, {"batch_size": None}])
def test_a_loader_inside_a_data_loader_is_refused_with_the_fix(manager, videos, settings):
    loader = manager.add("train", dl.VideoSource(videos[:4], frames=1, batch_size=2))
    with pytest.raises(dl.UsageError, match="in place of a DataLoader"):
        next(iter(torch.utils.data.DataLoader(loader, **settings)))


def test_a_slow_collate_and_transform_count_as_waiting(manager):
    def slow(batch):
        time.sleep(0.02)
        return batch

    source = dl.ClipSource(range(3), lambda item, rng: {"item": item}, batch_size=1, collate=slow)
    manager.add("data", source, transform=slow)
    with manager.session("data") as loader:
        assert len(list(loader)) == 3
    report = manager.reports[-1]
    stages = [report.busy_seconds[stage] for stage in ("collate", "transform")]
    assert min(stages) >= 0.06 and sum(stages) <= report.wait_seconds <= report.seconds
    assert "transform" in str(report)
