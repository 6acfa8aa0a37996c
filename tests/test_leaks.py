"""Promise 1: a loader that is not live holds nothing."""

import ctypes
import gc
import os
import signal
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle.video.decoding import native
from dali_lifecycle.video.engine.batch import Batch

from .factories import shuffled
from .reader.graphs import reading
from .support import plain, resources, script, settles_to

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@pytest.fixture(params=["factory", "video"])
def source(request, arrays, videos):
    if request.param == "factory":
        return shuffled(arrays)
    return dl.VideoSource(videos[:10], frames=4, batch_size=4, shuffle=True, resize=48)


@pytest.fixture
def idle(source):
    """The resources after a first use, which loads what stays. The collector is then off."""
    with dl.PipelineManager() as manager:
        plain(list(manager.add("data", source)))  # Copying tensors starts torch's own threads.
    gc.collect()
    gc.disable()
    yield resources()
    gc.enable()


def resident_mib():
    """DALI's Python description of a graph has cycles, so its few kB wait for the collector."""
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_200_cycles_leave_threads_descriptors_and_memory_flat(source, idle):
    # glibc raises these by itself, and then each thread's arena keeps megabytes that were freed.
    for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(threshold, 128 * 1024)
    with dl.PipelineManager("cpu") as manager:
        loader = manager.add("data", source)
        for cycle in range(220):
            if cycle == 20:
                before = resident_mib()
                gc.enable()
            next(iter(loader))
            loader.teardown()
        assert settles_to(idle)
        assert resident_mib() - before < 16


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, torch.cuda.OutOfMemoryError])
@pytest.mark.parametrize("inside_the_loader", [False, True])
def test_a_kept_traceback_pins_nothing(manager, source, idle, error, inside_the_loader):
    expected = plain(list(manager.add("undisturbed", source)))
    faults = [error()]

    def fail_once(batch):
        if faults and loader.position == 1:
            raise faults.pop()
        return batch

    loader = manager.add("data", source, transform=fail_once if inside_the_loader else None)
    batches, found = iter(loader), []
    with pytest.raises(error) as kept, manager.session("data"):
        for batch in batches:
            found.append(batch)
            if not inside_the_loader:
                fail_once(batch)
    assert manager.live == [] and settles_to(idle) and kept.tb is not None
    assert plain([*found, *batches]) == expected


@pytest.mark.parametrize("error", [dl.VideoError, KeyboardInterrupt])
def test_a_kept_traceback_pins_no_pipeline_with_our_reader(manager, videos, monkeypatch, error):
    loader = manager.add("data", reading(videos[:2]))
    plain(list(loader)), loader.teardown()
    idle = resources()
    monkeypatch.setattr(Batch, "delivered", Mock(side_effect=error))
    with pytest.raises(error) as kept:
        loader.run()
    assert manager.live == [] and settles_to(idle) and kept.tb is not None


def test_ctrl_c_at_any_moment(source, idle, monkeypatch, ctrl_c):
    def press(delay):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()

    def press_again(dropped):
        """Python drops a Ctrl-C that lands in a weak reference's callback."""
        if dropped.exc_type is KeyboardInterrupt:
            press(0.01)

    monkeypatch.setattr("sys.unraisablehook", press_again)
    with dl.PipelineManager() as manager:
        expected = plain(list(manager.add("undisturbed", source)))
        manager.teardown()  # The first Ctrl-C may come before "data" has taken its place.
        loader = manager.add("data", source)
        for delay in range(1, 30):
            loader.set_epoch(0)
            batches = iter(loader)
            with pytest.raises(KeyboardInterrupt) as kept, manager.session("data"):
                press(delay / 2000)
                list(batches)
                threading.Event().wait(5)
            assert manager.live == [] and settles_to(idle), kept.getrepr()
            position = loader.position
            assert plain(list(batches)) == expected[position:]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_while_the_core_looks_up_its_functions(
    manager, videos, monkeypatch, ctrl_c, presses
):
    def pressing_in(find):
        def pressed(name, address):
            for _ in range(presses * (name == b"avcodec_send_packet")):
                signal.raise_signal(signal.SIGINT)
            find(name, address)

        return lookup(pressed)

    loader = manager.add("data", dl.VideoSource(videos[:4], frames=4, batch_size=2))
    expected, lookup = plain(list(loader)), native.Lookup
    loader.teardown()
    loader.set_epoch(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "Lookup", pressing_in)
        loader.run()
    assert plain(list(loader)) == expected


def test_a_dropped_manager_frees_its_pipelines_without_the_collector(source, idle):
    manager = dl.PipelineManager()
    manager.add("data", source).run()
    assert resources() != idle
    del manager
    assert settles_to(idle)


@pytest.mark.slow
def test_a_script_that_forgets_close_exits_cleanly_and_silently(videos):
    result = script(
        """
        import sys
        from dali_lifecycle import PipelineManager, VideoSource
        from tests import factories

        managers = PipelineManager(), PipelineManager()
        managers[0].add("a", factories.parallel, epoch_size=10).run()
        managers[1].add("b", VideoSource(sys.argv[1:], frames=4, batch_size=2, resize=32)).run()
        """,
        *videos,
    )
    assert result.stdout == result.stderr == ""
