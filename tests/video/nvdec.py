"""A stand-in for PyNvVideoCodec where there is no GPU, with FFmpeg behind its interface."""

import ctypes
from types import SimpleNamespace

import av
import numpy as np

from dali_lifecycle.video.decoding.capabilities import CODECS
from dali_lifecycle.video.index.container import padded_packet


class Frame:
    def __init__(self, frame, buffer):
        self._stamp = frame.pts
        kind = np.uint16 if frame.format.components[0].bits > 8 else np.uint8
        luma, *chroma = (
            np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        )
        rows = [np.pad(luma, ((0, 0), (0, frame.width % 2))), np.stack(chroma, -1)]
        samples = np.concatenate([part.flatten() for part in rows])
        self._size = samples.nbytes
        self._buffer = buffer
        buffer[: self._size] = (samples << 6 if kind is np.uint16 else samples).view(np.uint8)

    def framesize(self):
        return self._size

    def getPTS(self):
        return self._stamp

    def GetPtrToPlane(self, plane):
        return self._buffer.ctypes.data


class Decoder:
    """Like the real one, it reuses its buffers in each call, and refuses a frame that is larger."""

    def __init__(self, codec, maxwidth, maxheight, **settings):
        self._codec = {number: name for name, number in CODECS.items()}[codec]
        self._largest = maxwidth, maxheight
        self._context = None
        self._buffers = []
        self._unstamped = []
        self._fed = self._parsed = self._time = self._earliest = 0

    def SetSeekPTS(self, earliest):
        self._earliest = earliest

    def setReconfigParams(self, width, height):
        pass

    def Decode(self, packet):
        context = self._context = self._context or av.CodecContext.create(self._codec, "r")
        data, ends = ctypes.string_at(packet.bsl_data, packet.bsl), packet.decode_flag & 1
        packets = [data] * bool(data)
        if not self._codec.startswith("vp"):
            packets = [*(context.parse(data) if data else ()), *(context.parse() if ends else ())]
        self._unstamped.append((self._fed, packet.pts))
        self._fed += len(data)
        frames = [frame for each in packets for frame in context.decode(self._stamped(each))]
        if ends:
            frames += context.decode(None)
            self._context, self._unstamped, self._parsed = None, [], self._fed
        for frame in frames:
            self._time = frame.pts = self._time + 1000 if frame.pts is None else frame.pts
        frames = [frame for frame in frames if frame.pts >= self._earliest]
        width, height = self._largest
        assert all(frame.width <= width and frame.height <= height for frame in frames)
        self._buffers += [
            np.empty(3 * width * height, np.uint8) for _ in frames[len(self._buffers) :]
        ]
        return [Frame(*pair) for pair in zip(frames, self._buffers, strict=False)]

    def _stamped(self, data):
        """A call's stamp goes to the first picture that starts in it."""
        packet = padded_packet(data)
        while self._unstamped and self._unstamped[0][0] <= self._parsed:
            packet.pts = self._unstamped.pop(0)[1]
        self._parsed += packet.size
        return packet


LIBRARY = SimpleNamespace(
    PacketData=SimpleNamespace,
    CreateDecoder=Decoder,
    cudaVideoCodec=int,
)


class Watched:
    """The real library or the stand-in, with a record of its decoders and a hook on each call."""

    def __init__(self, library):
        self._library = library
        self.made = self.alive = self.calls = 0
        self.after_call = lambda frames: frames

    def __getattr__(self, name):
        return getattr(self._library, name)

    def CreateDecoder(self, **settings):
        self.made += 1
        self.alive += 1
        return _WatchedDecoder(self, self._library.CreateDecoder(**settings))


class _WatchedDecoder:
    def __init__(self, watched, decoder):
        self._watched, self._decoder = watched, decoder
        self.setReconfigParams = decoder.setReconfigParams
        self.SetSeekPTS = decoder.SetSeekPTS

    def Decode(self, packet):
        self._watched.calls += 1
        return self._watched.after_call(self._decoder.Decode(packet))

    def __del__(self):
        self._watched.alive -= 1
