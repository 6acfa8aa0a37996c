"""A manager with a loader of each kind, stopped in mid-epoch and resumed."""

from functools import partial

import dali_lifecycle as dl

from . import factories, recipes

VIDEO = "training"
NAMES = [VIDEO, "function", "class", "external_source", "generator"]


def new_manager(arrays):
    manager = dl.PipelineManager("cpu", seed=11)
    recipes.add(manager, VIDEO)
    for name in NAMES[1:]:
        factories.add(manager, name, arrays)
    return manager


def stop_in_mid_epoch(arrays):
    """The manager's state after a batch of epoch 2, and what follows in the undisturbed run."""
    with new_manager(arrays) as manager:
        follows = {}
        for name in NAMES:
            loader = manager[name]
            loader.set_epoch(2)
            describe = _describer(name)
            follows[name] = {"epoch": 2, "position": 1}
            follows[name]["rest"] = [describe(batch) for batch in loader][1:]
            follows[name]["next"] = describe(next(iter(loader)))
            loader.set_epoch(2)
            loader.run()
        return manager.state_dict(), follows


def what_follows(loader):
    """Where a loader stands, the rest of its epoch, and the first batch of the next."""
    describe = _describer(loader.name)
    found = {"epoch": loader.epoch, "position": loader.position}
    found["rest"] = [describe(batch) for batch in loader]
    found["next"] = describe(next(iter(loader)))
    return found


def resume(arrays, state):
    """What follows for each loader that a manager's state names."""
    with new_manager(arrays) as manager:
        manager.load_state_dict(state)
        return {name: what_follows(manager[name]) for name in state["loaders"]}


def video_only(state):
    """A factory's state is refused on another number of ranks."""
    return {**state, "loaders": {VIDEO: state["loaders"][VIDEO]}}


def _describer(name):
    return partial(recipes.describe, name) if name == VIDEO else factories.describe
