"""Training and validation pipelines of NVIDIA DALI that take turns on one GPU.

Names are imported when first used, so that the memory tools load neither torch nor DALI, and
`dali-lifecycle doctor` runs where those are broken.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core.report import Estimate as Estimate
    from ._core.report import SessionReport as SessionReport
    from ._run.install import install as install
    from .callbacks import Callback as Callback
    from .errors import *  # noqa: F403
    from .loader import Loader as Loader
    from .manager import PipelineManager as PipelineManager
    from .memory.holders import Holder as Holder
    from .memory.holders import find_holders as find_holders
    from .memory.pools import MemoryGuard as MemoryGuard
    from .memory.usage import MemoryUsage as MemoryUsage
    from .memory.usage import Released as Released
    from .memory.usage import memory_usage as memory_usage
    from .memory.usage import release_memory as release_memory
    from .pipelines.runner import BuildContext as BuildContext
    from .plots import MemoryTimeline as MemoryTimeline
    from .plots import contact_sheet as contact_sheet
    from .transforms import per_clip as per_clip
    from .video.clip import Audio as Audio
    from .video.clip import Clip as Clip
    from .video.index.opening import open_video as open_video
    from .video.index.video import Video as Video
    from .video.index.videoset import VideoSet as VideoSet
    from .video.source import ClipSource as ClipSource
    from .video.source import DatasetSource as DatasetSource
    from .video.source import VideoSource as VideoSource
    from .whole import per_video as per_video

__version__ = "0.4.0"

_NAMES = {
    "_core.report": "Estimate SessionReport",
    "_run.install": "install",
    "callbacks": "Callback",
    "errors": """BudgetError ConfigurationError DeviceError LifecycleError LifecycleWarning
        ListError OutOfMemoryError PipelineError StateError StorageError UnknownLoaderError
        UsageError VideoError""",
    "loader": "Loader",
    "manager": "PipelineManager",
    "memory.holders": "Holder find_holders",
    "memory.pools": "MemoryGuard",
    "memory.usage": "MemoryUsage Released memory_usage release_memory",
    "pipelines.runner": "BuildContext",
    "plots": "MemoryTimeline contact_sheet",
    "transforms": "per_clip",
    "video.clip": "Audio Clip",
    "video.index.opening": "open_video",
    "video.index.video": "Video",
    "video.index.videoset": "VideoSet",
    "video.source": "ClipSource DatasetSource VideoSource",
    "whole": "per_video",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # A type checker cannot compute this, and follows the imports above.
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("fn", "ops"):
        return import_module(f".{name}", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f".{_MODULES[name]}", __name__)
    except AttributeError as error:
        # Python would take this to mean that the name does not exist, and drop the cause.
        raise ImportError(f"{name} could not be imported: {error}") from error
    value = getattr(module, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
