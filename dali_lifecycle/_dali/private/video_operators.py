"""DALI's video operators: running our reader in their place, and naming those that stay.

Their classes are changed, and not their names. Every spelling in `fn` and `ops` leads to these
classes, so it does not matter how or when a script imported one.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from nvidia.dali import Pipeline, ops
from nvidia.dali.pipeline import do_not_convert

from ..._core import tally
from ..._core.patching import require
from ..._core.warn import Once
from ...errors import ConfigurationError, ListError, UsageError, VideoError

_READERS = {
    "readers.Video": "readers.video",
    "readers.VideoResize": "readers.video_resize",
    "VideoReader": "readers.video",
    "VideoReaderResize": "readers.video_resize",
    "experimental.readers.Video": "experimental.readers.video",
}
_DECODERS = {
    "decoders.Video": "decoders.video",
    "experimental.decoders.Video": "experimental.decoders.video",
    "experimental.inputs.Video": "experimental.inputs.video",
}
_NO_TWIN = "dali-lifecycle has none. VideoSource, or fn.readers.video on the files, is faster."
_NOT_OURS = "it came from nvidia.dali. Use `dali-lifecycle run`, or dali_lifecycle.fn, for ours."

_our_reader: Callable[[str, dict[str, Any]], Any] | None = None
_watched: dict[type, str] = {}
_once = Once()


@functools.cache
def watch_operators() -> None:
    """From now on, one line names each video operator of DALI's that a graph uses."""
    for path, name in (_READERS | _DECODERS).items():
        with suppress(AttributeError):  # Not every release has every spelling.
            _watch(attrgetter(path)(ops), name)


def replace_readers(our_reader: Callable[[str, dict[str, Any]], Any]) -> None:
    """From now on, DALI's readers give what `our_reader(name in fn, arguments)` gives."""
    global _our_reader
    watch_operators()
    if _our_reader is None:
        Pipeline.serialize = _refusing_our_readers(Pipeline.serialize)
    _our_reader = our_reader


def is_installed() -> bool:
    return _our_reader is not None


def reader_classes() -> tuple[type, ...]:
    watch_operators()
    return tuple(kind for kind, name in _watched.items() if name in _READERS.values())


def as_given(arguments: dict[str, Any]) -> dict[str, Any]:
    """DALI takes None for an argument that is left out, and sees no later change to a list."""
    given = {key: value for key, value in arguments.items() if value is not None}
    return {key: list(value) if isinstance(value, list) else value for key, value in given.items()}


def _watch(kind: Any, name: str) -> None:
    construct, call = kind.__init__, kind.__call__
    _watched[kind] = name

    @functools.wraps(construct)
    def __init__(self: Any, **arguments: Any) -> None:
        construct(self, **arguments)
        self._for_our_reader = None
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if name in _DECODERS.values():
            _stays(name, _NO_TWIN)
        elif caller.startswith("nvidia.dali.experimental.dynamic"):
            _stays(name, "ours does not run in dynamic mode. It is faster in a pipeline.")
        elif getattr(Pipeline.current(), "_debug_on", False):
            _stays(name, "ours does not run in debug mode. It is faster without debug=True.")
        elif _our_reader is None:
            _stays(name, _NOT_OURS)
        else:
            # `fn` adds arguments for DALI's messages, whose names start with an underscore.
            self._for_our_reader = as_given({k: v for k, v in arguments.items() if k[0] != "_"})

    @functools.wraps(call)
    def __call__(self: Any, *inputs: Any, **arguments: Any) -> Any:
        if _our_reader and getattr(self, "_for_our_reader", None) is not None and not inputs:
            try:
                nodes = _our_reader(name, self._for_our_reader | as_given(arguments))
            except (ConfigurationError, ListError, UsageError, VideoError) as error:
                reason = " ".join(str(error).split()).split(". ")[0].rstrip(".")
                _stays(name, f"ours, which is faster, cannot serve this call. {reason}.")
            else:
                tally.note_replaced(f"fn.{name}")
                return nodes
        return call(self, *inputs, **arguments)

    kind.__init__, kind.__call__ = do_not_convert(__init__), do_not_convert(__call__)


def _stays(name: str, reason: str) -> None:
    _once.log((name, reason), f"fn.{name} stays DALI's operator: {reason}")


def _refusing_our_readers(serialize: Any) -> Any:
    @functools.wraps(serialize)
    def checked(pipeline: Pipeline, define_graph: Any = None, filename: Any = None) -> Any:
        graph = serialize(pipeline, define_graph)
        require(pipeline, "_ops")
        if any(hasattr(operator, "_fed_by") for operator in pipeline._ops or ()):
            raise UsageError(
                "This pipeline's video reader is dali-lifecycle's, which is fed from Python, so "
                "its serialised graph would not run in Triton, TensorFlow or the C API. Serialise "
                "it in a process without `dali-lifecycle run` and install()."
            )
        return graph if filename is None else serialize(pipeline, None, filename)

    return checked
