"""The core's pixel step against its oracle, and the oracle against floating point."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from dali_lifecycle.video.decoding import native
from dali_lifecycle.video.decoding import pixels as oracle
from dali_lifecycle.video.decoding.formats import PictureFormat
from dali_lifecycle.video.decoding.geometry import transform_of
from dali_lifecycle.video.sampling.pixels import (
    DTYPES,
    FORMATS,
    LAYOUTS,
    LEVELS,
    Pixels,
    plain_pixels,
)
from dali_lifecycle.video.sampling.plans import INTERPOLATIONS, View
from dali_lifecycle.video.scanning.info import VideoInfo

SIDES = st.integers(1, 40) | st.integers(1, 300)


def info_of(height, width, orientation=0, codec="h264"):
    return VideoInfo(1, width, height, codec, 30, 0, orientation, "bt601", False, 8, "", 4)


def noise(form, seed=0):
    """Planes whose rows are padded, as a decoder's are."""
    rng, kind = np.random.default_rng(seed), np.uint16 if form.depth > 8 else np.uint8
    chroma = -(-form.height >> form.chroma_row_shift), -(-form.width >> form.chroma_column_shift)
    return [
        rng.integers(0, 2**form.depth, (rows, columns + seed % 3), kind)[:, :columns]
        for rows, columns in (form[:2], chroma, chroma)
    ]


@st.composite
def edges(draw, length):
    whole = draw(st.booleans())
    start = draw(st.integers(0, length - 1) if whole else st.floats(0, length - 1))
    end = draw(st.integers(start + 1, length) if whole else st.floats(start + 1, length))
    return start, end


@st.composite
def cases(draw):
    info = info_of(
        draw(SIDES), draw(SIDES), draw(st.integers(0, 7)), draw(st.sampled_from(["h264", "mjpeg"]))
    )
    form = PictureFormat(
        *draw(st.just((info.height, info.width)) | st.tuples(SIDES, SIDES)),
        draw(st.sampled_from([8, 10, 12, 16])),
        *draw(st.sampled_from([(1, 1), (0, 1), (0, 0), (1, 0), (0, 2), (2, 2)])),
        draw(st.sampled_from(["bt601", "bt709", "bt2020", "YCgCo", "rgb", "gray"])),
        draw(st.booleans()),
        draw(st.sampled_from(["", "", "pq", "hlg"])),
    )
    (top, bottom), (left, right) = (draw(edges(side)) for side in info.upright_size)
    own_size = round(bottom - top), round(right - left)
    size = draw(st.just(own_size) | st.tuples(SIDES, SIDES))
    view = View(
        top,
        left,
        bottom,
        right,
        size,
        draw(st.booleans()),
        draw(st.booleans()),
        draw(st.sampled_from(INTERPOLATIONS)),
    )
    dtype, layout = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(LAYOUTS))
    pixels = Pixels(dtype, layout, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), ycbcr=draw(st.booleans()))
    pixels = draw(st.just(pixels) | st.sampled_from([plain_pixels(f, layout) for f in FORMATS]))
    return (
        noise(form, draw(st.integers(0, 99))),
        form,
        transform_of(view, info, form, pixels),
        pixels,
    )


@given(cases())
@settings(max_examples=600)
def test_the_core_gives_the_oracles_bytes(case):
    assert np.array_equal(native.finish_frame(*case), oracle.finish_frame(*case))


def test_a_turned_grey_frame_of_three_columns_is_not_taken_for_rgb():
    form, pixels = PictureFormat(3, 8, 8, 1, 1, "bt601", False, ""), plain_pixels("gray", "THWC")
    view = View(0, 0, 8, 3, (8, 3), False, False, "bilinear")
    for orientation in range(8):
        if (info := info_of(3, 8, orientation)).upright_size == (8, 3):
            case = noise(form), form, transform_of(view, info, form, pixels), pixels
            assert np.array_equal(native.finish_frame(*case), oracle.finish_frame(*case))


@pytest.mark.parametrize(("shape", "size"), [((2, 16384), (1, 1)), ((1, 1), (3, 16384))])
def test_the_largest_changes_of_scale(shape, size):
    form = PictureFormat(*shape, 8, 1, 1, "bt601", False)
    transform = transform_of(View(0, 0, *shape, size, False), info_of(*shape), form, LEVELS)
    case = noise(form), form, transform, LEVELS
    assert np.array_equal(native.finish_frame(*case), oracle.finish_frame(*case))


@given(st.tuples(SIDES, SIDES), st.tuples(st.integers(3, 200), st.integers(3, 200)))
def test_a_resize_is_torchs_antialiased_one(shape, size):
    form = PictureFormat(*shape, 8, 0, 0, "rgb", True)
    green, blue, red = planes = noise(form)
    transform = transform_of(View(0, 0, *shape, size, False), info_of(*shape), form, LEVELS)
    found = oracle.finish_frame(planes, form, transform, LEVELS).transpose(2, 0, 1)
    levels = torch.tensor(np.stack([red, green, blue]), dtype=torch.float64)[None]
    expected = interpolate(levels, size, mode="bilinear", antialias=True)[0].numpy()
    # At the border, torch leaves out the weights for which the core repeats the outermost sample.
    assert np.abs(found - expected)[:, 1:-1, 1:-1].max() < 0.65


@pytest.mark.parametrize("depth", [8, 10, 16])
@pytest.mark.parametrize("full_range", [False, True])
def test_every_grey_keeps_its_level(depth, full_range):
    levels, top = np.arange(256), 2**depth - 1
    luma = levels * top / 255 if full_range else (16 + levels * 219 / 255) * 2 ** (depth - 8)
    kind = np.uint16 if depth > 8 else np.uint8
    planes = [np.rint(luma).astype(kind)[None], *np.full((2, 1, 256), 2 ** (depth - 1), kind)]
    form = PictureFormat(1, 256, depth, 0, 0, "bt709", full_range)
    transform = transform_of(View(0, 0, 1, 256, (1, 256), False), info_of(1, 256), form, LEVELS)
    found = native.finish_frame(planes, form, transform, LEVELS)[0].astype(int)
    assert np.abs(found - levels[:, None]).max() == (depth == 8 and not full_range)
    assert found[0].tolist() == [0] * 3 and found[-1].tolist() == [255] * 3


def test_bt601_video_keeps_its_samples_as_ycbcr():
    form = PictureFormat(9, 30, 8, 0, 0, "bt601", False)
    pixels = Pixels(torch.uint8, "TCHW", (0, 0, 0), (1, 1, 1), ycbcr=True)
    transform = transform_of(View(0, 0, 9, 30, (9, 30), False), info_of(9, 30), form, pixels)
    assert np.array_equal(native.finish_frame(noise(form), form, transform, pixels), noise(form))


def test_the_core_refuses_a_view_that_leaves_its_picture():
    form = PictureFormat(8, 8, 8, 1, 1, "bt601", False)
    large = form._replace(height=10)
    transform = transform_of(View(0, 0, 10, 8, (4, 4), False), info_of(10, 8), large, LEVELS)
    with pytest.raises(RuntimeError, match="outside its picture"):
        native.finish_frame(noise(form), form, transform, LEVELS)
