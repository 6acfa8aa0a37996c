"""Frames by number from FFmpeg's decoders."""

from collections.abc import Iterator

import av
import av.container
import av.video
import numpy as np

from .container import Unreadable, make_strict, open_container
from .info import VideoInfo


class FrameReader:
    """One open video. Asking for rising numbers decodes each frame once."""

    def __init__(self, path: str, info: VideoInfo) -> None:
        self.path = path
        self._info = info
        self._times = info.origin + info.times()
        self._container: av.container.InputContainer | None = None
        self._frames: Iterator[av.VideoFrame] | None = None
        self._position = -1

    def get(self, number: int) -> av.VideoFrame:
        """Raises `Unreadable` if the frame, or one that it depends on, is damaged."""
        key = self._info.key_before(number)
        try:
            if self._frames is None or not key - 1 <= self._position < number:
                self._start_at(key)
            found = self._advance(key, number)
            start = key
            for tries_left in (1, 0):
                # Some containers seek past the place that was asked for.
                if found is None and start > 0:
                    start = self._info.key_before(start - 1) if tries_left else 0
                    self._start_at(start)
                    found = self._advance(key, number)
            if found is None:
                raise Unreadable(f"is damaged: frame {number} is missing")
            return found
        except av.FFmpegError as error:
            self.close()
            raise Unreadable(f"is damaged at or before frame {number} ({error.strerror})") from None
        except Unreadable:
            self.close()
            raise

    def close(self) -> None:
        self._frames = None
        if self._container is not None:
            self._container.close()
            self._container = None

    def _start_at(self, key: int) -> None:
        if key == 0:
            # Not every container can seek back to its very start.
            self.close()
        opened = self._container is None
        container = self._container = self._container or open_container(self.path)
        stream = container.streams[self._info.stream]
        assert isinstance(stream, av.video.VideoStream)
        if opened:
            make_strict(stream)
        if key > 0:
            assert stream.time_base is not None
            jitter = 0 if self._info.packed_times else 0.46 / self._info.rate
            container.seek(round((self._times[key] + jitter) / stream.time_base), stream=stream)
        self._frames = container.decode(stream)
        self._position = -1

    def _advance(self, key: int, number: int) -> av.VideoFrame | None:
        """Decode up to a frame. None if it, or a frame between it and its key frame, never came."""
        assert self._frames is not None
        for frame in self._frames:
            previous, self._position = self._position, self._number_of(frame)
            if self._position < key:
                continue
            if self._position != max(key, previous + 1):
                return None
            if frame.is_corrupt:
                raise Unreadable(f"is damaged at frame {self._position}")
            if self._position == number:
                return frame
        return None

    def _number_of(self, frame: av.VideoFrame) -> int:
        if not self._info.seekable or frame.time is None:
            return self._position + 1
        later = min(int(np.searchsorted(self._times, frame.time)), len(self._times) - 1)
        nearer_before = (
            later and frame.time - self._times[later - 1] < self._times[later] - frame.time
        )
        return later - 1 if nearer_before else later
