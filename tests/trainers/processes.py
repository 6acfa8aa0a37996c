"""Real processes, alone or as gloo ranks. They are forked after the imports, which take long."""

import multiprocessing
import os
import pickle
import tempfile
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from dali_lifecycle import LifecycleWarning

IMPORTS = ["dali_lifecycle.lightning", "dali_lifecycle.transformers", "torch._dynamo"]


def launch(ranks, function, *arguments, status=0):
    """What `function` returns on each rank. With a `status`, some rank must end with that."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    with tempfile.TemporaryDirectory() as folder:
        shared = ranks, Path(folder), dict(os.environ), function, arguments
        processes = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            deadline, running = time.monotonic() + 200, processes
            while running and not any(process.exitcode for process in processes):
                assert wait([p.sentinel for p in running], deadline - time.monotonic()), (
                    "They hang."
                )
                running = [process for process in running if process.is_alive()]
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        if status:
            assert status in codes
            return None
        assert codes == [0] * ranks
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def _rank(rank, ranks, folder, environment, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", LifecycleWarning)
    if ranks > 1:
        # These are what torchrun sets.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", OMP_NUM_THREADS="1")
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
    (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    if ranks > 1:
        dist.barrier()
