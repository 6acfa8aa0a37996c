"""The decisions behind a stream, which are pure functions."""

import array
import itertools

import pytest
from dali_lifecycle.video.batching.assembly import even_runs
from dali_lifecycle.video.decoding.footprint import Demand, choose_layout
from dali_lifecycle.video.decoding.kinds import Kind
from dali_lifecycle.video.decoding.routes import RARE, Routes
from dali_lifecycle.video.planning.order import Permutation
from dali_lifecycle.video.planning.reads import BatchPlan, DecodeRequest, cut
from dali_lifecycle.video.planning.schedule import hardware_lanes
from dali_lifecycle.video.planning.windows import next_window
from hypothesis import given
from hypothesis import strategies as st

from dali_lifecycle.errors import BudgetError
from dali_lifecycle.video.decoding.capabilities import ASSUMED_CARD
from dali_lifecycle.video.index.catalog import Video
from dali_lifecycle.video.index.info import VideoInfo
from dali_lifecycle.video.planning.epoch import Clip

MIB = 2**20
DEMAND = Demand(19 * MIB, 27 * MIB, 3 * MIB, MIB // 7, 3 * MIB, interval=60, length=16)


def info(keys=(0,), width=1280):
    packed = array.array("I", keys).tobytes()
    return VideoInfo(
        300, width, 720, "h264", 30, 0, "bt601", False, 8, 0, 0, True, "", 0, 0, 4, packed, b""
    )


@given(st.integers(1, 300), st.integers(0, 2**63))
def test_the_order_is_a_permutation(size, seed):
    order = Permutation(size, seed)
    assert sorted(order[place] for place in range(size)) == list(range(size))


def test_the_order_favours_no_place():
    firsts = [Permutation(10, seed)[0] for seed in range(3000)]
    assert all(240 < firsts.count(number) < 360 for number in range(10))


@given(
    st.sets(st.integers(0, 299), min_size=1),
    st.sets(st.integers(1, 299)),
    st.integers(1, 70),
    st.sampled_from([None, 1, 2, 5]),
)
def test_reads_cover_the_wanted_frames_in_order_and_within_the_length(wanted, keys, length, step):
    reads = cut(sorted(wanted), info([0, *sorted(keys)]), length, step)
    frames = [frame for read in reads for frame in read]
    assert frames == sorted(set(frames)) and wanted <= set(frames)
    assert all(len(read) <= length and {read[0], read[-1]} <= wanted for read in reads)


def test_reading_in_order_cuts_at_key_frames_so_that_nothing_is_decoded_twice():
    reads = cut(list(range(288)), info(range(0, 300, 60)), 60, 1)
    assert [read[0] for read in reads] == [0, 60, 120, 180, 240]


@given(st.lists(st.integers(0, 30), min_size=1).map(sorted))
def test_runs_spell_their_places(places):
    spelt = []
    for run, count in even_runs(places):
        chosen = list(range(31)[run])
        spelt += chosen if len(chosen) == count else chosen * count
    assert spelt == places


def test_the_number_of_decoders_follows_the_card_unless_it_is_set():
    assert [choose_layout("a", DEMAND, n, None, None).lanes for n in (1, 3, 7)] == [2, 5, 12]
    assert choose_layout("a", DEMAND, 7, 3, None).lanes == 3


@given(st.integers(0, 3000))
def test_a_layout_fits_its_budget_or_no_layout_does(mib):
    try:
        layout = choose_layout("a", DEMAND, 7, None, mib * MIB)
    except BudgetError as error:
        assert mib < 102 and '"102MiB"' in str(error)
    else:
        assert sum(DEMAND.parts(layout).values()) <= DEMAND.ceiling(layout) <= mib * MIB


def test_videos_for_the_cpu_alone_need_room_for_their_uploads():
    demand = Demand(19 * MIB, length=16, uploads=True)
    with pytest.raises(BudgetError, match=r'Uploading .* "28MiB" or more\.$'):
        choose_layout("a", demand, 7, None, 27 * MIB)
    layouts = [choose_layout("a", demand, 7, None, mib * MIB) for mib in (28, 47)]
    assert [layout.ahead for layout in layouts] == [False, True]


def test_small_reads_are_prefetched_as_deep_as_the_budget_allows():
    demand = Demand(19 * MIB, 5 * MIB, MIB // 4, MIB // 7, MIB, interval=60, length=16)
    layouts = [choose_layout("a", demand, 7, None, mib * MIB) for mib in (430, 500, 2000)]
    assert [(layout.lanes, layout.depth) for layout in layouts] == [(14, 1), (14, 2), (14, 4)]


def test_much_work_is_shared_evenly_and_little_gets_few_decoders():
    read = DecodeRequest(Video(0, "a", 0, info(), None, 0, 300), None, range(30, 46), True)
    lanes = hardware_lanes([read] * 2000, 14)
    assert all(120 < lanes.count(lane) < 165 for lane in range(14))
    assert len(set(hardware_lanes([read] * 4, 14))) <= 2


@pytest.mark.parametrize(
    ("files", "frames", "batches"), [(9000, 300, 512), (9000, 9000, 256), (20, 100_000, 512)]
)
def test_only_many_long_files_end_a_window_early(files, frames, batches):
    long = info()._replace(frames=frames)
    videos = itertools.cycle(Video(n, str(n), 0, long, None, 0, frames) for n in range(files))
    plans = (
        BatchPlan(number, [Clip(next(videos), (0,), None, True) for _ in range(8)])
        for number in itertools.count()
    )
    assert len(next_window(plans, 512, 14)) == batches == next(plans).number


def test_rare_sizes_go_to_the_cpu_when_there_are_more_than_engines():
    kinds = [Kind(info(width=640 + 16 * number), 1000 // (number + 1)) for number in range(10)]
    for long_reads, expected in ((False, [""] * 7 + [RARE] * 3), (True, [""] * 10)):
        routes = Routes.of(kinds, ASSUMED_CARD, long_reads)
        assert [routes.slow_reason(kind.info) for kind in kinds] == expected
