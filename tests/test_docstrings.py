"""`help()` is enough: every public name says what it takes, gives and raises."""

import dataclasses
import inspect
import re
import sys

import pytest

MODULES = {
    "dali_lifecycle": [],
    "dali_lifecycle.fn.readers": [],
    "dali_lifecycle.ops.readers": [],
    "dali_lifecycle.plugin.pytorch": [],
    "dali_lifecycle.video.synthetic": [],
    "dali_lifecycle.accelerate": ["accelerate"],
    "dali_lifecycle.lightning": ["lightning"],
    "dali_lifecycle.transformers": ["transformers", "accelerate"],
}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("dali_lifecycle")


def section(text, title):
    found = re.search(rf"^{title}:\n((?: +.*\n?|\n(?= ))+)", text, re.MULTILINE)
    return found[1] if found else ""


def faults_of_call(function, text, *, gives):
    signature = inspect.signature(function)
    for name in signature.parameters:
        listed = re.search(rf"^ +\**{name}:", section(text, "Args"), re.MULTILINE)
        if name not in ("self", "cls") and not listed:
            yield f"Args lacks {name}"
    returns = signature.return_annotation not in (None, "None", signature.empty)
    if gives and returns and not (section(text, "Returns") or section(text, "Yields")):
        yield "Returns is missing"
    for error in sorted(set(re.findall(r"raise (\w+Error)\(", inspect.getsource(function)))):
        if error not in section(text, "Raises"):
            yield f"Raises lacks {error}"


def faults(name, value):
    """Members that a class inherits or overrides from another library are that library's."""
    function = getattr(value, "fget", None) or getattr(value, "func", None) or value
    text = inspect.cleandoc(function.__doc__ or "")
    if text.startswith("Internal:"):
        return
    if not text or text.startswith(f"{name}("):
        yield f"{name}: no docstring"
    elif inspect.isfunction(value):
        yield from (f"{name}: {fault}" for fault in faults_of_call(value, text, gives=True))
    if inspect.isclass(value):
        yield from faults_of_class(name, value, text)


def faults_of_class(name, kind, text):
    constructor = vars(kind).get("__init__")
    if dataclasses.is_dataclass(kind):
        if not section(text, "Attributes") + section(text, "Args"):
            yield f"{name}: Attributes is missing"
    elif constructor and not (constructor.__doc__ or "").startswith("Internal:"):
        yield from (f"{name}: {fault}" for fault in faults_of_call(constructor, text, gives=False))
    foreign = {key for base in kind.__mro__ if not is_ours(base) for key in vars(base)}
    if name.endswith("TrainerMixin"):
        foreign |= set(dir(sys.modules["transformers"].Trainer))
    for base in filter(is_ours, kind.__mro__):
        for key, member in vars(base).items():
            member = getattr(member, "__func__", member)
            callable_ = (
                inspect.isfunction(member) or hasattr(member, "fget") or hasattr(member, "func")
            )
            overrides = key in foreign or any(
                key in vars(parent) for parent in base.__mro__[1:] if is_ours(parent)
            )
            if callable_ and not key.startswith("_") and not overrides:
                yield from faults(f"{name}.{key}", member)


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_is_documented(path):
    for package in MODULES[path]:
        pytest.importorskip(package)
    module = pytest.importorskip(path)
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == path
    ]
    ours = {name: getattr(module, name) for name in names if is_ours(getattr(module, name))}
    found = [fault for name, value in ours.items() for fault in faults(name, value)]
    assert ours and not found, "\n".join(found)


def test_the_check_finds_what_is_missing():
    def function(size, *names) -> int:
        """Does something.

        Args:
            size: Bytes.
        """
        return size

    def raising():
        """Does something."""
        raise ValueError("always")

    assert list(faults("f", function)) == ["f: Args lacks names", "f: Returns is missing"]
    assert list(faults("f", raising)) == ["f: Raises lacks ValueError"]
    assert list(faults("f", lambda: None)) == ["f: no docstring"]
