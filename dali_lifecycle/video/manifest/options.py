"""The arguments that say how a collection is read."""

import os
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from ..storage import Storage, is_url
from ..storage.urls import Url
from .columns import Selection
from .paths import is_path, looks_like_archive


class ReadOptions(NamedTuple):
    root: str
    """Where relative paths start. Empty until the list's own place is known, if none was given."""
    segments: str | None
    selection: Selection | None
    multi_label: str | bool
    encoding: str | None
    storage: Storage


def checked_options(
    storage: Storage, root: Any, segments: Any, columns: Any, multi_label: Any, encoding: Any
) -> ReadOptions:
    root = "" if root is None else _checked_root(root, storage)
    if segments not in (None, "frames", "seconds"):
        raise ConfigurationError(f'segments must be "frames" or "seconds", not {segments!r}.')
    if not isinstance(multi_label, str | bool | None) or multi_label == "":
        raise ConfigurationError(
            'multi_label must be the separator between labels, such as ";", or True where '
            f"cells are lists, not {multi_label!r}."
        )
    if encoding is not None:
        try:
            "a".encode(encoding)
        except (LookupError, TypeError, ValueError):
            raise ConfigurationError(
                f"encoding={encoding!r} is not a text encoding. Give a name that Python "
                'knows, such as "utf-8", "shift_jis" or "cp1251".'
            ) from None
    selection = None if columns is None else Selection(columns)
    return ReadOptions(root, segments, selection, multi_label or False, encoding, storage)


def _checked_root(root: Any, storage: Storage) -> str:
    if is_path(root):
        if is_url(path := os.path.expanduser(os.fsdecode(root))):
            return storage.allow_folder(Url.parse(path))
        outer = storage.split(os.path.abspath(path))[0]
        if os.path.isdir(path) or (looks_like_archive(outer) and os.path.isfile(outer)):
            return os.path.abspath(path)
    raise ConfigurationError(f"root={root!r} is not a folder.")
