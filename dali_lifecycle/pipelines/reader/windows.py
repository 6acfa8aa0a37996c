"""How many sequences a range of frames gives, and which frames each shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAD_MODES = {
    "none": "none",
    "constant": "constant",
    "edge": "edge",
    "repeat": "edge",
    "reflect": "reflect",
    "reflect_101": "reflect",
    "symmetric": "symmetric",
    "reflect_1001": "symmetric",
}
"""DALI's names, of which some mean the same."""


class Windows(NamedTuple):
    length: int
    stride: int
    step: int
    span: int
    """A sequence starts at each step from which so many frames are left."""
    pad_mode: str
    tail: bool = False
    """One more starts at the step after those, if any frame is left."""
    uniform: bool = False
    """A range gives one sequence, which is spread from its first frame to its last."""

    def counts(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.uniform:
            return np.minimum(lengths, 1)
        whole: NDArray[np.int64] = np.maximum(0, (lengths - self.span) // self.step + 1)
        return whole + (whole * self.step < lengths) if self.tail else whole

    def frames(self, first: int, end: int, number: int) -> Sequence[int]:
        """Of that sequence of the range. Constant padding is left off."""
        if self.uniform:
            # The order of the operations is DALI's, and decides which way a half is rounded.
            shares = (n / max(1, self.length - 1) for n in range(self.length))
            return [first + math.floor(share * (end - 1 - first) + 0.5) for share in shares]
        start = first + number * self.step
        frames = range(start, end, self.stride)[: self.length]
        if len(frames) == self.length or self.pad_mode == "constant":
            return frames
        places = range(start - first, start - first + self.length * self.stride, self.stride)
        return [first + self._within(place, end - 1 - first) for place in places]

    def _within(self, place: int, last: int) -> int:
        if self.pad_mode == "edge" or not last:
            return min(place, last)
        repeats_ends = self.pad_mode == "symmetric"
        place %= 2 * (last + repeats_ends)
        return min(place, 2 * last + repeats_ends - place)
