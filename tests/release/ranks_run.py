"""What each of three ranks does. It writes what it saw to FOLDER/RANK.json.

torchrun -m tests.release.ranks_run FOLDER [RELEASE_TO_RECORD]
"""

import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

import dali_lifecycle as dl

from ..support import torchrun
from . import clip_sources, factories, recipes, states
from .samples import RELEASES, recorded

RANKS = 3


def launch(folder, *arguments):
    """What each rank saw, by release. `folder` must be empty."""
    (folder / "arrays").mkdir()
    factories.write_arrays(folder / "arrays")
    torchrun(RANKS, "-m", __name__, folder, *arguments)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def batches(release, arrays):
    return {
        "recipes": {name: recipes.epochs(name) for name in recipes.NAMES[release]},
        "clip-sources": {name: clip_sources.epochs(name) for name in clip_sources.NAMES[release]},
        "factories": {name: factories.epochs(name, arrays) for name in factories.SHARDED[release]},
    }


def see(release, arrays, recording):
    alone = states.video_only(release, recorded(release, "states")["state"])
    seen = {"batches": batches(release, arrays)}
    seen["from one rank"] = states.resume(release, arrays, alone)
    if recording:
        seen["state"], seen["follows"] = states.stop_in_mid_epoch(release, arrays)
    else:
        saved = [entry["state"] for entry in recorded(release, "three-ranks-states")]
        seen["from its own state"] = states.resume(release, arrays, saved[dist.get_rank()])
        seen["from rank 0's state"] = states.resume(release, arrays, saved[0])
    return seen


def main(folder, to_record):
    warnings.simplefilter("error", dl.LifecycleWarning)
    dist.init_process_group("gloo")
    seen = {it: see(it, folder / "arrays", bool(to_record)) for it in to_record or RELEASES}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
