"""Stand-ins for what a machine without a GPU lacks. tests/gpu has the real ones."""

import os
import sys
from types import ModuleType, SimpleNamespace

import pytest

from dali_lifecycle.memory import nvml


class FakePool:
    def __init__(self):
        self.used = self.idle = self.frees = 0

    def used_bytes(self):
        return self.used

    def free_bytes(self):
        return self.idle

    def free_all_blocks(self):
        self.idle, self.frees = 0, self.frees + 1


@pytest.fixture
def cupy(monkeypatch):
    module = ModuleType("cupy")
    pool = module.pool = FakePool()

    class ndarray:
        def __init__(self, size):
            self.nbytes, self.data = size, SimpleNamespace(mem=SimpleNamespace(size=size))
            pool.used += size

        def __del__(self):
            pool.used, pool.idle = pool.used - self.nbytes, pool.idle + self.nbytes

    module.ndarray, module.get_default_memory_pool = ndarray, lambda: pool
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.fixture
def pynvml(monkeypatch):
    """One card with 900 bytes in use, 500 of them by this process."""
    module = ModuleType("pynvml")
    module.NVMLError = type("NVMLError", (Exception,), {})
    module.processes = {os.getpid(): 500, 0: 400}
    module.nvmlInit = lambda: None
    module.nvmlDeviceGetCount = lambda: 1
    module.nvmlDeviceGetHandleByIndex = module.nvmlDeviceGetHandleByUUID = lambda key: "card"
    module.nvmlDeviceGetMemoryInfo = lambda card: SimpleNamespace(used=900)
    module.nvmlDeviceGetComputeRunningProcesses = lambda card: [
        SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in module.processes.items()
    ]
    monkeypatch.setitem(sys.modules, "pynvml", module)
    nvml._handles.cache_clear()
    yield module
    nvml._handles.cache_clear()
