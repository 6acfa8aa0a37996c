"""From a name to bytes. Each kind of storage is a `StoredFile`, which a `Storage` chooses."""

from .folders import file_in, names_in
from .kinds import Storage, locate
from .local import LocalFile
from .protocol import (
    BufferedFile,
    Changed,
    StoredFile,
    SystemLimitError,
    Unreadable,
    Version,
    refuse_if_exhausted,
)
from .together import Range, read_together
from .urls import is_url
from .waiting import in_parallel, interruptible

__all__ = [
    "BufferedFile",
    "Changed",
    "LocalFile",
    "Range",
    "Storage",
    "StoredFile",
    "SystemLimitError",
    "Unreadable",
    "Version",
    "file_in",
    "in_parallel",
    "interruptible",
    "is_url",
    "locate",
    "names_in",
    "read_together",
    "refuse_if_exhausted",
]
