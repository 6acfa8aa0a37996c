"""The Python values that a function can read, to tell whether it would define the same graph."""

import dis
import sys
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_CONSTANT_MODULES = ("nvidia.dali.", "math.")


def inputs_of(value: Any, around: tuple[Any, ...] = ()) -> str:
    """Text that changes with them. Any object of an unknown kind is taken to have changed."""
    if isinstance(value, Number | str | range | None):
        return repr(value)
    parts: Any
    if any(value is outer for outer in around):
        parts = ()
    elif isinstance(value, ModuleType | type | FunctionType) and _is_constant(value):
        parts = [id(value)]
    elif _is_constant(type(value)):  # One of DALI's augmentations may wrap a user's function.
        parts = type(value), getattr(value, "__dict__", None) or repr(value)
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, FunctionType):
        parts = hash(value.__code__), vars(value), *_read_by(value)
    elif type(value) in (Namespace, SimpleNamespace):
        parts = vars(value).items()
    elif type(value) in (list, tuple, dict):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return uuid.uuid4().hex
    return f"({', '.join(inputs_of(part, (*around, value)) for part in parts)})"


def _is_constant(value: ModuleType | type | FunctionType) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return f"{module}.".startswith(_CONSTANT_MODULES)


def _read_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    for step in _steps(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            yield function.__globals__.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            yield sys.modules.get(step.argval, object())


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Also those of the functions that it defines."""
    for step in dis.get_instructions(code):
        yield from _steps(step.argval) if isinstance(step.argval, CodeType) else [step]
