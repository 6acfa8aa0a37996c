"""`augment=` with an `if` on a data node, and with DALI's automatic augmentations."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from nvidia.dali import fn, ops, types
from nvidia.dali.auto_aug import auto_augment, rand_augment, trivial_augment
from nvidia.dali.auto_aug.core import augmentation

import dali_lifecycle as dl

from ..support import plain, script


def darkened(clips, chance=0.5):
    if fn.random.coin_flip(probability=chance):
        clips = fn.brightness(clips, brightness=fn.random.uniform(range=(0.2, 0.8)))
    return clips


def with_draws_in_branches(clips):
    def shaken(clips):
        if fn.random.uniform() > 0 and not fn.random.uniform() > 0.8:
            return fn.random_resized_crop(clips, size=(16, 16))
        low = fn.random.uniform(range=(0.2, 0.4))
        gain = fn.random.uniform(range=fn.stack(low, low + 0.5))
        return fn.brightness(clips, brightness=gain * fn.random.choice([0.9, 1.0]))

    if fn.random.coin_flip(probability=0):
        clips = fn.noise.gaussian(clips, stddev=50)
    if fn.random.coin_flip(probability=0.8):
        return shaken(clips)
    return darkened(clips)


class Darkener:
    def __init__(self):
        self.gain = ops.random.Uniform(range=(0.2, 0.8))

    def __call__(self, clips):
        if fn.random.coin_flip():
            return fn.brightness(clips, brightness=self.gain())
        return clips


AUGMENTS = {
    "function": darkened,
    "nested": with_draws_in_branches,
    "partial": partial(darkened, chance=0.7),
    "object": Darkener(),
    "lambda": lambda clips: darkened(darkened(clips)),
    "RandAugment": partial(rand_augment.rand_augment, n=1, m=15),
    "AutoAugment": auto_augment.auto_augment,
    "TrivialAugment": trivial_augment.trivial_augment_wide,
}


def stills(video, augment, count=11):
    """Every frame of every clip is the same picture, and the last batch is short."""

    def sample(video, rng):
        return {"video": dl.Clip(video, [0, 0, 0], size=(16, 16))}

    return dl.ClipSource(dl.VideoSet([video] * count), sample, batch_size=4, augment=augment)


@pytest.mark.parametrize("name", AUGMENTS)
def test_each_clip_has_one_draw_and_resumes_exactly(videos, name):
    source = stills(videos[0], AUGMENTS[name])
    with dl.PipelineManager() as first, dl.PipelineManager() as second:
        a, b = first.add("data", source), second.add("data", source)
        whole = [a.run()]
        b.load_state_dict(a.state_dict())
        whole += [a.run(), a.run()]
        assert plain(list(b)) == plain(whole[1:])
    clips = torch.cat([batch["video"] for batch in whole])
    assert clips.shape == (11, 3, 3, 16, 16) and (clips == clips[:, :1]).all()
    assert len(set(map(plain, clips))) > 3


def test_a_graph_with_conditionals_is_defined_once_and_outlives_teardowns(manager, videos, capsys):
    def counted(clips):
        print("defined")
        clips = rand_augment.rand_augment(clips, n=1, m=15, interp_type=types.INTERP_LINEAR)
        return darkened(clips)

    loader = manager.add("data", stills(videos[0], counted))
    whole, defined = plain(list(loader)), capsys.readouterr().out
    loader.set_epoch(0)
    again = []
    for _ in range(len(loader)):
        loader.peek_sample()
        again.append(loader.run())
        loader.teardown()
    assert plain(again) == whole and "defined" in defined and not capsys.readouterr().out


LEVEL = 0


def filled(clips, level):
    if fn.random.coin_flip(probability=1):
        return fn.cast(clips * 0 + level, dtype=types.UINT8)
    return clips


@pytest.mark.parametrize("budget", [None, "4GiB"])
@pytest.mark.parametrize(
    "kept_in", ["closure", "global", "dict", "object", "array", "partial", "DALI", "no condition"]
)
def test_a_value_that_changes_between_epochs_takes_effect(videos, monkeypatch, kept_in, budget):
    level, table, holder, array = 0, {"level": 0}, Darkener(), np.zeros(1)
    holder.level = 0
    wrapped = augmentation(lambda clips, _: filled(clips, level))
    augment = {
        "closure": lambda clips: filled(clips, level),
        "global": lambda clips: filled(clips, LEVEL),
        "dict": lambda clips: filled(clips, table["level"]),
        "object": lambda clips: filled(clips, holder.level),
        "array": lambda clips: filled(clips, int(array[0])),
        "partial": (bound := partial(filled, level=0)),
        "DALI": lambda clips: wrapped(clips),
        "no condition": lambda clips: fn.cast(clips * 0 + level, dtype=types.UINT8),
    }[kept_in]

    class Schedule(dl.Callback):
        def on_epoch_start(self, loader):
            nonlocal level
            level = 3 + loader.epoch
            table["level"] = holder.level = array[0] = bound.keywords["level"] = level
            monkeypatch.setitem(globals(), "LEVEL", level)

    with dl.PipelineManager(memory_budget=budget, callbacks=[Schedule()]) as manager:
        loader = manager.add("data", stills(videos[0], augment, count=5))
        for expected in (3, 4):
            loader.peek_sample()
            assert torch.cat([batch["video"] for batch in loader]).unique().tolist() == [expected]


def test_a_source_that_has_kept_its_graph_can_be_pickled(manager, videos):
    source = dl.VideoSource(videos[:4], frames=1, batch_size=4, augment=darkened)
    first = manager.add("data", source).run()
    with dl.PipelineManager() as other:
        assert plain(other.add("data", pickle.loads(pickle.dumps(source))).run()) == plain(first)


@pytest.mark.cpu
def test_a_python_function_in_a_branch_outlives_teardowns(manager, videos):
    def inverted(clips):
        if fn.random.coin_flip():
            clips = fn.python_function(
                clips, function=partial(np.subtract, np.uint8(255)), output_layouts="FHWC"
            )
        return clips

    loader = manager.add("data", stills(videos[0], inverted))
    whole = plain(list(loader))
    loader.teardown()
    loader.set_epoch(0)
    assert plain(list(loader)) == whole


def test_a_branch_takes_only_the_clips_that_meet_its_condition(manager, videos):
    def noise_or_seven(clips):
        if fn.random.coin_flip(seed=5):
            clips = fn.noise.gaussian(clips, stddev=30)
        if fn.random.coin_flip(seed=5) == 0:
            clips = fn.cast(clips * 0 + 7, dtype=types.UINT8)
        return clips

    loader = manager.add("data", stills(videos[0], noise_or_seven, count=41))
    clips = [clip for batch in loader for clip in batch["video"]]
    noisy = [clip for clip in clips if (clip != 7).any()]
    assert 10 < len(noisy) == len(set(map(plain, noisy))) < 31


def test_a_function_without_source_needs_none_unless_it_has_a_condition(manager, videos, caplog):
    names = {"fn": fn}
    manager.add("plain", stills(videos[0], eval("lambda clips: fn.flip(clips)", names))).run()
    assert "AutoGraph" not in caplog.text
    augment = eval("lambda clips: fn.flip(clips) if fn.random.coin_flip() else clips", names)
    with pytest.raises(dl.ConfigurationError, match="whose source it can find"):
        manager.add("conditional", stills(videos[0], augment)).run()


def test_a_mistake_in_a_branch_is_named(manager, videos):
    def mistaken(clips):
        if fn.random.coin_flip():
            clips = fn.flip(clips, sideways=1)
        return clips

    with pytest.raises(dl.PipelineError, match="sideways"):
        manager.add("data", stills(videos[0], mistaken)).run()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("augment", "warnings"),
    [("partial(rand_augment, n=1, m=7)", 0), ("fn.experimental.equalize", 1)],
)
def test_dali_warns_once_of_a_deprecated_operator_and_never_of_its_own(videos, augment, warnings):
    code = f"""
        import sys
        from functools import partial
        from nvidia.dali import fn
        from nvidia.dali.auto_aug.rand_augment import rand_augment
        import dali_lifecycle as dl

        source = dl.VideoSource(sys.argv[1], frames=1, batch_size=1, augment={augment})
        for _ in range(2):
            with dl.PipelineManager() as manager:
                manager.add("data", source).run()
    """
    assert script(code, videos[0]).stderr.count("is now deprecated") == warnings
