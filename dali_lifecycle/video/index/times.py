"""The times of frames at a variable rate, which stay on the disk until a recipe needs them."""

import functools
import zlib
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..scanning.info import Stamp, timing_of
from ..scanning.scan import scan
from ..storage import Unreadable
from .access import Access
from .cache import IndexCache

VIDEOS_KEPT = 16


class StoredTimes(NamedTuple):
    """Where a video's times are. Its method fills `VideoInfo.load_times`."""

    path: str
    stamp: Stamp
    timing: int
    access: Access
    packed: bytes = b""
    """The times themselves, where the cache could not take them."""

    def load(self) -> NDArray[np.float64]:
        return _load(self)


@functools.lru_cache(VIDEOS_KEPT)
def _load(stored: StoredTimes) -> NDArray[np.float64]:
    storage, index = stored.access.storage, stored.access.index
    packed = stored.packed or (index.load(stored.path)[0] if index else b"")
    with closing(IndexCache()) as cache:
        data = zlib.decompress(packed) if packed else cache.load_times(stored.path, stored.stamp)
        if data and timing_of(times := np.frombuffer(data)) == stored.timing:
            return times
        found = scan(storage.locate_anew(stored.path))
        cache.store([(stored.path, found)])
    if found.info.timing != stored.timing:
        raise Unreadable("has changed since it was indexed")
    return np.frombuffer(zlib.decompress(found.packed_times))
