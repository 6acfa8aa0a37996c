"""How the files of a collection are reached."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from ..storage import Storage, is_url
from .cache import IndexCache
from .portable import IndexFile


class CachedListings(NamedTuple):
    """The listings of archives in an `IndexCache`. Unlike that, it can be pickled."""

    file: Path | None = None

    def load_listing(self, archive: str) -> bytes | None:
        with closing(IndexCache(self.file)) as cache:
            return cache.load_listing(archive)

    def store_listing(self, archive: str, packed: bytes) -> None:
        with closing(IndexCache(self.file)) as cache:
            cache.store_listing(archive, packed)


@dataclass(frozen=True)
class Access:
    storage: Storage
    index: IndexFile | None = None

    @classmethod
    def of(cls, storage_options: Any = None, index: Any = None) -> "Access":
        """From the user's arguments."""
        storage = Storage(storage_options)
        storage.caches = [CachedListings()]
        if index is None:
            return cls(storage)
        if not isinstance(index, str | os.PathLike):
            raise ConfigurationError(
                "index must be the path or URL of a file that `dali-lifecycle index` wrote, not a "
                f"{type(index).__name__}."
            )
        storage.trusted = opened = IndexFile(storage.locate(name_given(storage, index)))
        return cls(storage, opened)


def name_given(storage: Storage, file: "str | os.PathLike[str]") -> str:
    """The name of a path or URL that the user gave."""
    path = os.fsdecode(file)
    return storage.allow_file(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))


LOCAL = Access.of()
"""For local files that have no index of their own."""
