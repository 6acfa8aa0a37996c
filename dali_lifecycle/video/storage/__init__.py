"""From a name to bytes. Each kind of storage is a `StoredFile`, which a `Storage` chooses."""

from .kinds import Storage, file_in, names_in
from .local import LocalFile, MemoryFile
from .protocol import (
    BufferedFile,
    Changed,
    StoredFile,
    SystemLimitError,
    Unreadable,
    Version,
    refuse_if_exhausted,
)
from .remote import Range, read_together
from .urls import is_url
from .waiting import in_parallel

__all__ = [
    "BufferedFile",
    "Changed",
    "LocalFile",
    "MemoryFile",
    "Range",
    "Storage",
    "StoredFile",
    "SystemLimitError",
    "Unreadable",
    "Version",
    "file_in",
    "in_parallel",
    "is_url",
    "names_in",
    "read_together",
    "refuse_if_exhausted",
]
