"""Resizing, cropping, mirroring and scaling, against the same done by hand."""

import numpy as np
import pytest
import torch

from .. import clips
from ..clips import samples

HEIGHT, WIDTH = 96, 160


def write_map(path, turns=0):
    """Red rises to the right and green downwards, so a pixel tells where it came from."""
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    picture = np.stack([40 + columns, 30 + 2 * rows, np.full_like(rows, 128)], -1).astype(np.uint8)
    return clips.encode(path, [picture] * 4, turns=turns, options={"crf": "4"})


@pytest.fixture(scope="module", params=[0, 1, 2, 3], ids="{} turns".format)
def chart(request, tmp_path_factory):
    return [write_map(tmp_path_factory.mktemp("map") / "map.mp4", request.param)]


def box(sample):
    """Top, left, bottom and right of what each frame shows. A mirror swaps left and right."""
    boxes = []
    for frame in sample["video"].double().numpy():
        edges = []
        for profile in ((frame[1].mean(1) - 30) / 2, frame[0].mean(0) - 40):
            centres = (np.arange(len(profile)) + 0.5) / len(profile)
            slope, first = np.polyfit(centres, profile + 0.5, 1)
            edges.append((first, first + slope))
        boxes.append(np.transpose(edges).flatten())
    assert np.ptp(boxes, axis=0).max() < 1, "the frames of a clip share every draw"
    return boxes[0]


@pytest.mark.parametrize(
    ("settings", "size", "boxes"),
    [
        ({}, (96, 160), [(0, 0, 96, 160)]),
        ({"resize": 48}, (48, 80), [(0, 0, 96, 160)]),
        ({"resize": (30, 200)}, (30, 200), [(0, 0, 96, 160)]),
        ({"crop": (40, 60)}, (40, 60), [(28, 50, 68, 110)]),
        ({"resize": 48, "crop": 32}, (32, 32), [(16, 48, 80, 112)]),
        ({"crop": 64, "hflip": 1}, (64, 64), [(16, 112, 80, 48)]),
        (
            {"resize": 48, "crop": 48, "crop_mode": "three"},
            (48, 48),
            [(0, 0, 96, 96), (0, 32, 96, 128), (0, 64, 96, 160)],
        ),
        (
            {"resize": (192, 80), "crop": 80, "crop_mode": "three"},
            (80, 80),
            [(0, 0, 40, 160), (28, 0, 68, 160), (56, 0, 96, 160)],
        ),
    ],
)
def test_positions(chart, settings, size, boxes):
    found = samples(chart, frames=2, **settings)
    assert {sample["video"].shape for sample in found} == {(2, 3, *size)}
    np.testing.assert_allclose([box(sample) for sample in found], boxes, atol=2.5)


def test_ten_clips_by_three_crops(long_video):
    settings = {"frames": 4, "stride": 3, "clips_per_video": 10, "resize": 48}
    whole = samples([long_video], **settings)
    found = samples([long_video], crop=48, crop_mode="three", **settings)
    assert [clips.numbers(s["video"])[0] for s in whole] == list(range(0, 100, 10))
    assert len(found) == 30
    for number, sample in enumerate(found):
        clip, left = whole[number // 3], 8 * (number % 3)
        assert sample["start"] == clip["start"]
        assert torch.equal(sample["video"], clip["video"][..., left : left + 48])


def test_a_crop_without_resize_is_not_resampled(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    video = [clips.encode(tmp_path / "noise.mp4", [noise] * 2)]
    (whole,) = samples(video, frames=2)
    windows = whole["video"].unfold(2, 17, 1).unfold(3, 17, 1).permute(2, 3, 0, 1, 4, 5)
    corners = set()
    for crop in samples(
        video, frames=2, crop=17, crop_mode="random", clips_per_video=12, hflip=0.5
    ):
        either = [(windows == c).flatten(2).all(2) for c in (crop["video"], crop["video"].flip(3))]
        ((mirrored, *corner),) = torch.stack(either).nonzero().tolist()
        corners.add((mirrored, *corner))
    assert len(corners) == 12 and {corner[0] for corner in corners} == {0, 1}


def test_a_random_short_side(chart):
    settings = {"resize": range(48, 97), "crop": 40, "crop_mode": "random", "clips_per_video": 24}
    top, left, bottom, right = np.transpose([box(s) for s in samples(chart, frames=2, **settings)])
    np.testing.assert_allclose(bottom - top, right - left, atol=3)
    assert 38 < (bottom - top).min() < 48 and 66 < (bottom - top).max() < 82
    assert np.ptp(left) > 50 and left.min() > -2.5 and right.max() < WIDTH + 2.5


def test_random_resized_crops_keep_to_scale_and_ratio(chart):
    settings = {"crop": 32, "crop_mode": "random_resized", "scale": (0.1, 0.3), "ratio": (1, 2)}
    found = samples(chart, frames=2, clips_per_video=24, **settings)
    top, left, bottom, right = np.transpose([box(sample) for sample in found])
    scale = (bottom - top) * (right - left) / (HEIGHT * WIDTH)
    ratio = (right - left) / (bottom - top)
    assert 0.09 < scale.min() < 0.15 and 0.25 < scale.max() < 0.32
    assert 0.93 < ratio.min() < 1.3 and 1.7 < ratio.max() < 2.1


@pytest.mark.parametrize("layout", ["TCHW", "THWC", "CTHW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floats_and_layouts(long_video, layout, dtype):
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.4])
    (levels,) = samples([long_video], frames=2, layout="THWC")
    (found,) = samples([long_video], frames=2, layout=layout, dtype=dtype, mean=mean, std=std)
    expected = ((levels["video"] / 255 - mean) / std).permute(*map("THWC".index, layout))
    assert found["video"].is_contiguous()
    torch.testing.assert_close(found["video"], expected.to(dtype))
