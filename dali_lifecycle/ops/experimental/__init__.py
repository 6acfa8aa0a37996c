"""`nvidia.dali.ops.experimental`. Every name is DALI's own, except `readers.Video`."""

from functools import partial

from nvidia.dali.ops import experimental as _dali

from . import readers

__all__ = ["readers"]
__all__ += [name for name in dir(_dali) if not name.startswith("_") and name not in __all__]


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
