"""What a loader has learnt about its files. It outlives a teardown."""

import logging
from contextlib import suppress

from ..manifest.messages import printable
from ..storage import LocalFile, Storage, Unreadable, Version

log = logging.getLogger("dali_lifecycle")


class FileHealth:
    def __init__(self) -> None:
        self._refused: dict[str, Version | None] = {}
        self._said: set[str] = set()

    def refuse(self, path: str, cause: str) -> None:
        """Keep a file from the card's decoders, until it changes."""
        self._refused[path] = _version(path)
        message = f'The GPU could not decode "{printable(path)}" ({cause}), so the CPU will.'
        self.warn_once(f"refused {path}", message)

    def is_refused(self, path: str) -> bool:
        return path in self._refused and self._refused[path] == _version(path)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", message)


def _version(path: str) -> Version | None:
    """Of the file or of its archive. A URL has none, since that would cost a request."""
    with suppress(Unreadable):
        return LocalFile(Storage().split(path)[0]).version()
    return None
