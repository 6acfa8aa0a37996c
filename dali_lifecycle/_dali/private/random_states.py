"""Random operators that are given their state with each run, and so keep none."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nvidia.dali import ops

from .checks import require
from .graph import _is_seed, _patching


@contextmanager
def explicit_random_states(state_for: Callable[[int | None], Any]) -> Iterator[None]:
    """Give each random operator that this thread makes its state as an input, for every run.

    `state_for(seed)` gives that input's data node, and is told the operator's seed if it has one.
    """
    require(ops, "_process_arguments", "_process_argument_inputs")
    thread = threading.get_ident()
    seeds: list[int | None] = []

    def note_seed(schema: Any, spec: Any, arguments: dict[str, Any], *rest: Any) -> Any:
        if threading.get_ident() == thread and schema.HasArgument("_random_state"):
            seeds.append(int(arguments["seed"]) if _is_seed(arguments.get("seed")) else None)
        return originals[0](schema, spec, arguments, *rest)

    def add_state(schema: Any, spec: Any, inputs: dict[str, Any], *rest: Any) -> Any:
        if threading.get_ident() == thread and schema.HasArgument("_random_state"):
            seed = next((seed for seed in seeds if seed is not None), None)
            seeds.clear()
            inputs = {**inputs, "_random_state": state_for(seed)}
        return originals[1](schema, spec, inputs, *rest)

    with _patching:
        originals = ops._process_arguments, ops._process_argument_inputs
        ops._process_arguments, ops._process_argument_inputs = note_seed, add_state
        try:
            yield
        finally:
            ops._process_arguments, ops._process_argument_inputs = originals
