"""Ctrl-C leaves no decoder behind, wherever it lands."""

import itertools
import signal
import sys
import threading

import pytest

import dali_lifecycle as dl
from dali_lifecycle._runtime import residency, session
from dali_lifecycle.plugin.pytorch import DALIGenericIterator
from dali_lifecycle.video.decoding import native

from ..reader.graphs import reading

OWNERSHIP = ("pool_create", "pool_add_decoder", "pool_stop", "pool_close", "pool_release_decoder")


class Pressing:
    """One of the core's libraries, which counts its pools and calls `after_a_call`."""

    def __init__(self, library, pools, after_a_call):
        self._library, self._pools, self._after_a_call = library, pools, after_a_call

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._library, name)(*arguments)
            self._pools.append({"pool_create": 1, "pool_free": -1}.get(name, 0))
            if name in OWNERSHIP and threading.current_thread() is threading.main_thread():
                self._after_a_call()
            return result

        return call


def with_loaders(manager, make):
    train, val = manager.add("train", make()), manager.add("val", make())
    train.run(), train.set_epoch(1), train.run(), val.run()


def with_sources(manager, videos):
    with_loaders(manager, lambda: dl.VideoSource(videos, frames=2, batch_size=2, decoders=2))


def with_pipelines(manager, videos):
    with_loaders(manager, lambda: reading(videos))


def with_iterators(manager, videos):
    keys, settings = ["video", "label", "start"], {"reader_name": "Reader", "manager": manager}
    train, val = (DALIGenericIterator(reading(videos), keys, **settings) for _ in range(2))
    next(train), next(val)
    manager.teardown()  # Python would drop a Ctrl-C that lands in an iterator's finaliser.


@pytest.mark.parametrize("work", [with_sources, with_pipelines, with_iterators])
def test_no_decoder_and_no_pool_is_left(videos, nvdec, monkeypatch, ctrl_c, work):
    """It lands as each call into the core returns. On a real card some of those take long."""

    def press_in_its_turn():
        if next(calls) == turn:
            signal.raise_signal(signal.SIGINT)

    pools = []
    core = native.Core(*(Pressing(each, pools, press_in_its_turn) for each in native.load()))
    monkeypatch.setattr(native, "load", lambda: core)
    monkeypatch.setattr("dali_lifecycle.video.decoding.config.DECODERS_AN_ENGINE", 0)
    for turn in itertools.count():
        calls = itertools.count()
        try:
            with dl.PipelineManager() as manager:
                work(manager, videos[:2])
        except KeyboardInterrupt:
            assert (nvdec.alive, sum(pools)) == (0, 0), turn
        else:
            break
    assert next(calls) == turn > 10 and nvdec.made


def test_no_decoder_is_lost_in_the_managers_own_lists(videos, nvdec, ctrl_c):
    """It lands where Python looks for signals: as a function starts, and as one in C returns."""

    def press_in_its_turn(frame, event, _):
        is_ours = frame.f_code.co_filename in (residency.__file__, session.__file__)
        if is_ours and event in ("call", "c_return") and next(places) == turn:
            signal.raise_signal(signal.SIGINT)

    source = dl.VideoSource(videos[:4], frames=2, batch_size=2, decoders=1)
    for turn in itertools.count():
        places = itertools.count()
        with dl.PipelineManager() as manager:
            loader = manager.add("data", source)
            loader.run()
            try:
                sys.setprofile(press_in_its_turn)
                loader.run(), loader.set_epoch(1), loader.run()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
        assert nvdec.alive == 0, turn
    assert next(places) == turn > 10
