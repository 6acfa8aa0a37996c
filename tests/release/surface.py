"""The public names as plain data, and the ways in which a later release can break them."""

import dataclasses
import inspect
from fnmatch import fnmatchcase
from importlib import import_module
from operator import attrgetter

import typer.main

import dali_lifecycle as dl

from . import factories
from .recipes import STEADY

_KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}
_PROTOCOLS = """__bool__ __contains__ __enter__ __exit__ __getitem__ __iter__ __len__ __next__
    _repr_html_ _repr_png_""".split()
# These have no underscore, but the documentation does not give them to users.
_UNDOCUMENTED = """Audio.* Clip.format Clip.interpolation Estimate.at_least
    *Source.as_source *Source.kind *Source.collate VideoSource.batch_size VideoSource.decoders
    VideoSource.shuffle VideoSource.skip_bad Video.index Video.cells Video.end Video.first
    Video.info Video.schema Loader.batch_layout Loader.batch_sampler Loader.check_state
    Loader.check_skip Loader.data_group Loader.data_rank Loader.data_size Loader.expect_valid
    Loader.last_valid Loader.live_since Loader.placement Loader.removed Loader.start_pass
    PipelineManager.data_rank PipelineManager.residency <MemoryTimeline.spans*
    *.economise""".split()
# Only a trainer or the manager calls these, and each class may choose which it overrides.
_HOOKS = """MemoryTimeline.on_* LifecycleCallback.on_* LifecycleCallback.setup
    LifecycleTrainer*.evaluation_loop LifecycleTrainer*.prediction_step
    LifecycleTrainer*.get_batch_samples LifecycleTrainer*.get_resumed_dataloader""".split()
# These only raise an error that explains a mistake.
_REFUSING = "*Source.__getitem__ *Source.__iter__ Loader.__getitem__".split()


def is_promised(name):
    return not any(fnmatchcase(name, it) for it in _UNDOCUMENTED + _HOOKS + _REFUSING)


def parameters(function):
    """By name: the kind, and the default if there is one."""
    return {
        name: _KINDS[it.kind] + ("" if it.default is it.empty else f" = {it.default!r}")
        for name, it in inspect.signature(function).parameters.items()
    }


def breaks(old, new):
    """How `new` would break a user of `old`, in words. Additions break nobody."""
    found = []
    for name, was in old.items():
        if not is_promised(name):
            continue
        if (now := new.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        for key, value in was.items():
            if key == "parameters":
                found += [f"{name}: {fault}" for fault in _faults(value, now.get(key, {}))]
            elif key == "bases":
                lost = [item for item in value if item not in now.get(key, ())]
                found += [f"{name}: {item} is no longer among its bases" for item in lost]
            elif now.get(key) != value:
                found.append(f"{name}: {key} was {value}, and is {now.get(key)}")
    return found


def _faults(old, new):
    for name, was in old.items():
        if new.get(name) != was:
            yield f"{name} was {was}, and is {new.get(name, 'gone')}"
    for name, now in new.items():
        if name not in old and "=" not in now and not now.startswith("*"):
            yield f"{name} is new and required"
    before, after = (
        [name for name, kind in side.items() if kind.split()[0] in ("positional", "either", "*")]
        for side in (old, new)
    )
    if after[: len(before)] != before:
        yield f"the order was {before}, and is {after}"


def core():
    import dali_lifecycle.errors as errors
    from dali_lifecycle.video.synthetic import make_clips

    source = dl.VideoSource([STEADY, "missing.mp4"], frames=1, batch_size=1, skip_bad=True)
    with dl.PipelineManager("cpu") as manager, dl.MemoryTimeline(manager) as timeline:
        loader = manager.add("data", source)
        loader.peek_sample()
        instances = [source, manager, timeline, loader, dl.MemoryGuard(0), source.videos]
        instances.append(dl.ClipSource([0], lambda item, rng: {}, batch_size=1))
        unexported = {
            "iter(Loader)": iter(loader),
            "Loader.sampler": loader.sampler,
            "MemoryUsage.torch": dl.memory_usage().torch,
            "PipelineManager.reports": manager.reports,
            "VideoSource.skipped[0]": source.skipped[0],
        }
        found = _exports(dl, instances)
        for name, value in unexported.items():
            protocols = [it for it in _PROTOCOLS if hasattr(value, it)]
            attributes = [*getattr(value, "__dict__", ()), *protocols]
            found |= _members(f"<{name}>", type(value), attributes)
    del found["Loader"]["parameters"]  # Only the manager makes loaders.
    found["Video"].pop("parameters", None)  # Only a VideoSet makes videos.
    found["__version__"] = {"is": type(dl.__version__).__name__}
    found["video.synthetic.make_clips"] = _function(make_clips)
    for name in dl.__all__:
        if getattr(errors, name, None) is getattr(dl, name):
            found[f"errors.{name}"] = {"is": name}
    return found


def estimates():
    """The names of the parts, by which a program looks them up."""
    videos = dl.VideoSet([STEADY])
    sources = {
        "VideoSource": dl.VideoSource(videos, frames=1, batch_size=1),
        "ClipSource": dl.ClipSource(videos, lambda it, _: {"a": dl.Clip(it, [0])}, batch_size=1),
    }
    with dl.PipelineManager("cpu") as manager:
        loaders = [manager.add(name, source) for name, source in sources.items()]
        loaders.append(manager.add("factory", factories.generating, epoch_size=7))
        return {
            f"{loader.name}: {part}": {"is": "part"}
            for loader in loaders
            for part in loader.estimate().parts
        }


def plugin():
    module = import_module("dali_lifecycle.plugin.pytorch")
    found = _exports(module)
    for name in ("TorchPythonFunction", "feed_ndarray", "to_torch_type", "LastBatchPolicy"):
        dalis = getattr(import_module("nvidia.dali.plugin.pytorch"), name)
        found[name] = {"is": "DALI's own" if getattr(module, name, None) is dalis else "another"}
    return found


def readers():
    """Our readers, and a few of the names beside them that are DALI's own."""
    names = """fn.readers.video fn.readers.video_resize fn.video_reader fn.video_reader_resize
        fn.readers.file fn.experimental.readers.video fn.resize ops.readers.Video
        ops.readers.VideoResize ops.VideoReader ops.VideoReaderResize ops.readers.File ops.Resize"""
    found = {}
    for name in names.split():
        ours, dalis = map(attrgetter(name), (dl, import_module("nvidia.dali")))
        found[name] = {"is": "DALI's own" if ours is dalis else "ours"}
    return found


def accelerate():
    return _exports(import_module("dali_lifecycle.accelerate"))


def lightning():
    module, manager = import_module("dali_lifecycle.lightning"), dl.PipelineManager("cpu")
    inherited = vars(import_module("lightning.pytorch").LightningDataModule())
    instances = [module.LifecycleCallback(manager), module.LifecycleDataModule(manager)]
    return _exports(module, instances, inherited)


def transformers():
    return _exports(import_module("dali_lifecycle.transformers"))


def commands():
    from dali_lifecycle.cli.main import app

    group, found = typer.main.get_command(app), {}
    for name, command in {"": group, **group.commands}.items():
        name, listed = f"dali-lifecycle {name}".strip(), {}
        for it in command.params:
            is_option = it.param_type_name == "option"
            kind = "positional" if not is_option else "flag" if it.is_flag else "option"
            default = getattr(it.default, "value", it.default)  # An enum's, as a user types it.
            for spelling in filter(None, [*it.opts, *it.secondary_opts, it.envvar]):
                listed[spelling] = kind + ("" if it.required else f" = {default!r}")
        found[name] = {"parameters": listed}
    return found


def _exports(module, instances=(), inherited=()):
    """`instances` show the attributes that their classes do not."""
    attributes = {type(it): set(getattr(it, "__dict__", ())) - set(inherited) for it in instances}
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = _function(value) if callable(value) else {"is": "attribute"}
            continue
        found |= _members(name, value, attributes.get(value, ()))
        if any("__init__" in vars(base) for base in value.__mro__ if _is_ours(base)):
            found[name]["parameters"] = parameters(value.__init__)
            del found[name]["parameters"]["self"]
    return found


def _members(name, cls, attributes):
    """A class, and what the package defines of it."""
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    found = {name: {"is": "class", "bases": _bases(cls, ours)}}
    if issubclass(cls, tuple):
        found[name]["unpacks to"] = list(cls._fields)
    fields = [it.name for it in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted({*attributes, *fields, *(key for base in ours for key in vars(base))}):
        value = getattr(cls, member, None)
        if member in _PROTOCOLS:
            found[f"{name}.{member}"] = {"is": "protocol"}
        elif not member.startswith("_"):
            # To a reader, a field, a property and an attribute are the same.
            found[f"{name}.{member}"] = _function(value) if callable(value) else {"is": "attribute"}
    return found


def _bases(cls, ours):
    """The bases that a user can name: exported, built in, or another library's that we extend."""
    extended = {base for own in ours for base in own.__bases__}
    return [
        f"{base.__module__.split('.')[0]}.{base.__name__}"
        for base in cls.__mro__[1:-1]
        if (
            base is getattr(dl, base.__name__, None) or base.__name__ == "LifecycleTrainerMixin"
            if _is_ours(base)
            else base in extended or base.__module__ == "builtins"
        )
    ]


def _function(function):
    listed = parameters(function)
    listed.pop("self", None)
    return {"is": "function", "parameters": listed}


def _is_ours(cls):
    return cls.__module__.split(".")[0] == "dali_lifecycle"
