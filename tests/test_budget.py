"""`memory_budget` and `estimate()`."""

import re
from functools import partial

import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle._runtime.residency import loaders_to_evict
from dali_lifecycle.video.decoding import config

from . import clips
from .factories import shuffled
from .support import plain, resources, settles_to

MIB = 2**20


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = clips.write(tmp_path_factory.mktemp("720p") / "a.mp4", 1, 30, (720, 1280))
    return partial(dl.VideoSource, [path], frames=8, batch_size=2, clip_step=7, resize=64)


@pytest.fixture
def fixed_look_ahead(monkeypatch):
    monkeypatch.setattr("dali_lifecycle.video.engine.source._room_ahead", lambda device: 0)


def test_an_estimate_needs_no_build_and_adds_up(manager, source):
    loader = manager.add("data", source(dtype=torch.float32))
    estimate = loader.estimate()
    assert list(estimate.parts) == ["decoder surfaces", "prefetched frames", "working space"]
    assert estimate.batch == loader.peek_sample()["video"].nbytes * 2
    assert estimate.total == sum(estimate.parts.values()) + estimate.batch
    assert re.search(r"decoder surfaces +\d+ MiB", str(estimate)) and len(manager.reports) == 1


@pytest.mark.parametrize("budget", [300, 400, 500])
def test_a_budget_leaves_each_decoder_the_room_that_a_card_takes(source, budget):
    """On an H100, 720p decoders peak up to 10 MiB each above the usual figure."""
    made = source(batch_size=8, clip_step=1, shuffle=True)
    estimate = dl.PipelineManager(memory_budget=budget * MIB).add("data", made).estimate()
    decoders = int(re.search(r"decoders: (\d+)", estimate.basis)[1])
    assert decoders and estimate.held + decoders * 10 * MIB <= budget * MIB


def test_a_factory_is_estimated_by_a_trial_that_leaves_no_trace(manager, arrays):
    loader = manager.add("data", shuffled(arrays))
    assert "trial build" in str(loader.estimate())
    assert (manager.live, manager.reports, loader.position) == ([], [], 0)


def test_an_impossible_budget_is_refused_with_one_that_works(source):
    made = source()
    before = resources()
    with pytest.raises(dl.BudgetError, match=r"needs \d+ MiB of working space") as caught:
        dl.PipelineManager(memory_budget="2MiB").add("data", made)
    assert settles_to(before)
    advised = re.search(r'"(\d+MiB)"', str(caught.value))[1]
    with dl.PipelineManager(memory_budget=advised) as manager:
        assert clips.numbers(manager.add("data", made).run()["video"][1]) == list(range(7, 15))


@pytest.mark.parametrize("shuffle", [False, True])
def test_neither_budget_nor_decoders_change_a_batch(source, shuffle):
    runs, layouts = [], set()
    for budget, decoders in ((None, None), (None, 3), ("30MiB", None), ("200MiB", None)):
        made = source(shuffle=shuffle, crop=48, crop_mode="random", hflip=0.5, decoders=decoders)
        with dl.PipelineManager(memory_budget=budget) as manager:
            loader = manager.add("data", made)
            layouts.add(loader.estimate().basis)
            runs.append(plain([list(loader), list(loader)]))
    assert len(layouts) == 4 and all(run == runs[0] for run in runs)


def test_loaders_that_fit_stay_live_and_the_least_recently_used_leaves(source, fixed_look_ahead):
    one = dl.PipelineManager().add("data", source(decoders=1)).estimate().ceiling
    with dl.PipelineManager(memory_budget=2.5 * one) as manager:
        a, b, c = (manager.add(name, source(decoders=1)) for name in "abc")
        a.run(), list(b), a.run(), list(b), a.build()
        assert manager.live == ["b", "a"] and manager.reports == []
        c.run()
        assert manager.live == ["a", "c"]
        with manager.session("c"):
            c.run()
        assert manager.live == ["a"]


def test_a_loader_of_unknown_size_runs_alone():
    assert loaders_to_evict({"a": 1, "b": 1}, None, 9) == loaders_to_evict(
        {"a": 1, "b": 1}, 1, None
    )
    assert loaders_to_evict({"a": 1, "b": None}, 1, 9) == ["b"]


def test_a_factory_over_the_budget_gets_one_warning_and_runs_alone(arrays, monkeypatch):
    def end_teardown(meter):
        meter.freed_outside_torch = 300 * MIB

    monkeypatch.setattr("dali_lifecycle.memory.meter.Meter.end_teardown", end_teardown)
    with dl.PipelineManager(memory_budget="100MiB") as manager:
        a, b = (manager.add(name, shuffled(arrays)) for name in "ab")
        with pytest.warns(dl.LifecycleWarning, match="holds 300 MiB.*budget of 100 MiB") as caught:
            a.run(), b.run(), a.run(), b.run()
        assert len(caught) == 2 and manager.live == ["b"]


def test_a_loader_that_stays_live_goes_through_epochs_without_piling_up_work(long_video):
    source = dl.VideoSource([long_video], frames=8, clip_step=8, batch_size=2, decoders=2)
    with dl.PipelineManager(memory_budget="1GiB") as manager:
        loader = manager.add("data", source)
        for _ in range(10):
            found = []
            for batch in loader:
                found += [number for clip in batch["video"] for number in clips.numbers(clip)]
                stream = manager._residency.session("data")._stream
                most = stream._config.ahead + stream._config.further + 1
                assert len(stream._under_way) <= most
                assert len(stream.decoders._tasks_left) <= most * len(batch["video"])
            assert found == list(range(96))
        assert manager.reports == []


@pytest.mark.parametrize("count", [2, 3])
def test_a_look_ahead_that_may_grow_drives_no_loader_out(long_video, monkeypatch, count):
    monkeypatch.setattr(config, "AHEAD_BYTES", 1)
    small = dl.VideoSource([long_video], frames=8, clip_step=8, batch_size=1, resize=(512, 512))
    large = dl.VideoSource([long_video], frames=8, clip_step=8, batch_size=1, resize=(3000, 3000))
    sources = [small, large] if count == 2 else [small] * 3
    with monkeypatch.context() as patch, dl.PipelineManager() as manager:
        patch.setattr("dali_lifecycle.video.engine.source._room_ahead", lambda device: 0)
        budget = sum(manager.add(str(n), it).estimate().ceiling for n, it in enumerate(sources))
    budget += 40 * MIB
    with dl.PipelineManager(memory_budget=budget) as manager:
        loaders = [manager.add(str(n), it) for n, it in enumerate(sources)]
        assert sum(loader.estimate().ceiling for loader in loaders) > budget
        for start in (0, 8):
            for loader in loaders:
                assert clips.numbers(loader.run()["video"][0])[0] == start
        assert len(manager.live) == count and manager.reports == []
        assert sum(loader.estimate().ceiling for loader in loaders) <= budget
