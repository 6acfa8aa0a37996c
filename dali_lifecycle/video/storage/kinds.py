"""Which kind of storage a name belongs to."""

import re

from .local import LocalFile
from .protocol import StoredFile, Unreadable


def is_url(name: str) -> bool:
    return "://" in name and re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", name) is not None


def locate(name: str) -> StoredFile:
    """The file of this name. It is not touched yet, and need not exist."""
    if is_url(name):
        raise Unreadable("is a URL, and only local files are read")
    return LocalFile(name)
