"""What each rank of test_ranks.py does. It writes what it saw to FOLDER/RANK.json.

torchrun -m tests.trainers.ranks_run FOLDER ARRAYS VIDEOS...
"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import dali_lifecycle as dl

from .. import factories
from ..clips import ids

folder, arrays, videos = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
# The loaders are made before the process group, as they are under a trainer.
manager = dl.PipelineManager()
source = partial(dl.VideoSource, frames=1, batch_size=6, shuffle=True)
sources = {
    "video": source(videos),
    "one video": source(videos[:1]),
    "factory": partial(factories.sharded, arrays),
    "factory of one": partial(factories.sharded, arrays, files=["0.npy"]),
}
for name, made in sources.items():
    manager.add(name, made)
    manager.add(f"{name}, unpadded", made, pad_shards=False)
dist.init_process_group("gloo")


def numbers(batch):
    """Stand-ins that a batch marks as such are None."""
    if isinstance(batch, tuple):
        return factories.numbers([batch])
    return [number if ok else None for number, ok in zip(ids(batch), batch["valid"], strict=True)]


def one_pass(name):
    found = []
    for batch in manager[name]:
        found.append(numbers(batch))
        if "unpadded" not in name:
            dist.all_reduce(torch.ones(1))  # Hangs unless all ranks take equal steps.
    assert manager[name].position == len(manager[name])
    return found


seen = {name: [one_pass(name), one_pass(name)] for name in manager}

for name in ("video", "factory"):
    manager[name].set_epoch(0)
    manager.run(name)
    states = [manager[name].state_dict()]
    dist.broadcast_object_list(states)
    manager[name].teardown()
    manager[name].load_state_dict(states[0])
    seen[f"{name}, from rank 0's state"] = one_pass(name)

if (folder / "state.json").exists():
    manager["video"].load_state_dict(json.loads((folder / "state.json").read_text()))
    seen["video, from other ranks"] = one_pass("video")

with warnings.catch_warnings(record=True) as caught:
    list(manager.add("unsharded", factories.shuffled(arrays)))
seen["warnings"] = [str(warning.message) for warning in caught]

(folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
manager.close()
dist.destroy_process_group()
