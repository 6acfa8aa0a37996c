"""The seeds and random states of operators, caught while a pipeline's graph is defined.

An operator's arguments can be neither read nor replaced afterwards.
"""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nvidia.dali import _conditionals, backend, ops
from nvidia.dali.data_node import DataNode

from ..._core.patching import patched, require
from ..serialized import SEED_ARGUMENTS

_patching = threading.RLock()
_operators_seen: set[tuple[str, ...]] = set()
_rewrite: ContextVar[Callable[[str, int], int] | None] = ContextVar("rewrite", default=None)

Arguments = dict[str, Any]


def is_seed(value: Any) -> bool:
    """DALI takes None and -1 to mean that it should choose."""
    return hasattr(value, "__index__") and value >= 0


@contextmanager
def rewritten_seeds(rewrite: Callable[[str, int], int]) -> Iterator[list[Any]]:
    """Pass each seed that this thread writes into an operator through `rewrite(argument, seed)`.

    Gives the list of operator specifications that were changed.
    """
    changed: list[Any] = []

    def reseed(schema: Any, spec: Any, arguments: Arguments) -> Arguments:
        names = [name for name in SEED_ARGUMENTS if is_seed(arguments.get(name))]
        if names:
            changed.append(spec)
        return arguments | {name: rewrite(name, int(arguments[name])) for name in names}

    token = _rewrite.set(rewrite)
    try:
        with _intercepted("_process_arguments", reseed):
            yield changed
    finally:
        _rewrite.reset(token)


def rewritten_seed(seed: int) -> int:
    """For an operator that is written in Python: what `rewritten_seeds` makes of its seed."""
    rewrite = _rewrite.get()
    return seed if rewrite is None else rewrite("seed", seed)


@contextmanager
def explicit_random_states(state_for: Callable[[int | None], Any]) -> Iterator[None]:
    """Give each random operator that this thread makes its state as an input, so it keeps none.

    `state_for(seed)` gives that input's data node, and is told the operator's seed if it has one.
    """
    require(backend.GetSchema("random__Uniform"), "_random_state", has=backend.OpSchema.HasArgument)
    require(_conditionals, "conditionals_enabled", "apply_conditional_split")
    seeds: list[int] = []

    def note_seed(schema: Any, spec: Any, arguments: Arguments) -> Arguments:
        if schema.HasArgument("_random_state") and is_seed(arguments.get("seed")):
            seeds.append(int(arguments["seed"]))
        return arguments

    def add_state(schema: Any, spec: Any, inputs: Arguments) -> Arguments:
        if not schema.HasArgument("_random_state"):
            return inputs
        seed = seeds[0] if seeds else None
        seeds.clear()
        state = state_for(seed)
        # In a branch an operator sees that branch's samples, unless it has no input at all.
        has_input = spec.NumInput() or any(isinstance(each, DataNode) for each in inputs.values())
        if has_input and _conditionals.conditionals_enabled():
            state = _conditionals.apply_conditional_split(state)
        return inputs | {"_random_state": state}

    with (
        _intercepted("_process_arguments", note_seed),
        _intercepted("_process_argument_inputs", add_state),
    ):
        yield


@contextmanager
def deprecations_once() -> Iterator[None]:
    """DALI warns at every use of a deprecated operator, whatever the filters for warnings say."""
    require(ops, "_handle_op_deprecation")

    def warn_once(schemas: Any, *name: str) -> None:
        if name not in _operators_seen:
            _operators_seen.add(name)
            # What DALI's own augmentations use is not the user's to mend.
            modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if "nvidia.dali.auto_aug.augmentations" not in modules:
                warn(schemas, *name)

    with _patching:
        warn = ops._handle_op_deprecation
        with patched(ops, _handle_op_deprecation=warn_once):
            yield


@contextmanager
def _intercepted(
    function: str, change: Callable[[Any, Any, Arguments], Arguments]
) -> Iterator[None]:
    """Have that function of `ops` get `change(schema, spec, arguments)`, on this thread alone."""
    require(ops, function)
    thread = threading.get_ident()

    def process(schema: Any, spec: Any, arguments: Arguments, *rest: Any) -> Any:
        if threading.get_ident() == thread:
            arguments = change(schema, spec, arguments)
        return original(schema, spec, arguments, *rest)

    with _patching:
        original = getattr(ops, function)
        with patched(ops, **{function: process}):
            yield
