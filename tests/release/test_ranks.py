"""The batches and states of three ranks, from one launch."""

import pytest

from . import factories, ranks_run
from .samples import RELEASES, like, recorded

pytestmark = pytest.mark.slow

ALL = ["recipes", "clip-sources", "factories"]
PARTS = {"0.1.0": ["recipes", "factories"], "0.2.0": ALL, "0.3.0": ALL}


def test_three_ranks(tmp_path):
    """One test, since xdist would repeat a shared launch in each of its workers."""
    seen = ranks_run.launch(tmp_path)
    for release in RELEASES:
        ranks = [rank[release] for rank in seen]
        check_batches(release, [rank["batches"] for rank in ranks])
        for rank, sample in zip(ranks, recorded(release, "three-ranks-states"), strict=True):
            assert rank["from its own state"] == like(sample["follows"]), release
            assert rank["from rank 0's state"] == like(sample["follows"]), release
            assert rank["from one rank"] == like(sample["from one rank"]), release


def check_batches(release, ranks):
    for part in PARTS[release]:
        for name, sample in recorded(release, f"three-ranks-{part}").items():
            if factories.is_comparable(name):
                assert [rank[part][name] for rank in ranks] == like(sample), name
