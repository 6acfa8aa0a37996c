"""A seed gives the batches that it gave in the release that first made them."""

import numpy as np
import pytest
import torch

from . import clip_sources, factories, iterators, pictures, recipes, video_reader, video_sets
from .samples import like, pairs, recorded


@pytest.mark.parametrize(("release", "name"), pairs(recipes.NAMES))
def test_a_recipe(release, name):
    assert recipes.epochs(name) == like(recorded(release, "recipes")[name])


@pytest.mark.parametrize(("release", "name"), pairs(clip_sources.NAMES))
def test_a_clip_source(release, name):
    assert clip_sources.epochs(name) == like(recorded(release, "clip-sources")[name])


@pytest.mark.parametrize("name", video_sets.SETS)
def test_a_video_set(name):
    assert video_sets.describe(name) == recorded("0.2.0", "video-sets")[name]


@pytest.mark.parametrize("name", iterators.ITERATORS)
def test_an_iterator(name, numbered_arrays):
    assert iterators.epochs(name, numbered_arrays) == recorded("0.2.0", "iterators")[name]["epochs"]


@pytest.mark.parametrize("name", video_reader.READERS)
def test_the_video_reader(name):
    assert video_reader.by_shard(name) == recorded("0.3.0", "video-reader")["batches"][name]


def test_a_budget_changes_no_batch():
    found = recipes.epochs("training", memory_budget="4GiB")
    assert found == like(recorded("0.1.0", "recipes")["training"])


def test_the_types_of_a_batch(manager):
    batch = recipes.add(manager, "defaults").run()
    types = [batch[key].dtype for key in ("video", "label", "index", "start", "valid")]
    assert types == [torch.uint8, torch.int64, torch.int64, torch.int64, torch.bool]


@pytest.mark.parametrize(("release", "name"), pairs(factories.NAMES))
def test_a_factory(release, name, numbered_arrays):
    if not factories.is_comparable(name):
        pytest.skip("This release of DALI shuffles in another way.")
    assert factories.epochs(name, numbered_arrays) == recorded(release, "factories")[name]


@pytest.mark.parametrize("name", ["random crop in order", "scale jitter", "random_resized"])
def test_the_reading_forgives_three_levels(manager, name):
    random = np.random.default_rng(0)
    for batch in recipes.add(manager, name):
        sample = like(recipes.describe(name, batch))
        video = batch["video"].cpu().numpy().astype(int)
        tints = [np.reshape(tint, (3, 1, 1)) for tint in [(3, 3, 3), (3, -3, 3), (-3, 3, -3)]]
        for error in [*tints, random.integers(-3, 4, video.shape)]:
            changed = torch.from_numpy((video + error).clip(0, 255).astype(np.uint8))
            assert recipes.describe(name, {**batch, "video": changed}) == sample


@pytest.mark.parametrize("short_side", [48, 96, 110])
def test_the_reading_sees_a_pixel_a_flip_and_a_frame(short_side):
    size = short_side, round(short_side * 4 / 3)
    frames = np.stack([pictures.draw("steady.mp4", number, size) for number in range(3)])
    sample = like(list(pictures.read("steady.mp4", frames[:2, 5:37, 9:41])))
    for other in (
        frames[:2, 6:38, 9:41],
        frames[:2, 5:37, 8:40],
        frames[:2, 5:37, 40:8:-1],
        frames[1:, 5:37, 9:41],
    ):
        assert list(pictures.read("steady.mp4", other)) != sample
