"""Training and validation pipelines of NVIDIA DALI that take turns on one GPU.

Names are imported when first used, so that the memory tools load neither torch nor DALI, and
`dali-lifecycle doctor` runs where those are broken.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core.estimate import Estimate
    from ._core.report import SessionReport
    from .callbacks import Callback
    from .errors import (
        BudgetError,
        ConfigurationError,
        DeviceError,
        LifecycleError,
        LifecycleWarning,
        ListError,
        OutOfMemoryError,
        PipelineError,
        StateError,
        StorageError,
        UnknownLoaderError,
        UsageError,
        VideoError,
    )
    from .loader import Loader
    from .manager import PipelineManager
    from .memory.guard import MemoryGuard
    from .memory.holders import Holder, find_holders
    from .memory.usage import MemoryUsage, Released, memory_usage, release_memory
    from .pipelines.runner import BuildContext
    from .plots import MemoryTimeline, contact_sheet
    from .transforms import per_clip
    from .video.index.video import Video
    from .video.index.videoset import VideoSet
    from .video.sampling.clip import Audio, Clip
    from .video.source import ClipSource, VideoSource

__version__ = "0.4.0.dev0"

__all__ = [
    "Audio",
    "BudgetError",
    "BuildContext",
    "Callback",
    "Clip",
    "ClipSource",
    "ConfigurationError",
    "DeviceError",
    "Estimate",
    "Holder",
    "LifecycleError",
    "LifecycleWarning",
    "ListError",
    "Loader",
    "MemoryGuard",
    "MemoryTimeline",
    "MemoryUsage",
    "OutOfMemoryError",
    "PipelineError",
    "PipelineManager",
    "Released",
    "SessionReport",
    "StateError",
    "StorageError",
    "UnknownLoaderError",
    "UsageError",
    "Video",
    "VideoError",
    "VideoSet",
    "VideoSource",
    "contact_sheet",
    "find_holders",
    "memory_usage",
    "per_clip",
    "release_memory",
]

_MODULES = {
    "Callback": "callbacks",
    "contact_sheet": "plots",
    "Loader": "loader",
    "PipelineManager": "manager",
    "Estimate": "_core.estimate",
    "MemoryGuard": "memory.guard",
    "Holder": "memory.holders",
    "find_holders": "memory.holders",
    "MemoryUsage": "memory.usage",
    "Released": "memory.usage",
    "memory_usage": "memory.usage",
    "release_memory": "memory.usage",
    "BuildContext": "pipelines.runner",
    "SessionReport": "_core.report",
    "MemoryTimeline": "plots",
    "per_clip": "transforms",
    "Video": "video.index.video",
    "VideoSet": "video.index.videoset",
    "Audio": "video.sampling.clip",
    "Clip": "video.sampling.clip",
    "ClipSource": "video.source",
    "VideoSource": "video.source",
}


def __getattr__(name: str) -> Any:
    if name in ("fn", "ops"):
        return import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f".{_MODULES.get(name, 'errors')}", __name__)
    except AttributeError as error:
        # Python would take this to mean that the name does not exist, and drop the cause.
        raise ImportError(f"{name} could not be imported: {error}") from error
    value = getattr(module, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
