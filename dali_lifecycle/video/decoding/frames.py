"""Frames by number from FFmpeg's decoders."""

from collections.abc import Iterator
from typing import Any

import av
import av.container
import av.video
import numpy as np

from ..index.container import Unreadable, make_strict, open_container
from ..index.info import VideoInfo

_RUN_UPS = (8, 64, 512)
"""Frames by which to back off, in turn, when a seek misses its key frame."""
_GUESSED_TIMES = ("mpeg", "mpegts", "wtv", "mpegvideo", "m4v", "vc1")
_STAMPS_TO_SETTLE = 4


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
            for run_up in (*_RUN_UPS, key):
                # Some containers seek past the place that was asked for.
                if found is None and start > max(0, key - run_up):
                    start = self._info.key_before(max(0, key - run_up))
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
        self._position = -1
        if key > 0:
            assert stream.time_base is not None
            jitter = 0 if self._info.packed_times else 0.46 / self._info.rate
            try:
                container.seek(round((self._times[key] + jitter) / stream.time_base), stream=stream)
            except av.FFmpegError:  # A miss like any other: the file may read well from its start.
                self._frames = iter(())
                return
        packets = container.demux(stream)
        if key > 0 and container.format.name in _GUESSED_TIMES:
            packets = _settled(packets)
        self._frames = (frame for packet in packets for frame in stream.decode(packet))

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


def _settled(packets: Iterator["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
    """The packets from the first key frame whose time is sure after a seek.

    MPEG streams stamp only some frames. FFmpeg counts on from those, and after a seek it gives
    the first stamp to the tail of an earlier frame, so that the next frames pass for later ones.
    """
    stamps = 0
    for packet in packets:
        stamps += packet.pos is not None
        if stamps >= _STAMPS_TO_SETTLE and packet.is_keyframe:
            yield packet
            yield from packets
