"""`nvidia.dali.fn`, with video readers that run on dali-lifecycle's engine.

Every name is DALI's own, except `readers.video`, `readers.video_resize`, their old spellings
`video_reader` and `video_reader_resize`, and `experimental.readers.video`.
"""

from functools import partial

from nvidia.dali import fn as _dali

from .._dali.private.video_operators import watch_operators
from . import experimental, readers
from .readers import video as video_reader
from .readers import video_resize as video_reader_resize

__all__ = ["experimental", "readers", "video_reader", "video_reader_resize"]
__all__ += [name for name in dir(_dali) if not name.startswith("_") and name not in __all__]


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
watch_operators()
