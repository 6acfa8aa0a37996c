"""Checks on the arguments that users pass."""

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Hashable
from typing import Any

from ..errors import ConfigurationError


def whole_number(name: str, value: Any, minimum: int | None = None, limit: float = math.inf) -> int:
    """Return `value` as an int. NumPy's integers pass; floats and booleans do not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ConfigurationError(f"{name} must be a whole number{bound}, not {value!r}.")
    if number > limit:
        raise ConfigurationError(f"{name}={number} is past the limit of {limit:,}.")
    return number


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not (isinstance(value, Hashable) and value in choices):
        raise ConfigurationError(f"{name} must be one of {choices}, not {value!r}.")
    return value


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and 0 < float(value) < math.inf
    ):
        raise ConfigurationError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that a call must fill."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        # Built-ins have no signature, nor has a partial that gives a `pipeline_def` its batch size.
        return []
    return [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def call_with(function: Callable[..., Any], *values: Any) -> Any:
    """Call `function` with `values` as its required parameters, keyword-only ones included."""
    by_name = [p.name for p in required_parameters(function) if p.kind is p.KEYWORD_ONLY]
    split = len(values) - len(by_name)
    return function(*values[:split], **dict(zip(by_name, values[split:], strict=True)))
