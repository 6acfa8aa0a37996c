"""What the two DALI pipelines share: how they are made, and their last step."""

from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from ..._dali import private
from ..index.build import usable_cores
from ..sampling.pixels import Pixels

MOST_THREADS = 8
_TYPES = {torch.uint8: types.DALIDataType.UINT8, torch.float16: types.DALIDataType.FLOAT16}


def new_pipeline(batch_size: int, device: torch.device) -> Pipeline:
    """At a depth of one it runs only when asked, and frees each step's memory after its use."""
    threads = 1 if device.type == "cuda" else min(usable_cores(), MOST_THREADS)
    pipeline = Pipeline(
        batch_size, threads, device.index, prefetch_queue_depth=1, exec_dynamic=True
    )
    private.check_compatible(pipeline)
    return pipeline


def dali_device(device: torch.device) -> str:
    return "gpu" if device.type == "cuda" else "cpu"


def normalised(clips: Any, pixels: Pixels) -> Any:
    """In the final layout and scale. DALI lacks bfloat16 and float64, so they leave as float32."""
    scale = 1 if pixels.dtype == torch.uint8 else 255
    return fn.crop_mirror_normalize(
        clips,
        dtype=_TYPES.get(pixels.dtype, types.DALIDataType.FLOAT),
        output_layout=pixels.layout.replace("T", "F"),
        mean=[scale * mean for mean in pixels.mean],
        std=[scale * std for std in pixels.std],
    )


def borrowed(sample: Any, device: torch.device) -> torch.Tensor:
    """A view of one of DALI's outputs, which pins nothing once it is dropped."""
    return torch.as_tensor(sample if device.type == "cuda" else np.asarray(sample), device=device)
