"""Calls from other threads and from signal handlers, and code that never returns."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import dali_lifecycle as dl
from dali_lifecycle._core.interrupts import uninterrupted
from dali_lifecycle.plugin.pytorch import DALIGenericIterator

from . import factories
from .factories import numbers, reading, shuffled
from .support import plain, script


@pytest.fixture
def on_signal():
    previous = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, previous)


def test_threads_that_share_a_pass_get_each_batch_once(manager, arrays):
    batches = iter(manager.add("data", partial(reading, arrays, batch_size=1)))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(numbers, [batches] * 3))
    assert sorted(n for part in found for n in part) == list(range(10))


def test_a_session_ends_while_another_thread_fetches(manager, arrays):
    fetching = threading.Event()

    def slow(batch):
        fetching.set()
        time.sleep(0.2)
        return batch

    manager.add("data", partial(reading, arrays), transform=slow)
    with ThreadPoolExecutor(1) as pool:
        with manager.session("data") as loader:
            fetch = pool.submit(loader.run)
            fetching.wait()
        assert manager.live == [] and numbers([fetch.result()]) == [0, 1, 2, 3]


@pytest.mark.parametrize("call", ["teardown", "close"])
@pytest.mark.parametrize("during", ["factory", "callback", "transform", "hook"])
def test_a_signal_handler_may_tear_down_and_save(manager, on_signal, call, during):
    def reach(point, value=None):
        if point == during and armed:
            armed.clear()
            signal.raise_signal(signal.SIGUSR1)
        return value

    def factory():
        def sample(info):
            return reach("callback", np.array([info.idx_in_epoch]))

        return reach("factory", factories.external(sample, batch=False))

    armed, states = [], []
    manager.callbacks.append(callback := dl.Callback())
    callback.on_build = lambda loader: reach("hook")
    loader = manager.add("data", factory, epoch_size=20, transform=partial(reach, "transform"))
    on_signal(lambda: (getattr(manager, call)(), states.append(manager.state_dict())))
    loader.run(), loader.teardown(), armed.append(True)
    assert numbers([loader.run()]) == [4, 5, 6, 7]
    assert manager.live == [] or (during, call) == ("hook", "teardown")
    assert ("closed" in repr(manager)) == (call == "close")
    with dl.PipelineManager() as resumed:
        again = resumed.add("data", factory, epoch_size=20)
        resumed.load_state_dict(*states)
        assert numbers(again) == list(range(4, 20))


@pytest.mark.parametrize("kind", ["factory", "video", "iterator"])
def test_teardowns_by_signals_at_any_moment(manager, arrays, videos, on_signal, kind):
    def make(name):
        if kind == "iterator":
            pipeline = shuffled(arrays, name="Reader", seed=1)()
            return DALIGenericIterator(pipeline, ["a", "b"], reader_name="Reader", manager=manager)
        if kind == "video":
            return manager.add(name, dl.VideoSource(videos[:6], frames=2, batch_size=2, resize=32))
        return manager.add(name, shuffled(arrays))

    calm, rough = make("calm"), make("rough")
    handled, main = [], threading.get_ident()
    on_signal(lambda: (manager.teardown(), handled.append(True)))
    for expected, delay in zip([plain(list(calm)) for _ in range(12)], range(12), strict=True):
        timer = threading.Timer(delay / 1000, signal.pthread_kill, (main, signal.SIGUSR1))
        timer.start()
        found = plain(list(rough))
        timer.join()
        # A signal that came after the fixture had removed the handler would end the process.
        while len(handled) <= delay:
            time.sleep(0.001)
        assert found == expected


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("done", [0, 1, 2, 3])
def test_checkpoints_at_any_moment_of_a_step(manager, arrays, done, live):
    def make(**settings):
        pipeline = shuffled(arrays, name="Reader", seed=1, enable_checkpointing=True, **settings)()
        return DALIGenericIterator(
            pipeline, ["a", "b"], reader_name="Reader", auto_reset=True, manager=manager
        )

    def steps(iterator, count):
        return plain([next(iterator, []) for _ in range(count)])

    def as_a_handler_would(frame, event, argument):
        if frame.f_globals["__name__"].startswith("nvidia.dali"):
            saved.add(*iterator.checkpoints())

    expected, iterator, saved = steps(make(), 9), make(), set()
    steps(iterator, done)
    before = {*iterator.checkpoints()}
    if not live:
        iterator.teardown()
    sys.setprofile(as_a_handler_would)
    try:
        batch = next(iterator, [])
    finally:
        sys.setprofile(None)
    assert plain([batch]) + steps(iterator, 4) == expected[done : done + 5]
    assert saved == before


def test_checkpoints_are_refused_only_while_a_python_source_is_replayed(manager):
    def sample(info):
        if info.idx_in_epoch >= 8:
            raise StopIteration
        return np.array([info.idx_in_epoch])

    def save(handle):
        try:
            outcomes.append(len(iterator.checkpoints()))
        except dl.UsageError as error:
            outcomes.append(str(error))

    outcomes = []
    factory = partial(factories.external, sample, batch=False, enable_checkpointing=True)
    iterator = DALIGenericIterator(factory, ["a", "b"], auto_reset=True, manager=manager)
    expected = plain([batch["a"] for (batch,) in iterator])
    iterator.teardown()
    manager.callbacks.append(callback := dl.Callback())
    callback.on_build = callback.on_epoch_start = save
    assert plain([batch["a"] for (batch,) in iterator]) == expected
    assert "set a flag" in outcomes[0] and outcomes[1:] == [1]


@pytest.mark.parametrize("divisor", [1, 0], ids=["returns", "raises"])
def test_a_delayed_ctrl_c_arrives_however_the_block_ends(ctrl_c, divisor):
    steps = []
    with pytest.raises(KeyboardInterrupt) as caught, uninterrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("went on")
        steps.append(1 / divisor)
    assert steps[0] == "went on"
    assert isinstance(caught.value.__context__, ZeroDivisionError) == (divisor == 0)


def test_a_long_wait_for_a_thread_or_a_hook_names_the_loader(manager, arrays, monkeypatch):
    monkeypatch.setattr("dali_lifecycle._core.interrupts.STALL_SECONDS", 0.5)
    fetching = threading.Event()
    loader = manager.add(
        "slow", partial(reading, arrays), transform=lambda _: (fetching.set(), time.sleep(1))
    )
    manager.callbacks.append(callback := dl.Callback())
    callback.on_teardown = lambda *_: time.sleep(1)
    with pytest.warns(dl.LifecycleWarning) as caught, ThreadPoolExecutor(1) as pool:
        pool.submit(loader.run), fetching.wait(), manager.teardown()
    messages = [str(item.message) for item in caught]
    assert "another thread's call to <Loader 'slow'" in messages[0]
    assert '"slow" waits for an on_teardown hook' in messages[-1]


@pytest.mark.slow
@pytest.mark.parametrize("waiting_in", ["teardown", "run"])
def test_ctrl_c_ends_the_wait_for_a_callback_that_never_returns(arrays, waiting_in):
    code = """
        import os, signal, sys, threading
        import dali_lifecycle as dl
        from dali_lifecycle._core import interrupts
        from nvidia.dali import fn
        from tests.factories import small

        interrupts.STALL_SECONDS, interrupts.HOLD_SECONDS = 0.5, 0.2
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stuck = threading.Event()

        def forever(sample):
            if sample[0] >= 4:
                stuck.set(), threading.Event().wait()
            return sample

        @small
        def pipeline():
            return fn.python_function(fn.readers.numpy(file_root=sys.argv[1]), function=forever)

        manager = dl.PipelineManager()
        loader = manager.add("stuck", pipeline)
        loader.run(), stuck.wait()
        threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            getattr(loader, sys.argv[2])()
        except KeyboardInterrupt:
            print(manager.live)
    """
    result = script(code, arrays, waiting_in)
    assert result.stdout == "[]\n"
    assert ('The teardown of "stuck" waits' in result.stderr) == (waiting_in == "teardown")
