"""The times of frames at a variable rate, which stay on the disk until a recipe needs them."""

import functools
import zlib
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cache import IndexCache
from .container import Unreadable
from .info import Stamp
from .scan import scan

VIDEOS_KEPT = 16


class StoredTimes(NamedTuple):
    """Where a video's times are. Its method fills `VideoInfo.load_times`."""

    path: str
    stamp: Stamp
    frames: int
    rate: float
    packed: bytes = b""
    """The times themselves, where the cache could not take them."""

    def load(self) -> NDArray[np.float64]:
        with suppress(Unreadable):
            return _load(self)
        # The file has gone or changed, which reading its frames will report.
        return np.arange(self.frames, dtype=np.float64) / self.rate


@functools.lru_cache(VIDEOS_KEPT)
def _load(stored: StoredTimes) -> NDArray[np.float64]:
    with closing(IndexCache()) as cache:
        if stored.packed:
            data = zlib.decompress(stored.packed)
        elif (cached := cache.load_times(stored.path, stored.stamp)) is not None:
            data = cached
        else:
            found = scan(stored.path)
            cache.store([(stored.path, found)])
            data = zlib.decompress(found.packed_times or zlib.compress(b""))
    times = np.frombuffer(data, np.float64)[: stored.frames]
    if len(times) < stored.frames:
        raise Unreadable("has changed since it was indexed")
    return times
