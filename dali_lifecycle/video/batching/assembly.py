"""Copying pieces into a batch."""

import bisect
from collections.abc import Iterator, Sequence

import torch

from ..decoding.results import DecodedFrames
from ..planning.epoch import Clip
from ..planning.reads import DecodeRequest, Use

UPLOAD_BYTES = 4 * 2**20


def place(
    target: torch.Tensor, clip: Clip, use: Use, read: DecodeRequest, piece: DecodedFrames
) -> bool:
    """Copy a clip's frames from a piece into `target` (T x H x W x C). False if it lacks some."""
    places = [bisect.bisect_left(read.frames, frame) for frame in clip.frames[use.first : use.end]]
    if piece.frames is None or places[-1] >= len(piece.frames):
        return False
    frames = piece.frames.transpose(1, 2) if clip.video.info.transposed else piece.frames
    (top, left), (height, width) = clip.view.corner, clip.view.size
    frames = frames[:, top : top + height, left : left + width]
    at = use.first
    for source, count in even_runs(places):
        if frames.device == target.device:
            target[at : at + count] = frames[source]
        else:
            # An upload goes through a copy on the GPU, which must stay small for the budget's sake.
            chosen = frames[source].expand(count, -1, -1, -1)
            for part in range(0, count, chunk := max(1, UPLOAD_BYTES // frames[0].numel())):
                upload = chosen[part : part + chunk].contiguous().to(target.device)
                target[at + part : at + part + len(upload)] = upload
        at += count
    return True


def even_runs(places: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Cut rising places into slices and their lengths. A repeated place is a slice of one."""
    start = 0
    while start < len(places):
        end = start + 1
        step = places[end] - places[start] if end < len(places) else 0
        while end < len(places) and places[end] - places[end - 1] == step:
            end += 1
        yield slice(places[start], places[end - 1] + 1, step or 1), end - start
        start = end
