import os
import re
import time
from functools import partial

import pytest
import torch

import dali_lifecycle as dl

from .factories import numbers, reading, shuffled


class Recorder(dl.Callback):
    def __init__(self):
        self.events = []

    def on_build(self, loader):
        self.events.append(f"build {loader.name}")

    def on_epoch_start(self, loader):
        self.events.append(f"start {loader.name} {loader.epoch}")

    def on_epoch_end(self, loader):
        self.events.append(f"end {loader.name} {loader.epoch}")

    def on_teardown(self, loader, report):
        self.events.append(f"teardown {loader.name} {report.batches}")


@pytest.fixture
def pair(manager, arrays):
    return manager.add("train", shuffled(arrays)), manager.add("val", partial(reading, arrays))


def test_nothing_is_built_before_it_is_needed(manager):
    loader = manager.add("data", pytest.fail)
    with manager.session("data") as given:
        iter(loader), loader.reset(), loader.state_dict(), repr(loader), bool(loader)
    assert given is loader is manager["data"]


def test_one_loader_is_live_at_a_time_and_sessions_nest(manager, pair):
    seen = []
    with manager.session("train") as train:
        for batch in train:
            seen.append(batch)
            assert manager.live == ["train"]
            with manager.session("val") as val:
                assert numbers(val) == list(range(10))
                assert manager.live == ["val"]
            assert manager.live == []
    assert sorted(numbers(seen)) == list(range(10))
    assert [(r.name, r.batches) for r in manager.reports] == [("train", 1), ("val", 3)] * 3


def test_callbacks_also_hear_of_a_consumer_that_stops_after_len(manager, pair):
    manager.callbacks.append(recorder := Recorder())
    for _ in range(2):
        batches = iter(pair[0])
        for _ in range(3):
            next(batches)
    manager.run("val")
    manager.close()
    assert recorder.events == [
        "build train", "start train 0", "end train 0", "start train 1", "end train 1",
        "teardown train 6", "build val", "start val 0", "teardown val 1",
    ]  # fmt: skip


@pytest.mark.parametrize("hook", ["on_build", "on_epoch_start", "on_epoch_end", "on_teardown"])
@pytest.mark.parametrize("action", ["build", "teardown"])
@pytest.mark.parametrize("target", ["train", "val"])
def test_build_and_teardown_are_safe_in_any_hook(manager, pair, hook, action, target):
    callback = dl.Callback()
    setattr(callback, hook, lambda *_: getattr(manager, action)(target))
    manager.callbacks.append(callback)
    for name in ("train", "val"):
        with manager.session(name) as loader:
            assert sorted(numbers(loader)) == list(range(10))
            assert len(manager.live) <= 1
        assert name not in manager.live
    manager.close()
    assert manager.live == []


@pytest.mark.parametrize("hook", ["on_build", "on_epoch_start", "on_epoch_end"])
def test_a_hook_that_raises_loses_no_batch(manager, pair, hook):
    callback = dl.Callback()
    setattr(callback, hook, lambda *_: 1 / 0)
    manager.callbacks.append(callback)
    batches, found = iter(pair[1]), []
    with pytest.raises(ZeroDivisionError):
        found.extend(batches)
    manager.callbacks.clear()
    assert numbers([*found, *batches]) == list(range(10))


def test_a_report_is_one_line_and_its_html_is_escaped(arrays):
    with dl.PipelineManager("cpu") as manager:
        manager.add("<b>", partial(reading, arrays)).run()
    (report,) = manager.reports
    assert str(report).startswith("<b>: 1 batch, build ") and "\n" not in str(report)
    assert report.peak_bytes is report.freed_bytes is None and report.build_seconds > 0
    for html in (report._repr_html_(), manager.reports._repr_html_()):
        assert "<td>&lt;b&gt;</td>" in html


def test_unknown_and_repeated_names(manager, pair):
    for call in (manager.run, manager.build, manager.reset, manager.teardown, manager.peek_sample):
        with pytest.raises(dl.UnknownLoaderError, match=r"'test'.*\['train', 'val'\]"):
            call("test")
    with pytest.raises(dl.ConfigurationError, match='already a loader named "val"'):
        manager.add("val", pytest.fail)


@pytest.mark.parametrize(
    "settings",
    [{"device": "gpu"}, {"device": "meta"}, {"seed": 1.5}, {"callbacks": dl.Callback()},
     {"callbacks": [dl.Callback]}, {"memory_budget": "a lot"}],
)  # fmt: skip
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises(dl.ConfigurationError):
        dl.PipelineManager(**settings)


def test_a_missing_gpu():
    with pytest.raises(dl.DeviceError, match="doctor"):
        dl.PipelineManager(torch.cuda.device_count())


@pytest.mark.parametrize(
    "arguments",
    [{"outputs": ["a", "a"]}, {"outputs": 2}, {"ragged": ["a"]}, {"epoch_size": 0},
     {"transform": "flip"}, {"transform": lambda a, b, c: a},
     {"epoch_size": 1, "reader_name": "r"}],
)  # fmt: skip
def test_bad_arguments_are_refused_at_once(manager, arguments):
    with pytest.raises(dl.ConfigurationError):
        manager.add("data", pytest.fail, **arguments)
    assert "data" not in manager


def test_use_after_close(manager, pair):
    train, _ = pair
    train.run()
    manager.close(), manager.close(), train.teardown()
    for call in (train.run, train.build, train.peek_sample, partial(iter, train)):
        with pytest.raises(dl.UsageError, match="closed"):
            call()
    assert manager.live == [] and train.state_dict()["position"] == 1


def test_a_removed_loader_is_gone_and_its_name_is_free(manager, pair, arrays):
    old = pair[1]
    old.run()
    manager.remove("val")
    assert (list(manager), manager.live) == (["train"], [])
    assert list(manager.state_dict()["loaders"]) == ["train"]
    assert numbers([manager.add("val", partial(reading, arrays)).run()]) == [0, 1, 2, 3]
    with pytest.raises(dl.UsageError, match="was removed"):
        old.run()
    old.teardown()
    assert manager.live == ["val"]
    with pytest.raises(dl.UnknownLoaderError):
        manager.remove("test")


def test_a_loader_may_have_its_own_seed(manager, arrays):
    usual, own = manager.add("a", shuffled(arrays)), manager.add("b", shuffled(arrays), seed=7)
    with dl.PipelineManager(seed=7) as other:
        assert numbers(other.add("c", shuffled(arrays))) == numbers(own) != numbers(usual)
    with pytest.raises(dl.StateError, match="seed is 0"):
        usual.load_state_dict(own.state_dict())


def test_a_factory_is_told_the_epoch(manager, arrays):
    loader = manager.add("data", lambda context: reading(arrays, files=[f"{context.epoch}.npy"]))
    assert [numbers(loader) for _ in range(3)] == [[0], [1], [2]]


def test_a_data_group_is_a_process_group_or_a_function(manager):
    with pytest.raises(dl.ConfigurationError, match=r"data_group.*not \[0, 1\]"):
        manager.data_group = [0, 1]
    manager.data_group = pytest.fail  # It is not called before a process group starts.
    assert manager.data_rank == (0, 1)


def test_a_loop_over_zip_gets_one_warning_and_a_budget_that_ends_it(arrays):
    def run(budget):
        with dl.PipelineManager(memory_budget=budget) as manager:
            a, b = (manager.add(name, partial(reading, arrays, batch_size=1)) for name in "ab")
            assert len(list(zip(a, b, strict=True))) == 10
        return len(manager.reports)

    with pytest.warns(dl.LifecycleWarning, match=r'"a" and "b".*costs \d.\d\d s') as caught:
        assert run(None) == 20
    (warning,) = [item for item in caught if item.category is dl.LifecycleWarning]
    assert run(re.search(r'memory_budget="(\w+)"', str(warning.message))[1]) <= 3


def test_short_turns_get_that_warning_once_they_cost_much(manager, arrays, monkeypatch):
    monkeypatch.setattr("dali_lifecycle._runtime.switches.COSTLY_SECONDS", 0.1)

    def slow():
        time.sleep(0.05)
        return reading(arrays, batch_size=1)

    loaders = manager.add("a", slow), manager.add("b", slow)
    with pytest.warns(dl.LifecycleWarning, match="every 2 batches or fewer"):
        for _ in range(8):
            loaders[0].run(), next(iter(loaders[1])), loaders[1].run()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child(manager, pair):
    first = pair[1].run()
    if (child := os.fork()) == 0:
        try:
            pair[1].run()
        except dl.UsageError as error:
            manager.close()
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert numbers([first, pair[1].run(), pair[1].run()]) == list(range(10))


@pytest.mark.parametrize(
    "call",
    [
        lambda value: dl.PipelineManager(seed=value),
        lambda value: dl.PipelineManager().add(value, len),
        lambda value: dl.VideoSet(["a.mp4"], columns=value),
        lambda value: dl.per_clip(len, key=value),
    ],
)
@pytest.mark.parametrize("value", [bytes(50_000), list(range(50_000))], ids=["bytes", "list"])
def test_a_message_shortens_a_long_value(call, value):
    with pytest.raises(dl.ConfigurationError, match=r" \.\.\. .*\.$") as caught:
        call(value)
    assert len(str(caught.value)) <= 1000 and repr(value)[:100] in str(caught.value)
