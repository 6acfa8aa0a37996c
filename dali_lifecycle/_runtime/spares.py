"""Costly parts, such as video decoders, that a closing stream leaves for the next one."""

from contextlib import ExitStack
from typing import Any

from .._core.cursor import Cursor
from .._core.source import Placement, Source, SpareParts, Stream


class Spares:
    """Holds those parts during a switch. Between a manager's calls it is empty."""

    def __init__(self) -> None:
        self._parts: SpareParts = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def take_from(self, stream: Stream) -> None:
        """Close a stream, and keep what it hands over."""
        if not stream.hands_over:
            stream.close()
            return
        kept: SpareParts = {}
        try:
            stream.close(keep=kept)
        finally:
            displaced = [self._parts[key] for key in kept if key in self._parts]
            self._parts |= kept
            _close_all(displaced)

    def open(self, source: Source, placement: Placement, cursor: Cursor) -> Stream:
        """Open a stream with the parts that it can use. The caller closes the rest."""
        if source.takes_spares:
            return source.open(placement, cursor, spares=self._parts)
        self.close()
        return source.open(placement, cursor)

    def close(self) -> None:
        parts = list(self._parts.values())
        self._parts.clear()
        _close_all(parts)


def _close_all(parts: list[Any]) -> None:
    with ExitStack() as steps:
        for part in parts:
            steps.callback(part.close)
