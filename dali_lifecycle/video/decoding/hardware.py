"""One long-lived NVDEC decoder, driven through PyNvVideoCodec."""

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..index.info import VideoInfo
from ..planning.runs import Run, lead_in
from . import capabilities
from .assignment import DecoderSpec, work_of
from .driver import new_copier
from .frames import FrameFormat
from .joining import joined, most_joined
from .reader import PacketReader

_END_OF_STREAM = 1
"""With this flag the decoder gives up the frames that it holds back, and takes any key frame."""
_LEAST_LEAD_IN = 8
"""Fewer packets are not worth a call of their own."""
_STAMP_STEP = 2**32
"""A call's first picture gets its stamp. The decoder gives the next ones times just after it."""
_NEVER = 2**62
_WORK_OF_A_RESTART = 4_000_000
"""In pixels: ten pictures at 240p, and three at 720p."""
_CALLS_PREPARED = 16
"""After a call a thread wakes to cold caches, so it prepares many calls while they are warm."""

Found = tuple[list[int], list[int]]
"""Frames' numbers, and their addresses."""


class DecoderMismatch(Exception):
    """The card's decoder sees a file differently from the index."""


def packets_a_call(codec: str, frame_bytes: int, call_bytes: int) -> int:
    """The decoder keeps a buffer for each frame that comes out of one call."""
    return max(1, min(most_joined(codec), call_bytes // frame_bytes))


def packets_a_restart(info: VideoInfo) -> int:
    """The packets that take a decoder as long as ending one run and starting another."""
    return int(_WORK_OF_A_RESTART // work_of(info, 1))


class HardwareDecoder:
    """One thread uses it at a time. The driver's decoder is made with the first packet."""

    def __init__(self, spec: DecoderSpec, device: torch.device) -> None:
        self.spec = spec
        self.calling_since: float | None = None
        """When the call that has yet to return began."""
        self.copier = new_copier(device)
        self._size: tuple[int, int] | None = None
        self._in_run = False
        """A run was cut short by a switch, and left frames in the decoder."""
        try:
            library = capabilities.nvdec_library()
            self._packet = library.PacketData()
            self._decoder = library.CreateDecoder(
                gpuid=device.index or 0,
                codec=library.cudaVideoCodec(capabilities.CODECS[spec.family.codec]),
                cudacontext=self.copier.context,
                cudastream=self.copier.handle,
                usedevicememory=True,
                maxwidth=spec.width,
                maxheight=spec.height,
            )
        except BaseException:
            self.copier.close()
            raise

    def close(self) -> None:
        self.copier.synchronize()
        self._decoder = None
        self.copier.close()

    def decode(
        self, reader: PacketReader, run: Run, call_bytes: int | None, after_call: Callable[[], None]
    ) -> Iterator[Found]:
        """The wanted frames, whose addresses hold until more are asked for.

        The decoder's timestamps are not to be trusted, so the frames are known by counting them.
        With `call_bytes=None` it takes no shortcut: one packet a call, and every picture put out.
        """
        outputs, wanted, info = run.outputs, run.wanted, reader.table.info
        assert outputs is not None
        form = FrameFormat.of(info)
        frame_bytes = form.nbytes * (1 + form.truncated)
        if self._in_run:
            self._call(0, 0, _END_OF_STREAM)
        self._in_run = True
        self._expect(info.height, info.width)
        packets, fed = reader.bare_packets(run), 0
        if call_bytes is not None and info.codec == "h264" and len(outputs) == len(run.packets):
            fed = self._pass_over(packets, run, after_call)
        # By the largest frame, because the buffers grow to that.
        most = packets_a_call(info.codec, self.spec.frame_bytes, call_bytes or 0)
        count, stamps = None if fed else 0, set()
        for data, address, flags in _prepared(joined(info.codec, packets, most)):
            stamp = 0
            if count is None:
                stamps.add(stamp := (outputs.index(run.packets[fed]) + 1) * _STAMP_STEP)
                fed += most
            frames = self._call(address, len(data), flags, stamp)
            after_call()
            if count is None:
                frames = list(itertools.dropwhile(lambda f: f.getPTS() not in stamps, frames))
                if not frames:
                    continue
                count = frames[0].getPTS() // _STAMP_STEP - 1
                if not wanted.keys().isdisjoint(outputs[:count]):
                    raise DecoderMismatch("a stamp was lost")
            numbers, addresses = [], []
            for packet, frame in zip(outputs[count:], frames, strict=False):
                if packet in wanted:
                    numbers.append(wanted[packet])
                    addresses.append(frame.GetPtrToPlane(0))
            if numbers and not frames[0].framesize() == frames[-1].framesize() == frame_bytes:
                raise DecoderMismatch("its frames have another size")
            yield numbers, addresses
            count += len(frames)
        self._in_run = False
        if count != len(outputs):
            raise DecoderMismatch(f"{count or 0} frames came for {len(outputs)} pictures")

    def _pass_over(self, packets: Iterator[bytes], run: Run, after_call: Callable[[], None]) -> int:
        """Decode a run's lead-in without putting its pictures out. Returns the packets taken.

        Putting one out holds a lock in the driver, for which a model's kernels wait. The decoder
        does not say how many it withheld, so the count starts again at a stamped picture.
        """
        count = lead_in(run)
        if count < _LEAST_LEAD_IN:
            return 0
        self._decoder.SetSeekPTS(_NEVER)
        try:
            for data in joined("h264", itertools.islice(packets, count), most_joined("h264")):
                self._call(_address_of(data), len(data), 0)
                after_call()
        finally:
            self._decoder.SetSeekPTS(0)
        return count

    def _expect(self, height: int, width: int) -> None:
        """Have the decoder take the next stream at its own size.

        A width of 0 asks for that. The true size would instead rescale odd widths, garble the edge
        of a picture that is coded at the size of the last, and free buffers while the model waits.
        """
        if self._size != (height, width):
            self._size = height, width
            self._decoder.setReconfigParams(0, 1)

    def _call(self, address: int, size: int, flags: int, stamp: int = 0) -> list[Any]:
        self._packet.bsl_data = address
        self._packet.bsl = size
        self._packet.decode_flag = flags
        self._packet.pts = stamp
        self.calling_since = time.monotonic()
        try:
            frames: list[Any] = self._decoder.Decode(self._packet)
        finally:
            self.calling_since = None
        return frames


def _prepared(calls: Iterator[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each call's data, with its address and its flags."""
    last = [next(calls)]
    while last:
        group = [*last, *itertools.islice(calls, _CALLS_PREPARED)]
        last = list(itertools.islice(calls, 1))
        flags = [0] * (len(group) - 1) + [0 if last else _END_OF_STREAM]
        yield from list(zip(group, map(_address_of, group), flags, strict=True))


def _address_of(data: bytes) -> int:
    return ctypes.c_size_t.from_buffer(ctypes.c_char_p(data)).value
