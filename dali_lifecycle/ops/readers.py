"""`nvidia.dali.ops.readers`, with `Video` and `VideoResize` on dali-lifecycle's engine."""

from typing import Any

from nvidia.dali.ops import readers as _dali

from .._reader.nodes import ReaderOperator

__all__ = [name for name in dir(_dali) if not name.startswith("_")]


class Video(ReaderOperator):
    """`dali_lifecycle.fn.readers.video` in the class style. Calling it gives the data nodes.

    Args:
        **arguments: Those of that function. Each may go to the constructor or to the call, which
            checks them and raises what the function raises.
    """


class VideoResize(ReaderOperator):
    """`dali_lifecycle.fn.readers.video_resize` in the class style. Calling it gives the data nodes.

    Args:
        **arguments: Those of that function. Each may go to the constructor or to the call, which
            checks them and raises what the function raises.
    """

    _resizes = True


def __getattr__(name: str) -> Any:
    return getattr(_dali, name)


def __dir__() -> list[str]:
    return __all__
