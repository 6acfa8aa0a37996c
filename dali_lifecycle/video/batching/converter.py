"""The DALI pipeline that turns decoded planes into finished pixels, and puts them in batches."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import fn, tensors, types

from ..._dali import private
from ..._dali.tensors import DTYPES
from ..decoding.driver import side_copier
from ..decoding.frames import FrameFormat
from ..sampling.pixels import Pixels
from .colour import to_rgb_matrix
from .geometry import Cut, memory_of
from .graphs import borrowed, dali_device, new_pipeline, normalised

_BYTES, _FLOATS = types.DALIDataType.UINT8, types.DALIDataType.FLOAT
_ROUNDER = np.float32(1.5 * 2**23)
"""Floats near it are whole numbers, and their bits count up with them."""
MOST_PIECES = 64
MOST_RESIZED_AT_ONCE = 64


class Piece(NamedTuple):
    """Frames that follow one another both in a slot and in a clip."""

    address: int
    frames: int
    form: FrameFormat
    cut: Cut
    transposed: bool
    batch: torch.Tensor
    row: int
    first: int
    """The place of the first frame in the clip."""


class Converter:
    """Belongs to one thread. A frame's pixels do not depend on what is converted with it."""

    def __init__(
        self, device: torch.device, pixels: Pixels, run_bytes: int, scratch_bytes: int
    ) -> None:
        self._device = device
        self._pixels = pixels
        self._at_once = max(1, min(MOST_RESIZED_AT_ONCE, run_bytes // 4 // scratch_bytes))
        self._room = run_bytes - self._at_once * scratch_bytes
        self._copier = side_copier(device)
        self._pipeline = new_pipeline(MOST_PIECES, device)
        with self._pipeline:
            self._pipeline.set_outputs(self._graph())

    def build(self) -> None:
        self._pipeline.build()

    def close(self) -> None:
        private.destroy(self._pipeline)

    def convert(self, pieces: Iterable[Piece]) -> None:
        """When it returns, the slots have been read and the batches written."""
        run: list[Piece] = []
        room = self._room
        filled: Counter[tuple[int, int]] = Counter()
        for piece in pieces:
            # A second decoder's frames replace those of one that failed, so they are copied later.
            clip, places = (id(piece.batch), piece.row), (2**piece.frames - 1) << piece.first
            if filled[clip] & places:
                room = 0
            filled[clip] |= places
            each = memory_of(piece.cut, piece.form, self._pixels.dtype.itemsize)[0]
            while piece.frames:
                if run and (room < each * piece.frames or len(run) == MOST_PIECES):
                    self._run(run)
                    run, room = [], self._room
                count = max(1, min(piece.frames, room // each))
                run.append(piece._replace(frames=count))
                room -= count * each
                piece = piece._replace(
                    address=piece.address + count * piece.form.nbytes,
                    frames=piece.frames - count,
                    first=piece.first + count,
                )
        if run:
            self._run(run)

    def _graph(self) -> Any:
        # On the GPU, DALI gathers separate samples into one buffer in any case.
        device = dali_device(self._device)
        frames = fn.external_source(name="frames", device=device, no_copy=device == "cpu")
        whole, real = (fn.external_source(name=name) for name in ("whole", "real"))
        size, planes = real[8:10], []
        for plane in (0, 1):
            # The same bytes, seen as rows of luma or as rows of chroma pairs.
            at, box = 8 * plane, 4 * plane
            rows = fn.reshape(frames, shape=whole[at : at + 4], layout="FHWC")
            window = fn.slice(
                rows, start=whole[at + 4 : at + 6], shape=whole[at + 6 : at + 8], axes=(1, 2)
            )
            # On the CPU, the resize rounds halves up or down by their column, and chroma has many.
            # A crop would then differ from the same part of the whole.
            rounds_later = device == "cpu" and plane == 1
            resized = fn.resize(
                window,
                roi_start=real[box : box + 2],
                roi_end=real[box + 2 : box + 4],
                size=size,
                minibatch_size=self._at_once,
                dtype=_FLOATS if rounds_later else _BYTES,
            )
            planes.append(_rounded(resized) if rounds_later else resized)
        matrix = fn.reshape(real[10:22], shape=(3, 4))
        rgb = fn.coord_transform(
            fn.cat(*planes, axis=3), MT=matrix, dtype=_FLOATS if device == "cpu" else _BYTES
        )
        rgb = _rounded(rgb) if device == "cpu" else rgb
        plain = self._pixels.dtype == torch.uint8 and self._pixels.layout == "THWC"
        return rgb if plain else normalised(rgb, self._pixels)

    def _run(self, pieces: Sequence[Piece]) -> None:
        whole, real = [], []
        for piece in pieces:
            form, (luma, chroma, size) = piece.form, piece.cut
            pairs = form.chroma_size[1]
            whole.append((
                piece.frames, form.nbytes // form.pitch, form.pitch, 1, *luma.window,
                piece.frames, form.nbytes // (2 * pairs), pairs, 2, *chroma.window,
            ))  # fmt: skip
            real.append((*luma.box, *chroma.box, *size, *to_rgb_matrix(*form[3:])))
        pipeline = self._pipeline
        pipeline.feed_input("whole", np.array(whole, np.int32))
        pipeline.feed_input("real", np.array(real, np.float32))
        stream = self._copier.handle or None
        frames = list(map(self._frames_of, pieces))
        pipeline.feed_input("frames", frames, cuda_stream=stream, use_copy_kernel=True)
        pipeline.schedule_run()
        (output,) = pipeline.share_outputs()
        try:
            self._place(output, pieces)
        finally:
            self._copier.synchronize()
            del output
            pipeline.release_outputs()

    def _frames_of(self, piece: Piece) -> Any:
        shape, data = (piece.frames * piece.form.nbytes,), (piece.address, False)
        layout = {"shape": shape, "typestr": "|u1", "data": data, "version": 2, "strides": None}
        if self._device.type == "cpu":
            return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))
        memory = SimpleNamespace(__cuda_array_interface__=layout)
        return tensors.TensorGPU(memory, "", self._device.index)

    def _place(self, output: Any, pieces: Sequence[Piece]) -> None:
        layout, copies = self._pixels.layout, []
        time, same_type = layout.index("T"), DTYPES[output.dtype] == self._pixels.dtype
        for number, piece in enumerate(pieces):
            batch, sample = piece.batch, output[number]
            in_one_stretch = time == 0 or piece.frames == batch.shape[1 + time]
            if in_one_stretch and same_type and not piece.transposed:
                # Every call into torch hands over the GIL, so the address is worked out here.
                steps, itemsize = batch.stride(), batch.itemsize
                start = (piece.row * steps[0] + piece.first * steps[1 + time]) * itemsize
                size = piece.frames * 3 * math.prod(piece.cut.size) * itemsize
                copies.append((batch.data_ptr() + start, sample.data_ptr(), size))
                continue
            pixels = borrowed(sample, self._device)
            if piece.transposed:
                pixels = pixels.transpose(layout.index("H"), layout.index("W"))
            batch[piece.row].narrow(time, piece.first, piece.frames).copy_(pixels)
        if copies:
            self._copier.copy(*zip(*copies, strict=True))


def _rounded(floats: Any) -> Any:
    """As bytes, with halves to even. DALI's own rounding takes the CPU several times as long."""
    bits = fn.reinterpret(floats + float(_ROUNDER), dtype=types.DALIDataType.INT32)
    return fn.cast(bits - int(_ROUNDER.view(np.int32)), dtype=_BYTES)
