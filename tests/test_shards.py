from hypothesis import given
from hypothesis import strategies as st

from dali_lifecycle._core.epochs import epoch_size_of, places_in_batch

SIZES = st.integers(1, 200), st.integers(1, 9), st.integers(1, 9)


@given(*SIZES)
def test_padded_ranks_take_equal_steps_with_the_fewest_repeats(size, batch, ranks):
    extents = [
        epoch_size_of(size, batch, r, ranks, drop_last=False, pad=True) for r in range(ranks)
    ]
    steps = -(-size // (batch * ranks))
    assert {extent.batches for extent in extents} == {steps}
    assert sum(e.samples for e in extents) == max(size, ranks * ((steps - 1) * batch + 1))


@given(*SIZES)
def test_unpadded_ranks_have_each_place_once(size, batch, ranks):
    places = []
    for rank in range(ranks):
        extent = epoch_size_of(size, batch, rank, ranks, drop_last=False, pad=False)
        for position in range(extent.batches):
            found = places_in_batch(size, batch, rank, ranks, position)
            assert len(found) == extent.size_of_batch(position) > 0
            places += found
    assert sorted(places) == list(range(size))


@given(*SIZES, st.booleans())
def test_drop_last_leaves_only_whole_batches(size, batch, ranks, pad):
    for rank in range(ranks):
        extent = epoch_size_of(size, batch, rank, ranks, drop_last=True, pad=pad)
        assert not pad or extent.batches == size // (batch * ranks)
        for position in range(extent.batches):
            assert len(places_in_batch(size, batch, rank, ranks, position)) == batch
