import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import dali_lifecycle as dl

from . import clips
from .factories import numbers, reading, shuffled
from .support import plain, script, with_bookmark
from .test_spares import Clips

SAMPLES = Path(__file__).parent / "samples"


def resumed(arrays, state):
    loader = dl.PipelineManager().add("data", shuffled(arrays))
    loader.load_state_dict(state)
    return loader


def test_a_pass_after_a_load_goes_on_from_the_position(manager, arrays):
    loader = manager.add("data", shuffled(arrays))
    states, first = [loader.state_dict()], []
    for batch in loader:
        first.append(batch)
        states.append(loader.state_dict())
    for position, state in enumerate(states):
        copy = resumed(arrays, state)
        copy.set_epoch(0)
        iter(copy)
        assert plain(list(copy)) == plain(first[position:])
    after_the_stop = resumed(arrays, loader.state_dict())
    assert plain(list(after_the_stop)) == plain(list(loader))


@pytest.mark.slow
def test_a_new_process_goes_on(manager, arrays):
    loader = manager.add("data", shuffled(arrays))
    loader.run()
    code = """
        import json, sys
        from dali_lifecycle import PipelineManager
        from tests.factories import shuffled

        loader = PipelineManager().add("data", shuffled(sys.argv[1]))
        loader.load_state_dict(json.loads(sys.argv[2]))
        print([output.tolist() for output in loader.run()])
    """
    printed = script(code, arrays, json.dumps(loader.state_dict())).stdout
    assert json.loads(printed) == [output.tolist() for output in loader.run()]


in_one_process = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


@in_one_process
@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("steps_before_loading", [0, 2])
def test_torch_distributed_checkpoint(arrays, videos, tmp_path, steps, steps_before_loading):
    def manager_after(steps):
        manager = dl.PipelineManager()
        manager.add("factory", shuffled(arrays))
        manager.add("video", dl.VideoSource(videos[:6], frames=1, batch_size=2, shuffle=True))
        for name in [*manager] * steps:
            manager.run(name)
        return manager

    with manager_after(steps) as saved, manager_after(steps_before_loading) as loaded:
        dcp.save({"data": saved}, checkpoint_id=tmp_path)
        dcp.load({"data": loaded}, checkpoint_id=tmp_path)
        for name in saved:
            rest = [saved.run(name) for _ in range(3 - steps)]
            assert plain(list(loaded[name])) == plain(rest)


@in_one_process
@pytest.mark.slow
def test_torch_distributed_checkpoint_in_a_new_process(manager, arrays, tmp_path):
    loader = manager.add("data", shuffled(arrays))
    loader.run()
    dcp.save({"data": manager}, checkpoint_id=tmp_path)
    code = """
        import sys
        import torch.distributed.checkpoint as dcp
        from dali_lifecycle import PipelineManager
        from tests.factories import shuffled

        manager = PipelineManager()
        loader = manager.add("data", shuffled(sys.argv[1]))
        dcp.load({"data": manager}, checkpoint_id=sys.argv[2])
        print([[output.tolist() for output in batch] for batch in loader])
    """
    rest = [[output.tolist() for output in loader.run()] for _ in range(2)]
    assert json.loads(script(code, arrays, tmp_path).stdout) == rest


@in_one_process
def test_a_distributed_checkpoint_of_version_2_loads_once_it_is_converted(arrays, tmp_path):
    state = json.loads((SAMPLES / "state-v2.json").read_text())["state"]["loaders"]["factory"]
    dcp.save({"data": state}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    with dl.PipelineManager(seed=3) as manager:
        loader = manager.add("factory", partial(reading, arrays))
        loader.load_state_dict(torch.load(tmp_path / "old.pt")["data"])
        assert (loader.epoch, numbers(loader)) == (1, [4, 5, 6, 7, 8, 9])


def test_a_state_that_does_not_fit_is_refused_by_name(manager, arrays, videos):
    manager.add("data", partial(reading, arrays)).run()
    state = manager["data"].state_dict()
    others = {
        "seed is 1": (1, partial(reading, arrays)),
        r"batch size \(batch_size\) is 5": (0, partial(reading, arrays, batch_size=5)),
        "data size is 1": (0, partial(reading, arrays, files=["1.npy"])),
        "kind of source": (0, dl.VideoSource(videos[:10], frames=1, batch_size=4)),
    }
    for message, (seed, source) in others.items():
        loader = dl.PipelineManager(seed=seed).add("data", source)
        with pytest.raises(dl.StateError, match=message):
            loader.load_state_dict(state)
        assert loader.position == 0
    changes = {"ranks": 2, "version": 5, "position": 4, "epoch": "1", "bookmark": "{"}
    for key, value in changes.items():
        with pytest.raises(dl.StateError, match=key):
            manager["data"].load_state_dict({**state, key: value})
    with pytest.raises(dl.StateError, match="goes to the manager"):
        manager["data"].load_state_dict(manager.state_dict())
    with pytest.raises(dl.StateError, match="not a manager's state"):
        manager.load_state_dict(state)


def test_a_changed_identity_is_refused_in_mid_epoch_only(manager):
    def loader_of(name, **identity):
        source = Clips([])
        source.identity = {"list order": "9f2c", "shuffle": True, **identity}
        return manager.add(name, source)

    loader = loader_of("saved")
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader), loader.state_dict()]
    top, middle, last, ended = json.loads(json.dumps(states))
    loader_of("same").load_state_dict(middle)
    for message, other in {
        "list order has changed": loader_of("reordered", **{"list order": "77aa"}),
        "shuffle is False, but was True": loader_of("in order", shuffle=False),
    }.items():
        with pytest.raises(dl.StateError, match=rf"{message}.*set_epoch\(0\)"):
            other.load_state_dict(middle)
        assert other.position == 0
        version_1 = {key: value for key, value in middle.items() if key != "identity"}
        for state in (top, last, ended, {**version_1, "version": 1}):
            other.load_state_dict(state)
        assert other.position == 1


def test_a_manager_loads_all_or_nothing(manager, arrays):
    for name in "ab":
        manager.add(name, partial(reading, arrays)).run()
    state = manager.state_dict()
    manager.reset("a")
    state["loaders"]["b"]["seed"] = 9
    with pytest.raises(dl.StateError, match='"b"'):
        manager.load_state_dict(state)
    assert manager["a"].position == 0


def state_of_another_dali(loader):
    loader.run()
    return with_bookmark(loader.state_dict(), dali="1.50.0")


@pytest.mark.parametrize("queues", [2, {"cpu_size": 2, "gpu_size": 2}], ids=["saved", "replayed"])
def test_shuffle_after_epoch_under_another_dali_gets_one_warning(manager, arrays, queues):
    settings = {"shuffle_after_epoch": True, "prefetch_queue_depth": queues}
    loader = manager.add("train", partial(reading, arrays, **settings))
    state = state_of_another_dali(loader)
    with pytest.warns(dl.LifecycleWarning, match=r"DALI 1\.50\.0.*set_epoch\(0\)") as caught:
        for _ in range(2):
            loader.teardown()
            loader.load_state_dict(state)
            assert len(numbers(loader)) == 6
    assert len([entry for entry in caught if entry.category is dl.LifecycleWarning]) == 1


def test_other_factories_under_another_dali_get_a_line_in_the_log(manager, arrays, caplog):
    loader = manager.add("train", partial(reading, arrays))
    loader.load_state_dict(state_of_another_dali(loader))
    loader.teardown()
    assert numbers(loader) == [4, 5, 6, 7, 8, 9]
    assert caplog.text.count("DALI 1.50.0") == 1


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_the_sample_of_each_version_goes_on_where_it_stood(arrays, videos, version):
    sample = json.loads((SAMPLES / f"state-v{version}.json").read_text())
    with dl.PipelineManager(seed=3) as manager:
        factory = manager.add("factory", partial(reading, arrays))
        video = manager.add("video", dl.VideoSource(videos, frames=4, batch_size=8, shuffle=True))
        manager.load_state_dict(sample["state"])
        assert (factory.epoch, numbers(factory)) == (1, [4, 5, 6, 7, 8, 9])
        found = [[clips.ids(batch), batch["start"].tolist()] for batch in video]
    assert found == sample["rest of the video epoch"]
