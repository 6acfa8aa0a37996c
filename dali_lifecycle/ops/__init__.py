"""`nvidia.dali.ops`, with video readers that run on dali-lifecycle's engine.

Every name is DALI's own, except `readers.Video`, `readers.VideoResize`, their old spellings
`VideoReader` and `VideoReaderResize`, and `experimental.readers.Video`.
"""

from functools import partial

from nvidia.dali import ops as _dali

from .._dali.private.video_operators import watch_operators
from . import experimental, readers
from .readers import Video as VideoReader
from .readers import VideoResize as VideoReaderResize

__all__ = ["VideoReader", "VideoReaderResize", "experimental", "readers"]
__all__ += [name for name in dir(_dali) if not name.startswith("_") and name not in __all__]


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
watch_operators()
