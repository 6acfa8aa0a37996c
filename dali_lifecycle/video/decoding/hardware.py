"""One long-lived NVDEC decoder, driven through PyNvVideoCodec."""

import ctypes
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..planning.runs import Run
from . import capabilities
from .assignment import DecoderSpec
from .driver import new_copier
from .frames import FrameFormat
from .joining import joined, most_joined
from .reader import PacketReader

_END_OF_STREAM = 1
"""With this flag the decoder gives up the frames that it holds back, and takes any key frame."""


class DecoderMismatch(Exception):
    """The card's decoder sees a file differently from the index."""


def packets_a_call(codec: str, frame_bytes: int, call_bytes: int) -> int:
    """The decoder keeps a buffer for each frame that comes out of one call."""
    return max(1, min(most_joined(codec), call_bytes // frame_bytes))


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
        self, reader: PacketReader, run: Run, call_bytes: int, after_call: Callable[[], None]
    ) -> Iterator[list[tuple[int, int]]]:
        """The wanted frames' numbers and addresses. These hold until more are asked for.

        The decoder's timestamps are not to be trusted, so the frames are known by counting them.
        """
        assert run.outputs is not None
        info = reader.table.info
        form = FrameFormat.of(info)
        frame_bytes = form.nbytes * (1 + form.truncated)
        if self._in_run:
            self._call(b"", _END_OF_STREAM)
        self._in_run = True
        self._expect(info.height, info.width)
        # By the largest frame, because the buffers grow to that.
        most = packets_a_call(info.codec, self.spec.frame_bytes, call_bytes)
        calls, count = joined(info.codec, reader.bare_packets(run), most), 0
        following = next(calls, None)
        while (data := following) is not None:
            following = next(calls, None)
            frames = self._call(data, _END_OF_STREAM if following is None else 0)
            after_call()
            found = []
            for packet, frame in zip(run.outputs[count:], frames, strict=False):
                if packet in run.wanted:
                    if frame.framesize() != frame_bytes:
                        raise DecoderMismatch("its frames have another size")
                    found.append((run.wanted[packet], frame.GetPtrToPlane(0)))
            yield found
            count += len(frames)
        self._in_run = False
        if count != len(run.outputs):
            raise DecoderMismatch(f"{count} frames came for {len(run.outputs)} pictures")

    def _expect(self, height: int, width: int) -> None:
        """Have the decoder take the next stream at its own size.

        A width of 0 asks for that. The true size would instead rescale odd widths, garble the edge
        of a picture that is coded at the size of the last, and free buffers while the model waits.
        """
        if self._size != (height, width):
            self._size = height, width
            self._decoder.setReconfigParams(0, 1)

    def _call(self, data: bytes, flags: int) -> list[Any]:
        self._packet.bsl_data = ctypes.cast(data, ctypes.c_void_p).value if data else 0  # type: ignore[arg-type]
        self._packet.bsl = len(data)
        self._packet.decode_flag = flags
        self.calling_since = time.monotonic()
        try:
            frames: list[Any] = self._decoder.Decode(self._packet)
        finally:
            self.calling_since = None
        return frames
