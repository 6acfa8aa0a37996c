"""This process's share of the cores."""

import os

import pytest

from dali_lifecycle._core.cores import own_cores, own_memory

V2, V1 = "0::/job/step", "4:memory:/x\n3:cpu,cpuacct:/job"


@pytest.mark.parametrize(
    ("own", "launcher", "variables", "cgroup", "limits", "cores"),
    [
        (64, 64, {}, V2, {}, 64),
        (4, 64, {}, V2, {}, 4),
        (64, 64, {"LOCAL_WORLD_SIZE": "8"}, V2, {}, 8),
        (32, 32, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, V2, {}, 8),
        (16, 64, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, V2, {}, 16),
        (32, 64, {"LOCAL_WORLD_SIZE": "8"}, V2, {}, 8),
        (2, 2, {"LOCAL_WORLD_SIZE": "8"}, V2, {}, 1),
        (64, 64, {"LOCAL_WORLD_SIZE": "0"}, V2, {"job/step/cpu.max": "max 100000\n"}, 64),
        (64, 64, {"LOCAL_WORLD_SIZE": "2"}, V2, {"job/cpu.max": "1200000 100000\n"}, 6),
        (64, 64, {}, V2, {"cpu.max": "50000 100000\n"}, 1),
        (64, 64, {}, V1, {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100\n"}, 3),
        (64, 64, {}, V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 64),
    ],
)
def test_the_share(tmp_path, monkeypatch, own, launcher, variables, cgroup, limits, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in {**files, "proc/self/cgroup": cgroup}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launcher if pid else own)))
    assert own_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("cgroup", "name"), [(V2, "job/memory.max"), (V1, "memory/x/memory.limit_in_bytes")]
)
def test_ranks_share_the_memory_of_their_cgroup(tmp_path, monkeypatch, cgroup, name):
    for path, text in {f"sys/fs/cgroup/{name}": "8000\n", "proc/self/cgroup": cgroup}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "4"})
    assert own_memory(tmp_path) == 2000
