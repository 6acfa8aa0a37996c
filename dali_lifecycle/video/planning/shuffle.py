"""Shuffles and draws in which any place can be looked up without computing the others."""

import functools

import numpy as np
from numpy.typing import NDArray

from ..._core.seeds import derive

_MASK = 2**64 - 1
_ROUNDS = 6
_MOST_KEPT = 2**12
"""Of a round's values. It has as many as the square root of the size."""


class Permutation:
    """A Feistel network over the next power of four, walked until it lands inside `size`.

    Saved states depend on the result, so it never changes.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._half = max(3, ((size - 1).bit_length() + 1) // 2)
        keys = (derive("order", seed, number) for number in range(_ROUNDS))
        rounds = (functools.partial(_mixed, key, self._half) for key in keys)
        self._rounds = list(map(functools.lru_cache(_MOST_KEPT), rounds))

    def __getitem__(self, place: int) -> int:
        half = self._half
        while True:
            left, right = place >> half, place & ((1 << half) - 1)
            for mixed in self._rounds:
                left, right = right, left ^ mixed(right)
            place = left << half | right
            if place < self._size:
                return place


def _mixed(key: int, bits: int, value: int) -> int:
    mixed = (value + key) * 0x9E3779B97F4A7C15 & _MASK
    return ((mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _MASK) >> (64 - bits)


def uniform(seed: int, places: NDArray[np.intp]) -> NDArray[np.float64]:
    """A number from 0 up to 1 for each place, by SplitMix64, which no release of NumPy changes."""
    mixed = places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed << 32)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53
