"""The arguments that say how a collection is read."""

import os
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from .paths import is_path
from .selection import Selection


class ReadOptions(NamedTuple):
    root: str
    """Where relative paths start. Empty until the list's own place is known, if none was given."""
    segments: str | None
    selection: Selection | None
    multi_label: str | bool
    encoding: str | None

    @classmethod
    def of(
        cls, root: Any, segments: Any, columns: Any, multi_label: Any, encoding: Any
    ) -> "ReadOptions":
        """Check the user's arguments."""
        if root is not None and not (is_path(root) and os.path.isdir(root)):
            raise ConfigurationError(f"root={root!r} is not a folder.")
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
        return cls(
            "" if root is None else os.path.abspath(os.fsdecode(root)),
            segments,
            None if columns is None else Selection(columns),
            multi_label or False,
            encoding,
        )
