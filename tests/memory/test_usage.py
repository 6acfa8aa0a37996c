"""`memory_usage`, `release_memory` and `MemoryGuard`."""

import gc
import sys
import traceback

import pytest
import torch

import dali_lifecycle as dl
from dali_lifecycle._core.sizes import parse_size
from dali_lifecycle.memory import nvml

from ..factories import shuffled


@pytest.mark.parametrize(
    ("size", "expected"),
    [("2GiB", 2**31), (" 1.5 mib", 3 * 2**19), ("500MB", 5 * 10**8), ("7", 7), (2e9, 2 * 10**9)],
)
def test_sizes(size, expected):
    assert parse_size("limit", size) == expected


@pytest.mark.parametrize("size", ["2 gigs", "2G", "-1GiB", "", -1, 0.5, True, None, float("nan")])
def test_bad_sizes(size):
    with pytest.raises(dl.ConfigurationError, match="2GiB"):
        dl.MemoryGuard(size)


@pytest.mark.parametrize("card", ["uuid", None])
def test_nvml_gives_this_process_or_in_a_container_the_card(pynvml, card):
    assert nvml.used_bytes(card) == 500
    pynvml.processes = {0: 900}
    assert nvml.used_bytes(card) == 900


def test_missing_nvml_costs_only_the_figures(pynvml, manager, arrays, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with manager.session(manager.add("data", shuffled(arrays)).name) as loader:
        assert len(list(loader)) == 3
    assert manager.reports[-1].peak_bytes is manager.reports[-1].freed_bytes is None
    assert dl.memory_usage().total is dl.release_memory().dali is None


@pytest.mark.cpu
def test_usage_by_owner(pynvml, cupy):
    kept, _ = cupy.ndarray(100), cupy.ndarray(30).nbytes
    usage = dl.memory_usage()
    assert (usage.cupy.in_use, usage.cupy.idle) == (kept.nbytes, 30)
    assert (usage.other, usage.total) == (370, 500) and "CuPy" in str(usage)


def test_a_release_collects_cycles_first(cupy):
    gc.disable()
    try:
        cycle = [cupy.ndarray(100)]
        cycle.append(cycle)
        del cycle
        assert dl.release_memory().cupy == 100
    finally:
        gc.enable()


@pytest.mark.cpu
def test_a_guard_releases_only_above_its_limit(cupy):
    guard, released = dl.MemoryGuard(250), []
    for _ in range(7):
        cupy.ndarray(100)
        released.append(guard.step())
    assert released == [0, 0, 300, 0, 0, 300, 0] and cupy.pool.frees == guard.releases == 2


@pytest.mark.parametrize(
    ("kind", "notes"), [(torch.cuda.OutOfMemoryError, 1), (ValueError, 0)], ids=["oom", "other"]
)
def test_out_of_memory_in_a_session_gains_one_note(manager, arrays, kind, notes):
    manager.add("data", shuffled(arrays))
    with pytest.raises(kind) as caught, manager.session("data"), manager.session("data"):
        raise kind("no room")
    assert "".join(traceback.format_exception(caught.value)).count("DALI and the rest") == notes
