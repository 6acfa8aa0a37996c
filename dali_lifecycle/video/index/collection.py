"""From the arguments that name a collection to its rows."""

import os
from collections.abc import Mapping
from typing import Any

from ..manifest.options import ReadOptions
from ..manifest.paths import looks_like_archive
from ..manifest.patterns import parts_of, public_name
from ..manifest.read import Manifest, read_manifest
from .access import Access


def read_collection(
    videos: Any, access: Access, *, columns: Any, **arguments: Any
) -> tuple[Manifest, ReadOptions]:
    """`arguments` are the others of `ReadOptions.of`."""
    first = public_name((parts_of(videos) or [""])[0])
    if isinstance(columns, Mapping) and looks_like_archive(first) and not os.path.isdir(first):
        columns = {"path": "path", **columns}  # A shard's row has only one video, as a rule.
    options = ReadOptions.of(columns=columns, storage=access.storage, **arguments)
    return read_manifest(videos, options), options
