"""The batches and states of three ranks, from one launch."""

import pytest

from . import factories, ranks_run
from .samples import like, recorded

pytestmark = pytest.mark.slow


def test_three_ranks(tmp_path):
    """One test, since xdist would repeat a shared launch in each of its workers."""
    seen = ranks_run.launch(tmp_path)
    for part in ("recipes", "factories"):
        for name, ranks in recorded(f"three-ranks-{part}").items():
            if factories.is_comparable(name):
                assert [rank[part][name] for rank in seen] == like(ranks), name
    for rank, sample in zip(seen, recorded("three-ranks-states"), strict=True):
        assert rank["from its own state"] == like(sample["follows"])
        assert rank["from rank 0's state"] == like(sample["follows"])
        assert rank["from one rank"] == like(sample["from one rank"])
