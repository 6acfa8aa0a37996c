"""Any interleaving of calls on two loaders gives the batches of an undisturbed run."""

import io
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_lifecycle import PipelineManager, VideoSource

from . import factories
from .support import plain

BATCHES = 3
CALLS = ["run"] * 5 + ["peek", "reset", "teardown", "build", "len", "save and load"]
PROGRAMS = st.lists(st.tuples(st.sampled_from(CALLS), st.sampled_from("ab")), min_size=10)


def with_factories(arrays, videos):
    kinds = factories.kinds(arrays)
    return {"a": kinds["written seeds"][:2], "b": kinds["class style"][:2]}


def with_replay(arrays, videos):
    kinds = factories.kinds(arrays)
    return {"a": kinds["generator"][:2], "b": kinds["per-sample source"][:2]}


def with_videos(arrays, videos):
    source = partial(VideoSource, frames=3, batch_size=4, decoders=2)
    train = source(
        videos[:10], shuffle=True, resize=range(40, 60), crop=32, crop_mode="random", hflip=0.5
    )
    return {"a": (train, {}), "b": (source(videos[:2], clip_step=2, resize=32), {})}


@pytest.mark.parametrize(
    ("sources", "budget"),
    [(with_factories, None), (with_replay, None), (with_videos, None), (with_videos, "8GiB")],
)
def test_interruptions_are_invisible(arrays, videos, sources, budget):
    described = sources(arrays, videos)

    def new_manager(budget=None):
        manager = PipelineManager(seed=5, memory_budget=budget)
        for name, (source, arguments) in described.items():
            manager.add(name, source, **arguments)
        return manager

    @cache
    def undisturbed(name, epoch):
        with new_manager() as manager:
            manager[name].set_epoch(epoch)
            return list(manager[name])

    def first_of(batch):
        if isinstance(batch, dict):
            return {key: value[0] for key, value in batch.items()}
        return [value[0] for value in batch]

    # Each build of a hardware decoder takes a tenth of a second.
    @settings(max_examples=5 if torch.cuda.is_available() else 40)
    @given(PROGRAMS)
    def check(program):
        manager = new_manager(budget)
        # Position BATCHES is where run() raises StopIteration.
        places = {"a": (0, 0), "b": (0, 0)}
        for call, name in program:
            epoch, position = places[name]
            live = manager.live
            if call == "run" and position == BATCHES:
                with pytest.raises(StopIteration):
                    manager.run(name)
                places[name] = epoch + 1, 0
            elif call == "run":
                assert plain(manager.run(name)) == plain(undisturbed(name, epoch)[position])
                places[name] = epoch, position + 1
            elif call == "peek":
                upcoming = undisturbed(name, epoch + position // BATCHES)[position % BATCHES]
                assert plain(manager.peek_sample(name)) == plain(first_of(upcoming))
                assert sorted(manager.live) == sorted(live)
            elif call == "reset":
                places[name] = manager[name].epoch, 0
                manager.reset(name)
            elif call == "len":
                assert len(manager[name]) == BATCHES and sorted(manager.live) == sorted(live)
            elif call == "save and load":
                torch.save(manager.state_dict(), file := io.BytesIO())
                manager.close()
                manager = new_manager(budget)
                manager.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            else:
                getattr(manager, call)(name)
            assert budget or len(manager.live) <= 1
        manager.close()

    check()
