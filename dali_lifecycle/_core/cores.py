"""This process's share of the machine's cores, and of its memory."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_RANKS_ON_THE_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def own_cores(root: Path = Path("/")) -> int:
    """The ranks on a node share the cores of their launcher, and the quota of their cgroup."""
    own = together = os.sched_getaffinity(0)
    with suppress(OSError):
        together = own | os.sched_getaffinity(os.getppid())
    return max(1, min(len(own), int(min(len(together), _quota(root)) / _ranks_on_the_node())))


def own_memory(root: Path = Path("/")) -> int:
    """In bytes. The ranks on a node share the machine's memory, and the limit of their cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup 2, and 1.
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits) // _ranks_on_the_node()


def _ranks_on_the_node() -> int:
    for name in _RANKS_ON_THE_NODE:
        # SLURM writes "4(x2)" for four tasks on each of two nodes.
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found[0])
    return 1


def _quota(root: Path) -> float:
    """In cores."""
    return min(map(_limit, _cgroups(root, "cpu")), default=math.inf)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            if not controllers or controller in controllers.split(","):
                top = root / "sys/fs/cgroup" / (controller if controllers else "")
                yield from (top / folder for folder in (group, *group.parents))


def _limit(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup 2, and 1.
        with suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
            return quota / period if quota > 0 else math.inf
    return math.inf
