"""`install()`, and what it does to each of DALI's modules. Nothing here imports DALI or torch."""

import gc
import os
import sys
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

from .._core import tally
from .._core.warn import Once, warn
from ..errors import VideoError
from .startup import sitecustomize

ITERATORS = ("DALIGenericIterator", "DALIClassificationIterator", "DALIRaggedIterator")
_DALI, _PLUGIN = sitecustomize.MODULES
_once = Once()


def install() -> None:
    """Make DALI's video readers and PyTorch iterators ours, as `dali-lifecycle run` does.

    It holds for this process and for those that it starts afterwards. Call it before DALI is
    imported. A later call cannot reach readers that exist already, or iterator classes that were
    imported by name or subclassed, and a `LifecycleWarning` lists those.
    """
    cover_new_processes()
    sitecustomize.watch_imports()
    missed = _out_of_reach() if _DALI in sys.modules else []
    for name in sitecustomize.MODULES:
        if name in sys.modules:
            replace_in(sys.modules[name])
    if missed:
        warn(
            f"install() came too late for {', '.join(missed)}, which will stay DALI's. Call it "
            "before DALI is imported, or start the script with `dali-lifecycle run`."
        )


def cover_new_processes() -> None:
    """The variable wakes the `.pth` file of `setup.py`, and `PYTHONPATH` serves where none is."""
    os.environ.setdefault(tally.VARIABLE, "quiet")
    folder = os.path.dirname(sitecustomize.__file__)
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *(p for p in paths if p != folder)])


def replace_in(module: ModuleType) -> None:
    """Change one of DALI's modules. Ours are imported at their first use, and not here."""
    if module.__name__ == _PLUGIN:
        module.__class__ = _PluginModule
    else:
        from .._dali.private.video_operators import replace_readers

        replace_readers(_our_reader)
        tally.report_at_exit()


class _PluginModule(ModuleType):
    """Gives our iterators to whoever asks, while DALI's code still finds its own in its globals."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in ITERATORS and _is_dalis_iterator(value):
            return getattr(import_module("..plugin.pytorch", __package__), name)
        return value


def _our_reader(name: str, arguments: dict[str, Any]) -> Any:
    read = partial(attrgetter(name)(import_module("..fn", __package__)), **arguments)
    try:
        return read()
    except VideoError as error:
        # The script cannot ask for skip_bad. The error's last line would advise that.
        causes = " ".join(str(error).rsplit("\n", 1)[0].split())
        nodes = read(skip_bad=True)
        _once.log(causes, f"fn.{name} leaves out what it cannot open, as DALI's does. {causes}")
        return nodes


def _is_dalis_iterator(value: Any) -> bool:
    is_class = issubclass(type(value), type)
    return is_class and value.__module__ == _PLUGIN and value.__name__ in ITERATORS


def _out_of_reach() -> list[str]:
    """What the script has already taken from DALI, and made with it."""
    from .._dali.private.video_operators import is_installed, reader_classes

    if is_installed():
        return []
    missed, readers = set(), reader_classes()
    for module in list(sys.modules.values()):
        names = dict(getattr(module, "__dict__", {}))
        if not (home := str(names.get("__name__"))).startswith(("nvidia.", "dali_lifecycle.")):
            missed |= {f"{home}.{name}" for name in names if _is_dalis_iterator(names[name])}
    for value in gc.get_objects():
        if issubclass(type(value), readers):
            missed.add("a video reader that exists")
        elif _is_dalis_iterator(type(value)):
            missed.add(f"a {type(value).__name__} that exists")
        elif _is_dalis_iterator(value):
            homes = _PLUGIN, "dali_lifecycle.plugin.pytorch"
            heirs = [heir for heir in value.__subclasses__() if heir.__module__ not in homes]
            missed |= {f"{heir.__module__}.{heir.__name__}" for heir in heirs}
    return sorted(missed)
