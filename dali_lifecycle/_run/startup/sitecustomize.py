"""What Python runs at its start under `dali-lifecycle run`: it waits for DALI to be imported.

Any interpreter may load this file, also an old one or one without the package. So it imports
next to nothing, and its annotations are quoted. `setup.py` also installs it under another name.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MODULES = ("nvidia.dali", "nvidia.dali.plugin.pytorch")


class DaliLifecycleFinder:
    """Lets the other finders find DALI's modules, and changes each once it has been loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in MODULES:
            return None
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        specs = (each.find_spec(name, path, target) for each in others)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_replace(module: "Any") -> None:
                load(module)
                _replace(module)

            spec.loader.exec_module = load_and_replace
        return spec


def watch_imports() -> None:
    # The class is told by its name, since this file may be loaded under several names.
    if all(type(each).__name__ != DaliLifecycleFinder.__name__ for each in sys.meta_path):
        sys.meta_path.insert(0, DaliLifecycleFinder())


def _replace(module: "Any") -> None:
    try:
        from dali_lifecycle._run.install import replace_in
    except ImportError as error:
        fix = "Install dali-lifecycle for that interpreter."
        sys.stderr.write(f"{module.__name__} stays DALI's in {sys.executable}: {error}. {fix}\n")
    else:
        replace_in(module)


def _run_the_hidden_sitecustomize() -> None:
    """Run the one that Python would have found without this one."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec(__name__, folders[folders.index(here) + 1 :])
    if spec and spec.loader:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    watch_imports()
    _run_the_hidden_sitecustomize()
