"""Batches that a user's `collate` makes of samples that differ in shape."""

import dataclasses
import threading
from collections import UserDict

import numpy as np
import pytest
import torch
from nvidia.dali import fn
from torch.utils.data import default_collate

import dali_lifecycle as dl

from ..clips import stamps
from ..support import plain


def own_shape(video, rng):
    clip = dl.Clip(video, range(1 + video.row % 3), size=(32 + 16 * (video.row % 2), 64))
    return {"video": clip, "row": video.row, "tokens": np.arange(video.row)}


def packed(samples, generator):
    return {
        "pixels": torch.cat([sample["video"].flatten() for sample in samples]),
        "row": torch.tensor([sample["row"] for sample in samples]),
        "noise": torch.rand(len(samples), generator=generator),
    }


def source(videos, sample=own_shape, **settings):
    return dl.ClipSource(dl.VideoSet(videos), sample, **{"batch_size": 4, **settings})


def test_each_sample_has_its_own_shape_and_values(videos, route):
    with dl.PipelineManager(route) as manager:
        loader = manager.add("data", source(videos[:10], collate=list))
        batches = list(loader)
    assert list(map(len, batches)) == [4, 4, 2] and len(loader) == 3
    for row, sample in enumerate(sample for batch in batches for sample in batch):
        assert stamps(sample["video"]) == [(row, frame) for frame in range(1 + row % 3)]
        assert sample["video"].shape[2:] == (32 + 16 * (row % 2), 64)
        assert sample["valid"] is True and sample["tokens"].tolist() == list(range(row))


def test_torchs_collate_gives_the_usual_batch(manager, videos):
    def views(video, rng):
        clips = [dl.Clip(video, [rng.integers(12)], size=side) for side in (16, 24)]
        return {"views": clips, "more": {"label": video.row, "array": rng.random(2)}}

    settings = {"shuffle": True, "dtype": torch.float16, "layout": "CTHW"}
    usual = manager.add("usual", source(videos[:6], views, **settings))
    own = manager.add("own", source(videos[:6], views, collate=default_collate, **settings))
    assert plain(list(own)) == plain(list(usual))
    assert plain(own.peek_sample()) == plain(usual.peek_sample())


def test_collate_runs_on_the_loops_thread_before_the_transform(manager, videos):
    def collate(samples):
        return UserDict(thread=threading.current_thread(), count=torch.tensor(len(samples)))

    loader = manager.add("data", source(videos, collate=collate), transform=lambda batch: [batch])
    (batch,) = loader.run()
    assert type(batch) is UserDict and batch["thread"] is threading.current_thread()
    assert batch["count"] == 4 and batch["count"].device == loader.placement.device


@pytest.mark.parametrize("budget", [None, "80MiB"])
def test_peeks_and_resumes_change_nothing(videos, budget):
    def augment(clips):
        return fn.brightness(clips, brightness=fn.random.uniform(range=(0.5, 1.0)))

    clips = source(videos[:10], collate=packed, shuffle=True, augment=augment)
    with dl.PipelineManager(memory_budget=budget) as manager:
        whole, cut, resumed = (manager.add(name, clips) for name in "abc")
        expected, first = list(whole), cut.run()
        peeked = cut.peek_sample()
        resumed.load_state_dict(cut.state_dict())
        assert plain([first, *resumed]) == plain(expected) == plain([first, cut.run(), cut.run()])
        assert whole.estimate().batch == 4 * (3 * 3 * 48 * 64 + 9 * 8)  # With 9 tokens.
    assert peeked["row"] == expected[1]["row"][0]
    assert torch.equal(peeked["pixels"], expected[1]["pixels"])


@pytest.mark.parametrize("collate", [list, lambda samples: [each["video"] for each in samples]])
def test_a_peek_at_a_list_gives_its_first_entry(manager, videos, collate):
    clip = lambda video, rng: {"video": own_shape(video, rng)["video"]}  # noqa: E731
    peeked = manager.add("data", source(videos[2:], clip, collate=collate)).peek_sample()
    assert stamps(peeked["video"] if collate is list else peeked) == [(2, 0)]


@pytest.mark.parametrize("damaged", ["libx264"], indirect=True)
def test_only_the_damaged_sample_is_black(manager, videos, damaged):
    def sample(video, rng):
        return {"clips": [dl.Clip(video, [0]), dl.Clip(video)]}

    paths = [videos[3], damaged, videos[4]]
    batch = manager.add("data", source(paths, sample, collate=list, skip_bad=True)).run()
    assert [each["valid"] for each in batch] == [True, False, True]
    lit = [[bool(clip.any()) for clip in each["clips"]] for each in batch]
    assert lit == [[True, True], [False, False], [True, True]]
    with pytest.raises(dl.VideoError, match=r"damaged\.mp4"):
        manager.add("strict", source(paths, sample, collate=list)).run()


def test_collate_cannot_change_the_items(manager):
    def collate(samples):
        samples[0]["tensor"] += 1
        samples[0]["array"] += 1
        samples[0]["list"].append(1)

    item = {"tensor": torch.zeros(1), "array": np.zeros(1), "list": []}
    clips = dl.ClipSource([item], lambda item, rng: item, batch_size=1, collate=collate)
    manager.add("data", clips).run()
    assert (item["tensor"], item["array"], item["list"], len(item)) == (0, 0, [], 3)


def test_a_failing_collate_loses_no_batch(manager, videos):
    faults = [KeyError("once")]

    def collate(samples):
        if faults:
            raise faults.pop()
        return [sample["row"] for sample in samples]

    loader = manager.add("data", source(videos, collate=collate))
    with pytest.raises(KeyError):
        loader.run()
    assert loader.run() == [0, 1, 2, 3]


def test_a_collate_that_draws_from_the_global_generator_gets_a_warning(manager, videos):
    loader = manager.add("data", source(videos, collate=lambda samples: torch.rand(1)))
    with pytest.warns(dl.LifecycleWarning, match="The collate of loader"):
        loader.run()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda video: dl.Clip(video, [99]), "there is no frame 99"),
        (lambda video: dataclasses.make_dataclass("A", "a")(dl.Clip(video)), "not in an object"),
    ],
)
def test_a_wrong_sample_is_named(manager, videos, value, cause):
    def sample(video, rng):
        return {"value": value(video) if video.row == 2 else None}

    with pytest.raises(dl.ConfigurationError, match=f"item 2 .*02.mp4.*{cause}"):
        manager.add("data", source(videos, sample, collate=list)).run()
    with pytest.raises(dl.ConfigurationError, match="collate"):
        source(videos, collate="pad")


@pytest.mark.parametrize("collate", [None, default_collate])
def test_a_peek_gives_a_samples_own_lists_when_they_are_as_long_as_the_batch(
    manager, videos, collate
):
    def sample(video, rng):
        views = [dl.Clip(video, [0]), dl.Clip(video, [1])]
        return {"captions": [f"{video.row}a", f"{video.row}b"], "views": views}

    peeked = manager.add(
        "data", source(videos, sample, batch_size=2, collate=collate)
    ).peek_sample()
    assert peeked["captions"] == ["0a", "0b"]
    assert [stamps(view) for view in peeked["views"]] == [[(0, 0)], [(0, 1)]]
