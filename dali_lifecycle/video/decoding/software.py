"""The slow route: FFmpeg decodes, and a DALI pipeline on the CPU resamples."""

from collections.abc import Generator, Sequence

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn

from ..._dali import private
from ..index.container import Unreadable
from ..index.info import VideoInfo
from ..planning.reads import DecodeRequest
from ..sampling.framing import Region
from .frames import FrameReader
from .results import DecodedFrames, FileHealth

# FFmpeg's scaler flags, of which PyAV 17 names only the first.
_BILINEAR, _FULL_CHROMA, _ACCURATE_ROUNDING = 0x2, 0x2000, 0x40000
_EXACT = _BILINEAR | _FULL_CHROMA | _ACCURATE_ROUNDING


class SoftwareDecoder:
    """Belongs to one lane's thread. It holds no GPU memory."""

    def __init__(self, findings: FileHealth) -> None:
        self._findings = findings
        self._reader: FrameReader | None = None
        self._reformatter = VideoReformatter()
        self._pipeline: Pipeline | None = None

    def decode(self, reads: Sequence[DecodeRequest]) -> Generator[DecodedFrames, None, None]:
        for read in reads:
            yield self.decode_one(read)

    def decode_one(self, read: DecodeRequest) -> DecodedFrames:
        video, info = read.video, read.video.info
        frames = np.empty((len(read.frames), info.height, info.width, 3), np.uint8)
        good, fault = 0, ""
        try:
            self._findings.verify(video)
            if self._reader is None or self._reader.path != video.path:
                self._close_file()
                self._reader = FrameReader(video.path, info)
            for number in read.frames:
                frames[good] = self._to_rgb(self._reader.get(number), info)
                good += 1
        except Unreadable as error:
            fault = str(error)
        if not good:
            return DecodedFrames(None, fault)
        if read.region.is_whole(info):
            return DecodedFrames(torch.from_numpy(frames[:good]), fault)
        return DecodedFrames(self._resample(frames[:good], read.region), fault)

    def close(self) -> None:
        self._close_file()
        if self._pipeline is not None:
            private.destroy(self._pipeline)
            self._pipeline = None

    def _close_file(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def _to_rgb(self, frame: av.VideoFrame, info: VideoInfo) -> NDArray[np.generic]:
        # A stream that changes size is scaled to its first, as FFmpeg does.
        return self._reformatter.reformat(
            frame, info.width, info.height, "rgb24",
            interpolation=_EXACT, src_color_range=frame.color_range, threads=1,
        ).to_ndarray()  # fmt: skip

    def _resample(self, frames: NDArray[np.uint8], region: Region) -> torch.Tensor:
        if self._pipeline is None:
            self._pipeline = _resampling_pipeline()
        start, end, size = (np.array([pair], np.float32) for pair in region)
        (output,) = self._pipeline.run(frames=[frames], start=start, end=end, size=size)
        return torch.from_numpy(np.array(output[0]))


def _resampling_pipeline() -> Pipeline:
    pipeline = Pipeline(1, 1, None, exec_async=False, exec_pipelined=False, prefetch_queue_depth=1)
    private.check_compatible(pipeline)
    with pipeline:
        frames = fn.external_source(name="frames", layout="FHWC", no_copy=True)
        start, end, size = (fn.external_source(name=name) for name in ("start", "end", "size"))
        pipeline.set_outputs(fn.resize(frames, roi_start=start, roi_end=end, size=size))
    return pipeline
