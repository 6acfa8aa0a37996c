"""What pins GPU memory outside torch's allocator."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._core.sizes import format_size
from .references import walk


@dataclass(frozen=True)
class Holder:
    """An object that keeps GPU memory from being released.

    Attributes:
        path: The variable that leads to it, such as `cache['clip']`.
        kind: What it is, in words.
        size: Bytes. None for a pipeline without `enable_memory_stats`, whose size DALI does not
            tell.
    """

    path: str
    kind: str
    size: int | None

    def __str__(self) -> str:
        return f"{self.path}: {self.kind}, {format_size(self.size)}"


Describe = Callable[[Any], tuple[str, int | None] | None]


def find_holders() -> list[Holder]:
    """Find what pins GPU memory outside torch's allocator.

    It looks at every object of the process, which can take seconds.

    Returns:
        The DALI pipelines and outputs, CuPy arrays and DLPack tensors that the script can reach,
        the largest first.
    """
    describers = _describers()
    by_type: dict[type, Describe | None] = {}

    def describe(value: Any) -> tuple[str, int | None] | None:
        kind = type(value)
        if kind not in by_type:
            by_type[kind] = next((d for base, d in describers if issubclass(kind, base)), None)
        describer = by_type[kind]
        return describer(value) if describer else None

    holders = []
    for path, value in walk(lambda value: describe(value) is not None):
        if found := describe(value):
            holders.append(Holder(path, *found))
    return sorted(holders, key=lambda holder: -(math.inf if holder.size is None else holder.size))


def _describers() -> list[tuple[type, Describe]]:
    found: list[tuple[type, Describe]] = []
    if (dali := sys.modules.get("nvidia.dali")) is not None:
        found.append((dali.Pipeline, _pipeline))
        found.append((dali.tensors.TensorListGPU, lambda value: _output(value, value.shape())))
        found.append((dali.tensors.TensorGPU, lambda value: _output(value, [value.shape()])))
    if (cupy := sys.modules.get("cupy")) is not None:
        found.append((cupy.ndarray, _array))
    if (torch := sys.modules.get("torch")) is not None:
        found.append((torch.Tensor, _tensor))
    return found


def _pipeline(pipeline: Any) -> tuple[str, int | None] | None:
    from .._dali.private.running import holds_gpu

    if not holds_gpu(pipeline):
        return None
    statistics = pipeline.executor_statistics() if pipeline.enable_memory_stats else {}
    size = sum(sum(entry["reserved_memory_size"]) for entry in statistics.values())
    return "DALI pipeline", size or None


def _output(output: Any, shapes: list[Any]) -> tuple[str, int] | None:
    from .._dali.tensors import DTYPES

    dtype = DTYPES.get(output.dtype)
    size = sum(map(math.prod, shapes)) * (dtype.itemsize if dtype else 0)
    return ("DALI output", size) if size else None


def _array(array: Any) -> tuple[str, int] | None:
    # A view pins the whole of its base.
    size = max(array.nbytes, array.data.mem.size)
    return ("CuPy array", size) if size else None


def _tensor(tensor: Any) -> tuple[str, int] | None:
    try:
        storage = tensor.untyped_storage() if tensor.is_cuda else None
    except (RuntimeError, NotImplementedError):  # Sparse and other tensors without a storage.
        return None
    # A storage that cannot be resized is one that torch has borrowed from another library.
    if storage is None or storage.resizable() or not storage.nbytes():
        return None
    return "torch tensor of another library's memory (DLPack)", storage.nbytes()
