"""The variables through which a script reaches its objects."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from inspect import CO_OPTIMIZED
from itertools import chain
from types import (
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any

Trail = tuple["Trail | None", str, Any]
"""The way to the parent, a pattern for the last step, and the key that fills the pattern."""

_LEAVES = frozenset({str, bytes, int, float, complex, bool, type(None)})
_FRAME_SCOPE_AND_ARGUMENT = 3


def walk(wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Each reachable object that is `wanted`, with a shortest expression that leads to it.

    No property or other code of the objects is run. The script's own variables are searched
    first, so that they, and not some library's, name what both can reach.
    """
    seen: dict[int, Any] = {}
    seen[id(seen)] = None
    for roots in _roots():
        queue = deque(roots)
        while queue:
            trail, value = queue.popleft()
            kind = type(value)
            if kind in _LEAVES or id(value) in seen or issubclass(kind, ModuleType):
                continue
            seen[id(value)] = value  # Kept alive, so that its id is not reused.
            if wanted(value):
                yield _spell(trail), value
            else:
                queue.extend(((trail, step, key), child) for step, key, child in _children(value))


def _roots() -> Iterator[list[tuple[Trail, Any]]]:
    modules = {name: module for name, module in list(sys.modules.items()) if _is_module(module)}
    frames = []
    for frame in sys._current_frames().values():  # noqa: SLF001  # Documented, despite its name.
        current: FrameType | None = frame
        while current is not None:
            if not current.f_globals.get("__name__", "").startswith(f"{__package__}."):
                frames.append(current)
            current = current.f_back
    scopes = [vars(modules["__main__"])] if "__main__" in modules else []
    # A notebook's `_`, `_12` and `Out` come last, since the user's own name is the better clue.
    variables = sorted(chain(*(list(scope.items()) for scope in scopes)), key=_is_history)
    yield [((None, "{}", name), value) for name, value in variables]
    yield [
        ((None, f"{{}} (local to {frame.f_code.co_name}())", name), value)
        for frame in frames
        for name, value in _variables(frame)
    ]
    named = [(frame.f_globals.get("__name__"), frame.f_globals) for frame in frames]
    named += [
        (name, object.__getattribute__(module, "__dict__")) for name, module in modules.items()
    ]
    yield [
        (((None, "{}", module), ".{}", name), value)
        for module, scope in named
        for name, value in list(scope.items())
    ]


def _is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)


def _is_history(variable: tuple[str, Any]) -> bool:
    return str(variable[0]).startswith("_") or variable[0] == "Out"


def _children(value: Any) -> Iterator[tuple[str, Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, child in list(dict.items(value)):
            yield "[{!r}]" if type(key) in _LEAVES else "[...]", key, child
            yield ".keys()", None, key
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            for index, child in enumerate(list(sequence.__iter__(value))):
                yield "[{}]", index, child
    if kind is FrameType:
        yield from _locals(value, "")
        return
    if kind is GeneratorType and value.gi_frame is not None:
        yield from _locals(value.gi_frame, ".gi_frame")
    for base, names in _SPECIAL.items():
        if issubclass(kind, base):
            for name in names:
                yield ".{}", name, object.__getattribute__(value, name)
    if kind is FunctionType:
        return  # Its globals are searched as a module's.
    yield from _attributes(value)
    if kind not in (dict, list, tuple) and not issubclass(kind, type):
        for child in gc.get_referents(value):
            yield ".cell_contents" if kind is CellType else "<...>", None, child


_SPECIAL: dict[type, tuple[str, ...]] = {
    BaseException: ("__traceback__", "__cause__", "__context__"),
    TracebackType: ("tb_frame", "tb_next"),
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__self__",),
}


def _locals(frame: FrameType, way: str) -> Iterator[tuple[str, Any, Any]]:
    if not frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        for name, child in _variables(frame):
            yield way + ".f_locals[{!r}]", name, child


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    """A frame's locals, read so that a later `del` still frees them."""
    scope = frame.f_locals
    if scope is frame.f_globals:
        return []
    variables = list(scope.items())
    # Before Python 3.13 a function's frame keeps this copy. It may be emptied unless a debugger
    # would write it back, or the script has it from locals().
    copied = type(scope) is dict and frame.f_code.co_flags & CO_OPTIMIZED
    if copied and frame.f_trace is None and sys.getrefcount(scope) <= _FRAME_SCOPE_AND_ARGUMENT:
        scope.clear()
    return variables


def _attributes(value: Any) -> Iterator[tuple[str, Any, Any]]:
    kind = type(value)
    if issubclass(kind, type):
        for name, child in list(type.__dict__["__dict__"].__get__(value).items()):
            yield ".{}", name, child
        return
    for base in kind.__mro__:
        members = vars(base)
        if "__slots__" in members:
            for name, member in members.items():
                if type(member) is MemberDescriptorType:
                    try:
                        yield ".{}", name, member.__get__(value)
                    except AttributeError:  # The slot is empty.
                        continue
        if type(members.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            scope = members["__dict__"].__get__(value)
            if type(scope) is dict:
                yield from ((".{}", *item) for item in list(scope.items()))


def _spell(trail: Trail | None) -> str:
    steps = []
    while trail is not None:
        trail, pattern, key = trail
        steps.append(pattern.format(key))
    name, local, scope = steps.pop().partition(" (local to ")
    return name + "".join(reversed(steps)) + local + scope
