"""One small DALI pipeline that decodes a planned list of reads on one hardware engine."""

import os
import tempfile
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from ..._dali import private
from ..index.info import VideoInfo
from ..planning.reads import DecodeRequest
from ..sampling.framing import Region
from .colour import reader_converts, to_rgb_matrix
from .footprint import DecoderConfig, resized_at_once, scratch_bytes


class ReaderMismatch(Exception):
    """DALI's reader sees a file differently from the index."""


class NvdecPipeline:
    """All the reads have one format. Each result is valid until the next is asked for."""

    def __init__(
        self, reads: Sequence[DecodeRequest], layout: DecoderConfig, device: torch.device
    ) -> None:
        self._reads = reads
        self._layout = layout
        self._device = device
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        # The dynamic executor hands the reader's output over without a copy. At a depth of one
        # it runs only when the lane asks.
        self.pipeline = Pipeline(1, 1, device.index, prefetch_queue_depth=1, exec_dynamic=True)
        private.check_compatible(self.pipeline)

    def __iter__(self) -> Generator[torch.Tensor, None, None]:
        self._folder = tempfile.TemporaryDirectory(
            prefix="dali-lifecycle-", dir=None if _is_plain(tempfile.gettempdir()) else "/tmp"
        )
        with self.pipeline:
            self.pipeline.set_outputs(*self._graph(self._write_list(self._folder.name)))
        self.pipeline.build()
        for number, read in enumerate(self._reads):
            # No local may keep an output, or the next would be allocated beside it.
            yield self._decode(read, first=number == 0)

    def close(self) -> None:
        try:
            private.destroy(self.pipeline)
        finally:
            if self._folder is not None:
                self._folder.cleanup()

    def _decode(self, read: DecodeRequest, first: bool) -> torch.Tensor:
        frames, times = self.pipeline.run()
        if first and self.pipeline.epoch_size("reader") != len(self._reads) + self._layout.depth:
            raise ReaderMismatch("the reader passed over a file")
        info = read.video.info
        last = np.asarray(times[0])[len(read.frames) - 1] * info.rate
        if round(last) != read.frames[-1] + info.reader_offset:
            raise ReaderMismatch("the reader numbers its frames differently")
        return torch.as_tensor(frames[0], device=self._device)[: len(read.frames)]

    def _write_list(self, folder: str) -> str:
        """DALI's list has no quoting, so a path that is not plain goes by a link."""
        names: dict[str, str] = {}
        lines = []
        for read in self._reads:
            path, offset = read.video.path, read.video.info.reader_offset
            if path not in names:
                names[path] = path if _is_plain(path) else _link(folder, path, len(names))
            first, end = read.frames[0] + offset, read.frames[-1] + offset + 1
            lines.append(f"{names[path]} 0 {first} {end}\n")
        # The reader always decodes ahead, so the rows after the last should be cheap.
        lines += [f"{names[path]} 0 {offset} {offset + 1}\n"] * self._layout.depth
        listing = os.path.join(folder, "reads")
        with open(listing, "w", encoding="ascii") as file:
            file.writelines(lines)
        return listing

    def _graph(self, listing: str) -> tuple[Any, Any]:
        info = self._reads[0].video.info
        length = max(len(read.frames) for read in self._reads)
        reader = fn.readers.video
        regions = [read.region for read in self._reads]
        if not all(region.is_whole(info) for region in regions):
            # Resizing inside the reader saves a copy of the full-sized frames.
            reader = partial(fn.readers.video_resize, **resize_arguments(info, regions))
        frames, _, times = reader(
            name="reader",
            device="gpu",
            file_list=listing,
            file_list_frame_num=True,
            file_list_include_preceding_frame=False,  # Left unset, it prints a warning.
            # Each row gives one sequence, padded to the longest.
            sequence_length=length,
            stride=self._layout.step,
            step=length * self._layout.step,
            pad_sequences=True,
            # The index has checked every timestamp; the reader's own test refuses all Matroska.
            skip_vfr_check=True,
            enable_timestamps=True,
            # Files are then opened on the reader's thread, outside Python's lock.
            lazy_init=True,
            additional_decode_surfaces=0,
            image_type=types.DALIImageType.RGB
            if reader_converts(info)
            else types.DALIImageType.YCbCr,
            prefetch_queue_depth=self._layout.depth,
        )
        if not reader_converts(info):
            matrix = to_rgb_matrix(info).flatten().tolist()
            frames = fn.coord_transform(frames, MT=matrix, dtype=types.DALIDataType.UINT8)
        # Fetched from Python, the times would be waited for with the interpreter locked.
        return frames, times.cpu()


def resize_arguments(info: VideoInfo, regions: Sequence[Region]) -> dict[str, Any]:
    """One region for each run. Feeding them holds the interpreter's lock, so it is kept rare."""
    if len(set(regions)) == 1:
        start, end, size = ([float(value) for value in pair] for pair in regions[0])
    else:
        fed = fn.external_source(np.array([region], np.float32) for region in regions)
        start, end, size = fed[0], fed[1], fed[2]
    scratch = max(scratch_bytes((info.height, info.width), region.size) for region in regions)
    at_once = resized_at_once(scratch)
    return {"roi_start": start, "roi_end": end, "size": size, "minibatch_size": at_once}


def _is_plain(path: str) -> bool:
    return path.isascii() and path.isprintable() and " " not in path


def _link(folder: str, path: str, number: int) -> str:
    link = os.path.join(folder, str(number))
    os.symlink(path, link)
    return link
