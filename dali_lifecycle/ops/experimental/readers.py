"""`nvidia.dali.ops.experimental.readers`, with `Video` on dali-lifecycle's engine."""

from functools import partial

from nvidia.dali.ops.experimental import readers as _dali

from ..readers import _Reader

__all__ = [name for name in dir(_dali) if not name.startswith("_")]


class Video(_Reader):
    """`fn.experimental.readers.video` in the class style. Calling it gives the data nodes.

    Args:
        **arguments: Those of that function. Each may go to the constructor or to the call, which
            checks them and raises what the function raises.
    """

    _experimental = True


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
