import pickle
import random

import numpy as np
import pytest
import torch

import dali_lifecycle as dl

from .factories import shuffled
from .support import plain


def noise(clip):
    """Draws on the CPU, as torchvision and others do, and on the clip's device."""
    on_cpu = torch.rand(()).item() + np.random.rand() + random.random()
    return clip.float() + on_cpu + torch.rand(1, device=clip.device)


def states():
    others = random.getstate(), str(np.random.get_state())
    return plain([torch.get_rng_state(), *torch.cuda.get_rng_state_all()]), others


def apply(transform, batch):
    return transform(batch, torch.Generator().manual_seed(0))


def test_each_clip_has_its_own_draws_whatever_the_script_draws(manager, videos):
    source = dl.VideoSource(videos[:1] * 6, frames=2, batch_size=3, resize=32)
    calm, rough = (manager.add(name, source, transform=dl.per_clip(noise)) for name in "ab")
    before = states()
    expected = [*calm, *calm]
    assert states() == before
    assert len({clip.sum().item() for batch in expected for clip in batch["video"]}) == 12
    for batch in expected[:2]:
        torch.manual_seed(rough.position), rough.peek_sample(), rough.teardown()
        assert plain(rough.run()) == plain(batch)


def test_a_pipelines_tuple_and_ragged_outputs(manager, arrays):
    by_place = manager.add("a", shuffled(arrays), transform=dl.per_clip(noise, 0)).run()
    ragged = manager.add(
        "b", shuffled(arrays, batch_size=4), outputs=["video", "draw"], ragged=["video"],
        transform=dl.per_clip(noise),
    ).run()  # fmt: skip
    assert type(by_place) is tuple and plain(list(by_place[0])) == plain(ragged["video"])


def test_nested_views_and_results():
    clips = torch.zeros(2, 3)
    batch = {"a": {"views": [clips, {"far": clips}], "other": clips}, "valid": torch.ones(2)}
    found = apply(dl.per_clip(noise, ("a", "views")), batch)["a"]
    near, far = found["views"][0], found["views"][1]["far"]
    assert (
        near.shape == far.shape == (2, 3) and len({*near[:, 0].tolist(), *far[:, 0].tolist()}) == 4
    )
    assert found["other"] is clips is batch["a"]["views"][0] and not clips.any()
    two_views = {"video": [clips, clips], "valid": torch.ones(2)}
    assert [view.shape for view in apply(dl.per_clip(torch.sum), two_views)["video"]] == [(2,)] * 2
    crops = apply(dl.per_clip(lambda clip: [clip[:1], clip[:2]]), {"video": clips})["video"]
    assert [crop.shape for crop in crops] == [(2, 1), (2, 2)]


def test_the_generators_are_put_back_after_an_error():
    before = states()
    with pytest.raises(ZeroDivisionError):
        apply(dl.per_clip(lambda clip: (noise(clip), 1 / 0)), {"video": torch.zeros(2, 3)})
    assert states() == before


def test_it_can_be_pickled():
    transform, batch = dl.per_clip(noise), {"video": torch.zeros(2, 3)}
    assert plain(apply(pickle.loads(pickle.dumps(transform)), batch)) == plain(
        apply(transform, batch)
    )


def test_mistakes_are_named():
    batch = {"past": torch.arange(2), "caption": ["a", "b"]}
    with pytest.raises(dl.ConfigurationError, match=r"'video'.*\['past', 'caption'\]"):
        apply(dl.per_clip(noise), batch)
    with pytest.raises(dl.ConfigurationError, match="found a str"):
        apply(dl.per_clip(noise, "caption"), batch)
    with pytest.raises(dl.PipelineError, match="cannot be stacked"):
        apply(dl.per_clip(lambda n: torch.zeros(int(n)), "past"), batch)
    for arguments in (["flip"], [noise, ["a", "b"]], [noise, ()]):
        with pytest.raises(dl.ConfigurationError):
            dl.per_clip(*arguments)


@pytest.mark.parametrize(
    ("library", "draw"),
    [
        ("random", lambda clips: random.random()),
        ("np.random", lambda clips: np.random.rand()),
        ("torch", lambda clips: torch.rand(1, device=clips.device)),
    ],
)
def test_without_it_a_global_generator_gets_one_warning(manager, videos, library, draw):
    source = dl.VideoSource(videos, frames=1, batch_size=2, resize=32)
    loader = manager.add("a", source, transform=lambda batch: draw(batch["video"]))
    with pytest.warns(dl.LifecycleWarning, match=f'"a" draws .* of {library}, .*per_clip') as seen:
        assert len(list(loader)) > 1
    assert len(seen) == 1
