"""The decisions behind a stream, which are pure functions."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_lifecycle.errors import BudgetError
from dali_lifecycle.video.decoding.capabilities import ASSUMED_CARD, NvdecCapabilities
from dali_lifecycle.video.decoding.config import BatchNeeds, DecoderSpec, Routes, choose_config
from dali_lifecycle.video.engine.read import readers_for
from dali_lifecycle.video.planning.shuffle import Permutation
from dali_lifecycle.video.sampling.pixels import LEVELS, OutputOptions
from dali_lifecycle.video.scanning.info import VideoInfo

MIB = 2**20
NEEDS = BatchNeeds(8, 19 * MIB, 16, 0, False)


def kind(height=720, width=1280, codec="h264"):
    return VideoInfo(0, width, height, codec, 0, 0, 0, "bt601", False, 8, "", 5)


def config(kinds, engines=7, decoders=None, budget=None):
    routes = Routes.of(Counter(kinds), NvdecCapabilities(engines, ASSUMED_CARD.limits))
    options = OutputOptions(LEVELS, None, False, decoders)
    return choose_config("a", NEEDS, routes, options, 16, budget)


@given(st.integers(1, 300), st.integers(0, 2**63))
def test_the_order_is_a_permutation(size, seed):
    order = Permutation(size, seed)
    assert sorted(order[place] for place in range(size)) == list(range(size))


def test_the_order_favours_no_place():
    firsts = [Permutation(10, seed)[0] for seed in range(3000)]
    assert all(240 < firsts.count(number) < 360 for number in range(10))


def test_the_number_of_decoders_follows_the_card_unless_it_is_set():
    assert [len(config([kind()], engines).decoders) for engines in (1, 3, 7)] == [2, 6, 14]
    assert len(config([kind()], decoders=3).decoders) == 3


def test_few_decoders_are_made_for_a_rare_large_size_or_codec():
    specs = config({kind(): 1000, kind(2160, 3840): 1, kind(codec="vp8"): 1}).decoders
    found = Counter((spec.codec, spec.width) for (spec,) in specs)
    assert found == {("h264", 3840): 3, ("h264", 1280): 11, ("vp8", 1280): 1}


SIDES = st.integers(80, 1000).map(lambda half: 2 * half)


@given(
    st.dictionaries(
        st.builds(kind, SIDES, SIDES, st.sampled_from(["h264", "vp9", "hevc"])),
        st.integers(1, 1000),
        min_size=1,
    ),
    st.integers(1, 16),
)
def test_any_number_of_decoders_can_take_every_video(kinds, count):
    decoders = config(kinds, decoders=count).decoders
    assert len(decoders) == count
    for info in kinds:
        assert any(spec.covers(DecoderSpec.of([info])) for specs in decoders for spec in specs)


@pytest.mark.parametrize("mib", [0, 5, 6, 30, 60, 100, 150, 300, 700, 1200, 3000])
def test_a_config_fits_its_budget_or_the_error_names_one_that_does(mib):
    try:
        chosen = config([kind()], budget=mib * MIB)
    except BudgetError as error:
        advised = int(str(error).split('"')[3].removesuffix("MiB"))
        assert advised > mib and config([kind()], budget=advised * MIB).threads
        with pytest.raises(BudgetError):
            config([kind()], budget=(advised - 1) * MIB)
    else:
        assert sum(chosen.parts(NEEDS).values()) <= chosen.ceiling(NEEDS) <= mib * MIB


@pytest.mark.parametrize(
    ("milliseconds", "cpu_milliseconds", "readers"),
    [
        (0, 0, 1),
        (0.5, 0.4, 1),
        (0.5, 0, 1),
        (5.4, 0.4, 4),
        (200, 0.4, 32),
        (12, 10, 5),
        (900, 900, 8),
    ],
)
def test_readers_are_added_only_where_they_help(milliseconds, cpu_milliseconds, readers):
    assert readers_for(milliseconds / 1000, cpu_milliseconds / 1000) == readers


def test_readers_that_only_wait_for_one_another_fall_back_to_one():
    count = 32
    for _ in range(3):
        count = readers_for(count * 0.001, 0.001)
    assert count == 1


@pytest.mark.parametrize("budget", [None, 1000 * MIB, 4000 * MIB])
def test_large_clips_get_more_room_and_are_shared_out(budget):
    large, routes = BatchNeeds(1, 185 * MIB, 81, 0, False), Routes.of({kind(): 1}, ASSUMED_CARD)
    limits = routes, OutputOptions(LEVELS), 16, budget, 2700 * MIB
    chosen, usual = choose_config("a", large, *limits), choose_config("a", NEEDS, *limits)
    assert (usual.further, usual.least_frames) == (0, NEEDS.clip_frames)
    assert (chosen.ahead, chosen.least_frames) == (1, 10)
    assert chosen.parts(large)["prefetched frames"] == (1 + chosen.further) * large.batch_bytes
    if budget is None:
        assert chosen.further == 13
    else:
        assert (
            bool(chosen.further) == (chosen.ceiling(large) <= budget / 2) == (budget > 1000 * MIB)
        )
