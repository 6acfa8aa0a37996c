"""From a name to bytes. Each kind of storage is a `StoredFile`, which `locate` chooses."""

from .kinds import is_url, locate
from .local import LocalFile
from .protocol import StoredFile, SystemLimitError, Unreadable, Version, refuse_if_exhausted

__all__ = [
    "LocalFile",
    "StoredFile",
    "SystemLimitError",
    "Unreadable",
    "Version",
    "is_url",
    "locate",
    "refuse_if_exhausted",
]
