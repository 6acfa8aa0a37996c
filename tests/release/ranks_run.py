"""What each of three ranks does. It writes what it saw to FOLDER/RANK.json.

torchrun -m tests.release.ranks_run FOLDER [--record]
"""

import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

import dali_lifecycle as dl

from ..support import torchrun
from . import factories, recipes, states
from .samples import recorded

RANKS = 3


def launch(folder, *flags):
    """What each rank saw. `folder` must be empty."""
    (folder / "arrays").mkdir()
    factories.write_arrays(folder / "arrays")
    torchrun(RANKS, "-m", __name__, folder, *flags)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def main(folder, recording):
    warnings.simplefilter("error", dl.LifecycleWarning)
    dist.init_process_group("gloo")
    rank, arrays = dist.get_rank(), folder / "arrays"
    alone = recorded("states")["state"]
    seen = {
        "recipes": {name: recipes.epochs(name) for name in recipes.RECIPES},
        "factories": {name: factories.epochs(name, arrays) for name in factories.SHARDED},
        "from one rank": states.resume(arrays, states.video_only(alone)),
    }
    if recording:
        seen["state"], seen["follows"] = states.stop_in_mid_epoch(arrays)
    else:
        saved = [entry["state"] for entry in recorded("three-ranks-states")]
        seen["from its own state"] = states.resume(arrays, saved[rank])
        seen["from rank 0's state"] = states.resume(arrays, saved[0])
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--record" in sys.argv)
