"""Videos, grouped by what they ask of a decoder."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ..index.catalog import Video
from ..index.info import VideoInfo


@dataclass
class Kind:
    """Videos that take the same route and the same memory."""

    info: VideoInfo
    videos: int = 0
    rate: float = 0.0
    interval: int = 0
    """The highest rate, and the longest key-frame interval."""


def group_by_kind(videos: Iterable[Video]) -> list[Kind]:
    kinds: dict[Hashable, Kind] = {}
    for video in videos:
        info = video.info
        key = info.format, info.orientation, info.references, info.slow_reason
        kind = kinds.get(key) or kinds.setdefault(key, Kind(info))
        kind.videos += 1
        kind.rate = max(kind.rate, info.rate)
        kind.interval = max(kind.interval, info.longest_interval)
    return list(kinds.values())
