"""The only code that touches DALI's private attributes. It checks that they are there."""

from .checks import check_compatible
from .running import destroy, holds_gpu
from .seeds import explicit_random_states

__all__ = ["check_compatible", "destroy", "explicit_random_states", "holds_gpu"]
