"""Several gloo ranks on the loopback, with sizes that do not divide."""

import json
from collections import Counter
from itertools import chain

import pytest

import dali_lifecycle as dl

from ..clips import ids
from ..support import torchrun

pytestmark = pytest.mark.slow
SIZES = {"video": 26, "one video": 1, "factory": 10, "factory of one": 1}


def flat(ranks):
    return [number for batches in ranks for number in chain(*batches)]


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_share_each_epoch(manager, videos, arrays, tmp_path, count):
    alone = manager.add("alone", dl.VideoSource(videos, frames=1, batch_size=6, shuffle=True))
    before = ids(alone.run())
    (tmp_path / "state.json").write_text(json.dumps(alone.state_dict()))
    manager.close()
    torchrun(count, "-m", "tests.trainers.ranks_run", tmp_path, arrays, *videos)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(count)]

    for name, size in SIZES.items():
        for epoch in (0, 1):
            padded = [rank[name][epoch] for rank in ranks]
            assert len(set(map(len, padded))) == 1 and all(chain(*padded))
            assert set(flat(padded)) - {None} == set(range(size))
            unpadded = [rank[f"{name}, unpadded"][epoch] for rank in ranks]
            assert sorted(flat(unpadded)) == list(range(size))
    marked = Counter(flat(rank["video"][0] for rank in ranks))
    assert marked == Counter([*range(26), *[None] * {2: 0, 4: 2}[count]])

    for name in ("video", "factory"):
        assert flat(rank[name][0] for rank in ranks) != flat(rank[name][1] for rank in ranks)
        assert all(rank[f"{name}, from rank 0's state"] == rank[name][0][1:] for rank in ranks)
    after = [n for n in flat(rank["video, from other ranks"] for rank in ranks) if n is not None]
    assert sorted(before + after) == list(range(26))
    for rank in ranks:
        (warning,) = rank["warnings"]
        assert "does not shard" in warning


@pytest.mark.cpu
def test_both_trainers_resume_on_two_ranks(videos, tmp_path):
    torchrun(2, "-m", "tests.trainers.ddp_run", tmp_path, *videos)
    assert len(list(tmp_path.glob("trainer-4/checkpoint-3/dali_lifecycle_*.json"))) == 2
