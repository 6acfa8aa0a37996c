"""Our reader beside DALI's: as recorded from DALI 2.4 on a GPU and, on a GPU, as it runs."""

import gzip
import json
from random import Random

import numpy as np
import nvidia.dali
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_lifecycle import fn
from dali_lifecycle.pipelines.reader.resize import view_of

from ..support import ROOT
from . import cases
from .graphs import DEVICE, stamps

RECORDINGS = json.loads(
    gzip.decompress((ROOT / "tests/samples/dali-2.4-reader.json.gz").read_bytes())
)
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_recorded_argument_sets(among_videos, part):
    for recording in RECORDINGS[part::PARTS]:
        case, dalis = recording["case"], recording["dali"]
        found, sequences = cases.observe(fn, case, DEVICE)
        cases.assert_same_facts(case, found, dalis)
        if sequences:
            means = np.array([frames[0].mean((0, 1)) for frames in sequences])
            assert np.abs(means - dalis["means"]).mean() < 2, case
        if dalis.get("stamps"):
            assert [list(map(list, stamps(each))) for each in sequences] == dalis["stamps"], case


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_random_argument_sets(among_videos, seed):
    random = Random(seed)
    for case in (cases.random_case(random) for _ in range(15)):
        dalis, expected = cases.observe(nvidia.dali.fn, case, "gpu")
        found, sequences = cases.observe(fn, case, "gpu")
        cases.assert_same_facts(case, found, dalis)
        for number, (ours, theirs) in enumerate(zip(sequences, expected, strict=True)):
            assert np.abs(ours - theirs).mean() < 2, (case, f"sequence {number}")


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(91, 400), st.integers(91, 400))
def test_the_engines_view_is_what_dalis_resize_shows(seed, height, width):
    resize = cases.random_resize(Random(seed))
    if "interp_type" in resize:
        resize["interp_type"] = getattr(nvidia.dali.types, resize["interp_type"])
    view = view_of(resize, (height, width))
    if view is None:
        flips = resize.get("resize_y", 0) < 0 or "roi_relative" in resize
        assert flips or resize.keys() & {"interp_type", "antialias"}
        return
    # Each pixel holds its own place, so the result tells which box was shown.
    places = np.stack(np.mgrid[:height, :width], -1).astype(np.float32) + 0.5
    with nvidia.dali.Pipeline(1, 1, None, prefetch_queue_depth=1) as pipeline:
        picture = fn.external_source(lambda: [places], layout="HWC")
        pipeline.set_outputs(fn.resize(picture, **resize))
    shown = np.array(pipeline.run()[0][0])
    assert shown.shape[:2] == view.size
    row, column = (side // 4 for side in view.size)
    left, right = (view.right, view.left) if view.mirrored else (view.left, view.right)
    y = view.top + (view.bottom - view.top) * (row + 0.5) / view.size[0]
    x = left + (right - left) * (column + 0.5) / view.size[1]
    assert shown[row, column] == pytest.approx((y, x), abs=0.1)
