"""VideoSource's extras, carried columns, weights and augment, and the states that it refuses."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from nvidia.dali import fn

import dali_lifecycle as dl

from .. import clips
from ..clips import samples
from ..support import plain

EXTRAS = ("frames", "times", "mask", "box", "flipped")


def test_extras_say_which_pixels_a_clip_has(manager, videos):
    framing = {"resize": 64, "crop": 40, "crop_mode": "random_resized", "hflip": 0.5}
    found = samples(videos[:8], frames=6, stride=3, shuffle=True, extras=EXTRAS, **framing)
    assert {bool(sample["flipped"]) for sample in found} == {False, True}
    listed = dl.VideoSet(videos)

    def again(sample, rng):
        video, flip = listed[sample["index"]], sample["flipped"]
        return {"video": dl.Clip(video, sample["frames"], box=sample["box"], size=40, hflip=flip)}

    cut = manager.add("again", dl.ClipSource(found, again, batch_size=8)).run()["video"].cpu()
    for sample, clip in zip(found, cut, strict=True):
        assert sample["frames"].tolist() == [0, 3, 6, 9, 11, 11]
        assert sample["mask"].tolist() == [True] * 4 + [False] * 2
        assert torch.allclose(sample["times"] * 30, sample["frames"].double())
        assert (clip.float() - sample["video"])[..., 2:-2, 2:-2].abs().max() <= 1


def test_columns_and_several_labels_reach_the_batch(manager, videos):
    rows = [
        {
            "file": videos[0],
            "tags": "run;jump",
            "text": "A {dog}",
            "score": 0.5,
            "id": 7,
            "xy": [1, 2],
        },
        {"file": videos[1], "tags": "", "text": "12", "score": 2, "id": 8, "xy": [3, 4]},
    ]
    columns = {
        "path": "file",
        "label": "tags",
        **{key: key for key in ("text", "score", "id", "xy")},
    }
    source = dl.VideoSource(rows, frames=1, batch_size=2, columns=columns, multi_label=";")
    batch = manager.add("data", source).run()
    assert batch["label"].dtype == torch.float32 and batch["label"].tolist() == [[1, 1], [0, 0]]
    assert batch["text"] == ["A {dog}", "12"] and batch["xy"].tolist() == [[1, 2], [3, 4]]
    assert (batch["score"].tolist(), batch["id"].tolist()) == ([0.5, 2], [7, 8])
    assert batch["id"].device == batch["video"].device


def test_weights_go_by_row_and_a_video_that_is_drawn_again_gives_another_clip(videos):
    rows, weights = ["gone.mp4", *videos[:3]], [9, 0, 1, 3]
    settings = {"frames": 2, "clips_per_video": 40, "shuffle": True, "skip_bad": True}
    found = samples(rows, weights=weights, batch_size=40, resize=16, **settings)
    counts = Counter(int(sample["index"]) for sample in found)
    assert len(found) == 120 and set(counts) == {2, 3} and 75 < counts[3] < 105
    assert {int(sample["start"]) for sample in found} == set(range(11))


def jitter(video):
    video = fn.brightness_contrast(video, brightness=fn.random.uniform(range=(0.5, 1)))
    return fn.noise.gaussian(fn.random_resized_crop(video, size=(24, 32)), stddev=5)


def test_the_draws_of_augment_survive_interruptions(videos):
    source = dl.VideoSource([videos[0]] * 10, frames=2, batch_size=4, augment=jitter)
    with dl.PipelineManager() as first, dl.PipelineManager() as second:
        a, b = first.add("data", source), second.add("data", source)
        whole = [*a, *a]
        clips_seen = {plain(clip) for batch in whole for clip in batch["video"]}
        assert len(clips_seen) == 20 and whole[0]["video"].shape == (4, 2, 3, 24, 32)
        a.reset()
        begun = a.run()
        b.load_state_dict(a.state_dict())
        b.peek_sample()
        assert plain([begun, *b]) == plain(whole[3:])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_augment_comes_after_the_flip_and_before_the_format(videos, dtype):
    floats = {} if dtype == torch.uint8 else {"mean": 0.4, "std": 0.2}
    settings = {"frames": 2, "crop": 64, "dtype": dtype, "layout": "CTHW", **floats}
    undone = samples(videos[:3], hflip=1, augment=lambda v: fn.flip(v, horizontal=1), **settings)
    assert plain(undone) == plain(samples(videos[:3], **settings))


def test_operators_with_one_seed_draw_alike(videos):
    def twice(video):
        for _ in range(2):
            video = fn.flip(video, horizontal=fn.random.coin_flip(seed=3))
        return video

    assert plain(samples(videos, frames=1, augment=twice)) == plain(samples(videos, frames=1))


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda video: (video, video), "one DALI data node"),
        (lambda video: fn.crop_mirror_normalize(video, output_layout="FCHW"), r"\(1, 3, .*FHWC"),
        (lambda video: fn.transpose(video, perm=[3, 0, 1, 2]), "must stay FHWC"),
        (lambda video: video.no_such_method(), "no_such_method"),
        (
            lambda video: fn.resize(video, resize_x=fn.random.uniform(range=(9, 99))),
            "different shapes",
        ),
    ],
)
def test_an_augment_that_cannot_work(videos, augment, message):
    with pytest.raises(dl.LifecycleError, match=message):
        samples(videos, frames=1, augment=augment)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: {"videos": rows[::-1]}, "list order has changed"),
        (lambda rows: {"shuffle": False}, "shuffle is False, but was True"),
        (lambda rows: {"weights": range(6)}, "weights"),
    ],
)
def test_a_state_is_refused_where_its_position_would_mean_other_samples(
    manager, videos, change, message
):
    settings = {"videos": videos[:6], "frames": 1, "batch_size": 2, "shuffle": True}
    saved = manager.add("saved", dl.VideoSource(**settings))
    changed = manager.add("changed", dl.VideoSource(**settings | change(videos[:6])))
    saved.run()
    with pytest.raises(dl.StateError, match=message):
        changed.load_state_dict(saved.state_dict())


def test_a_state_loads_on_moved_data_with_other_crops(manager, videos, tmp_path):
    moved = [shutil.copy(path, tmp_path / Path(path).name) for path in videos[:6]]
    settings = {"frames": 1, "batch_size": 2, "shuffle": True}
    saved = manager.add("saved", dl.VideoSource(videos[:6], **settings))
    other = manager.add("other", dl.VideoSource(moved, resize=64, **settings))
    first = clips.ids(saved.run())
    other.load_state_dict(saved.state_dict())
    assert sorted(first + [n for batch in other for n in clips.ids(batch)]) == list(range(6))
