"""`nvidia.dali.ops.readers`, with `Video` and `VideoResize` on dali-lifecycle's engine."""

from functools import partial
from typing import Any

from nvidia.dali.ops import readers as _dali
from nvidia.dali.pipeline import do_not_convert

from .._dali.private.video_operators import as_given
from ..errors import ConfigurationError
from ..pipelines.reader.nodes import reader_nodes

__all__ = [name for name in dir(_dali) if not name.startswith("_")]


class _Reader:
    _resizes = _experimental = False

    def __init__(self, **arguments: Any) -> None:
        self._arguments = as_given(arguments)

    @property
    def device(self) -> str:
        """Where its outputs are: "gpu" or "cpu"."""
        return str(self._arguments.get("device", "cpu"))

    @do_not_convert  # type: ignore[untyped-decorator]
    def __call__(self, **arguments: Any) -> Any:
        more = as_given(arguments)
        if twice := sorted(more.keys() & self._arguments.keys()):
            raise ConfigurationError(
                f"{twice[0]} was given to {type(self).__name__}() and to its call. Pass it once."
            )
        given = self._arguments | more
        return reader_nodes(given, resizes=self._resizes, experimental=self._experimental)


class Video(_Reader):
    """`dali_lifecycle.fn.readers.video` in the class style. Calling it gives the data nodes.

    Args:
        **arguments: Those of that function. Each may go to the constructor or to the call, which
            checks them and raises what the function raises.
    """


class VideoResize(_Reader):
    """`dali_lifecycle.fn.readers.video_resize` in the class style. Calling it gives the data nodes.

    Args:
        **arguments: Those of that function. Each may go to the constructor or to the call, which
            checks them and raises what the function raises.
    """

    _resizes = True


__getattr__ = partial(getattr, _dali)
__dir__ = __all__.copy
