"""DALI's types and tensors, as torch's."""

import ctypes
from typing import Any

import torch
from nvidia.dali import types

DTYPES = {
    types.DALIDataType.BOOL: torch.bool,
    types.DALIDataType.FLOAT: torch.float32,
    **{
        getattr(types.DALIDataType, name.upper()): getattr(torch, name)
        for name in "float16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
    },
}


def copy_to_torch(source: Any, target: torch.Tensor) -> None:
    """Copy a DALI tensor into a contiguous one of torch, in order on the current stream."""
    if target.numel() == 0:
        return
    pointer = ctypes.c_void_p(target.data_ptr())
    if target.is_cuda:
        # DALI takes a plain number for the default stream, without a word.
        stream = ctypes.c_void_p(torch.cuda.current_stream(target.device).cuda_stream)
        source.copy_to_external(pointer, stream, non_blocking=True)
    else:
        source.copy_to_external(pointer)
