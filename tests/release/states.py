"""A manager with a loader of each kind, stopped in mid-epoch and resumed."""

from functools import partial

import dali_lifecycle as dl

from . import clip_sources, factories, recipes

VIDEO = {
    "0.1.0": ["training"],
    "0.2.0": ["training", "weights, several clips", "buckets"],
    "0.3.0": ["weights, several clips", "batch sizes by bucket"],
}
"""The loaders whose states also load on another number of ranks."""
FACTORIES = ["function", "class", "external_source", "generator"]
NAMES = {
    "0.1.0": [*VIDEO["0.1.0"], *FACTORIES],
    "0.2.0": [*VIDEO["0.2.0"], *FACTORIES, "function with its own seed"],
    "0.3.0": [*VIDEO["0.3.0"], *FACTORIES, "video reader", "epoch_size", "buckets with epoch_size"],
}


def new_manager(release, arrays):
    manager = dl.PipelineManager("cpu", seed=11)
    for name in NAMES[release]:
        if name in recipes.RECIPES:
            recipes.add(manager, name)
        elif name in clip_sources.SOURCES:
            clip_sources.add(manager, name)
        else:
            factories.add(manager, name, arrays)
    return manager


def stop_in_mid_epoch(release, arrays):
    """The manager's state after a batch of epoch 2, and what follows in the undisturbed run."""
    with new_manager(release, arrays) as manager:
        follows = {}
        for name in NAMES[release]:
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


def resume(release, arrays, state):
    """What follows for each loader that a manager's state names."""
    with new_manager(release, arrays) as manager:
        manager.load_state_dict(state)
        return {name: what_follows(manager[name]) for name in state["loaders"]}


def video_only(release, state):
    """A factory's state is refused on another number of ranks."""
    return {**state, "loaders": {name: state["loaders"][name] for name in VIDEO[release]}}


def _describer(name):
    if name in recipes.RECIPES:
        return partial(recipes.describe, name)
    if name in clip_sources.SOURCES:
        return partial(clip_sources.describe, name)
    return factories.describe
