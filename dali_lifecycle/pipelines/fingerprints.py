"""Telling whether a rebuilt pipeline's sources give the data that they gave before."""

import os
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import tensors

VALUES_READ = 512
"""About how many of a sample's values or a list's files, spread evenly, go into a fingerprint."""

DIFFERENT_DATA = (
    "has a Python source that gave other data after a rebuild than before it, so samples repeat "
    "or vanish around a switch. It probably shuffles or draws with a global "
    "generator. Make the source inside the factory, with a generator of its own: "
    "np.random.default_rng(context.seed), where context is the factory's BuildContext."
)
DIFFERENT_FILES = (
    "gives its reader other files, or another order of them, than when this epoch began, so "
    "samples repeat or vanish. If the factory shuffles them, leave that to the "
    "reader's random_shuffle=True. If it lists a folder or a set, sort the list."
)


def fingerprint_of_files(lists: Sequence[Sequence[Any]]) -> int | None:
    """Of the files' names and order, or None without a list. Moving the data does not change it."""
    names = [
        os.path.basename(str(file))
        for files in lists
        for file in files[:: len(files) // VALUES_READ | 1]
    ]
    return zlib.crc32(ascii(names).encode()) if names else None


class Fingerprints:
    """A checksum of each batch that is fed to one built pipeline."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, list[int]] = defaultdict(lambda: [0])
        """For each input, the sum of the checksums of its first 0, 1, 2 ... batches."""

    def __len__(self) -> int:
        """The batches that every input has been fed."""
        return min((len(totals) - 1 for totals in self._totals.values()), default=0)

    def record(self, name: str, batch: Any) -> None:
        totals = self._totals[name]
        totals.append(totals[-1] + _checksum(batch))

    def of(self, start: int, stop: int) -> int | None:
        """The fingerprint of a range of batches, or None if it is empty or was not all fed."""
        if not 0 <= start < stop <= len(self):
            return None
        return sum(totals[stop] - totals[start] for totals in self._totals.values()) % 2**32


def _checksum(batch: Any) -> int:
    """Of the samples in host memory. Reading the GPU's would stall the loop."""
    if not isinstance(batch, list | tuple | tensors.TensorListCPU):
        batch = _on_host(batch)
        if batch is None or batch.ndim == 0:
            return 0
    checksum = 0
    for index in range(len(batch)):
        if (sample := _on_host(batch[index])) is not None:
            values = sample.flat[:: sample.size // VALUES_READ | 1]
            checksum = zlib.crc32(values.tobytes(), checksum + sample.size)
    return checksum


def _on_host(data: Any) -> np.ndarray | None:
    if isinstance(data, torch.Tensor):
        return data.detach().numpy() if data.device.type == "cpu" else None
    return (
        np.asarray(data) if isinstance(data, np.ndarray | np.generic | tensors.TensorCPU) else None
    )
