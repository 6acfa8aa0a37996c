"""What `dali-lifecycle check` asks about a video."""

from contextlib import closing

from ..index.catalog import Video
from ..index.container import Unreadable
from ..index.info import VideoInfo
from .frames import FrameReader


def cpu_only_reason(info: VideoInfo) -> str:
    """Why no card would decode this video; empty if one might."""
    return info.slow_reason


def find_damage(video: Video) -> str:
    """Decode every frame. Returns what is wrong, or nothing."""
    with closing(FrameReader(video.path, video.info)) as reader:
        try:
            for number in range(video.first, video.end):
                reader.get(number)
        except Unreadable as error:
            return str(error)
    return ""
