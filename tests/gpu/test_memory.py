"""The memory tools on the real libraries. Sizes on the card belong to the benchmarks."""

import pytest
import torch

import dali_lifecycle as dl

from ..support import script

pytestmark = pytest.mark.gpu
MIB = 2**20


def test_cupy_memory_that_torch_borrows():
    cupy = pytest.importorskip("cupy")
    dl.release_memory()
    borrowed = torch.from_dlpack(cupy.zeros(8 * MIB, cupy.uint8))
    own = torch.zeros(64 * MIB, dtype=torch.uint8, device="cuda")
    (holder,) = [holder for holder in dl.find_holders() if "DLPack" in holder.kind]
    assert holder.path.startswith("borrowed ") and holder.size == 8 * MIB
    assert dl.memory_usage().cupy.in_use == 8 * MIB and dl.release_memory().cupy == 0
    del borrowed, own
    assert dl.MemoryGuard("1GiB").step() == 0
    released = dl.release_memory()
    assert released.cupy == 8 * MIB and released.torch >= 64 * MIB


def test_a_guard_caps_cupy_and_torch_together():
    cupy = pytest.importorskip("cupy")
    guard = dl.MemoryGuard("100MiB")
    for size in range(20, 60):
        cupy.empty(size * MIB, cupy.uint8), torch.empty(size * MIB // 4, device="cuda")
        guard.step()
        assert dl.memory_usage().idle <= guard.limit
    assert 0 < guard.releases < 40


@pytest.mark.slow
def test_forgotten_dali_objects_are_named(videos):
    code = """
        import sys, torch
        import dali_lifecycle as dl
        from tests.gpu.test_factories import augmented

        pipeline = augmented(sys.argv[1:])
        output = pipeline.run()[0]
        views = {"first": torch.from_dlpack(pipeline.run()[0][0])}
        print(*dl.find_holders(), sep="\\n")
        del pipeline, output, views
        print(dl.find_holders())
    """
    assert script(code, *videos).stdout.splitlines() == [
        "pipeline: DALI pipeline, unknown",
        "output: DALI output, 1.7 MiB",
        "views['first']: torch tensor of another library's memory (DLPack), 0.4 MiB",
        "[]",
    ]
