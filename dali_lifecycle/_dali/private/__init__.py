"""The only code that touches DALI's private attributes. It checks that they are there."""

from .blueprint import Blueprint, python_part, retire
from .checks import check_compatible, is_fresh
from .feeding import fed_half
from .graph import ExternalSource, Graph, avoid_fork_after_cuda
from .running import abandon, calls_python, destroy, holds_gpu, share_outputs
from .seeds import explicit_random_states, rewritten_seeds

__all__ = [
    "Blueprint",
    "ExternalSource",
    "Graph",
    "abandon",
    "avoid_fork_after_cuda",
    "calls_python",
    "check_compatible",
    "destroy",
    "explicit_random_states",
    "fed_half",
    "holds_gpu",
    "is_fresh",
    "python_part",
    "retire",
    "rewritten_seeds",
    "share_outputs",
]
