"""Comparing batches, counting resources, and running scripts."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def plain(value):
    """Tensors, at any depth, as something that == compares bit for bit."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return (
        value.dtype,
        tuple(value.shape),
        value.cpu().flatten().clone().view(torch.uint8).numpy().tobytes(),
    )


def with_bookmark(state, **changes):
    """A factory's state, as another rank or another release of DALI would have saved it."""
    return {**state, "bookmark": json.dumps(json.loads(state["bookmark"]) | changes)}


def resources():
    """Threads, descriptors and child processes."""
    tasks = list(Path("/proc/self/task").iterdir())
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    return (
        len(tasks),
        len(os.listdir("/proc/self/fd")),
        len(children.read_text().split()) if children.exists() else 0,
    )


def settles_to(before):
    """Whether resources fall back. The kernel lists a joined thread for a moment longer."""
    for _ in range(100):
        if all(now <= then for now, then in zip(resources(), before, strict=True)):
            return True
        time.sleep(0.02)
    return False


def python(*arguments, program=sys.executable, cwd=ROOT, status=0, **variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [program, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": paths, **variables},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def script(code, *arguments, **settings):
    return python("-c", textwrap.dedent(code), *arguments, **settings)


def torchrun(ranks, *arguments):
    return python(
        "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *arguments,
        GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1",
    )  # fmt: skip
