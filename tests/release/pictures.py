"""What the sample videos show, and reading a clip's frames, crop and flip back from its pixels.

Brightness is the sum of one wave down and another across, the same in every frame. Neither repeats
nor is symmetric, so a fit tells which part of the frame a clip shows, to a fraction of a pixel and
whatever its levels are off by. The tint is even over a frame, and tells the frame's number.
"""

import functools

import numpy as np

VIDEOS = {
    "steady.mp4": (96, 128),
    "variable.mp4": (96, 128),
    "rotated.mp4": (128, 96),
    "mpeg4.avi": (96, 128),
    "stream.ts": (96, 128),
    "short.mp4": (96, 128),
}
"""Each file's upright height and width."""

_PERIODS = np.array([[13.1, 18.7, 29.3, 53.9], [12.3, 17.9, 27.1, 61.7]])
_PHASES = np.array([[0.4, 2.9, 5.1, 1.3], [4.2, 0.8, 2.2, 3.6]])
_AMPLITUDE = 7.5
_LUMA = np.array([0.299, 0.587, 0.114])
_TINT_STEP = 20
"""Red and blue each take one of seven steps from green, which numbers 49 frames."""
_MEAN_ERROR = 6
"""Levels by which a frame may differ from its drawing: compression, and a decoder's own 2 or 3."""


def draw(name, number, size=None, edges=None):
    """A frame, or its part within (top, bottom, left, right) at `size`, as H x W x RGB levels."""
    height, width = VIDEOS[name]
    size, edges = size or (height, width), np.array(edges or (0, height, 0, width))
    brightness = 128 + _wave(0, edges[:2], size[0])[:, None] + _wave(1, edges[2:], size[1])
    red, blue = divmod((number + _first_tint(name)) % 49, 7)
    tint = _TINT_STEP * np.array([red - 3, 0, blue - 3])
    return brightness[..., None] + tint - tint @ _LUMA


def read(name, clip):
    """The frame numbers and the edges of a T x H x W x RGB clip of levels from that video.

    The edges are top, bottom, left and right in the upright frame. If mirrored, left > right.
    """
    clip = np.asarray(clip, np.float64)
    colours = clip.mean((1, 2))
    red, blue = np.rint((colours - colours[:, 1:2]) / _TINT_STEP + 3).astype(int).T[::2]
    frames = ((7 * red + blue - _first_tint(name)) % 49).tolist()
    brightness = clip.mean(0) @ _LUMA
    edges = [*_fit(0, brightness.mean(1)), *_fit(1, brightness.mean(0))]
    for number, frame in zip(frames, clip, strict=True):
        error = np.abs(frame - draw(name, number, frame.shape[:2], edges)).mean()
        assert error < _MEAN_ERROR, f"{error:.1f} levels from {edges} of frame {number} of {name}"
    return frames, [round(edge, 1) + 0.0 for edge in edges]


def levels(video, settings):
    """A batch's clips as `read` takes them, from a source with these settings."""
    layout = settings.get("layout", "TCHW")
    clips = video.cpu().permute(0, *(1 + layout.index(axis) for axis in "THWC")).double().numpy()
    if video.is_floating_point():
        return 255 * (clips * settings.get("std", 1) + settings.get("mean", 0))
    return clips


def _first_tint(name):
    """It differs by video, so that another video's frames read as wrong numbers."""
    return 8 * list(VIDEOS).index(name)


def _wave(axis, edges, count):
    """An axis' wave at `count` pixels between two edges, or between each of many pairs."""
    start, end = edges[..., 0, None, None], edges[..., 1, None, None]
    step = (end - start) / count
    places = start + step * (np.arange(count)[:, None] + 0.5)
    # Shrinking smooths a wave, as a triangular filter does.
    gains = np.where(np.abs(step) > 1.01, np.sinc(step / _PERIODS[axis]) ** 2, 1)
    angles = places * (2 * np.pi / _PERIODS[axis]) + _PHASES[axis]
    return _AMPLITUDE * np.einsum("...i,...i", gains, np.sin(angles, dtype=np.float32))


def _shape(profiles):
    """Without offset and gain, and without the outer pixels, where a resize meets the border."""
    centred = profiles[..., 1:-1] - profiles[..., 1:-1].mean(-1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=-1, keepdims=True)


def _pairs(values):
    return np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)


@functools.cache
def _candidates(axis, count):
    edges = _pairs(np.arange(129.0))
    lengths = edges[:, 1] - edges[:, 0]
    edges = edges[(np.abs(lengths) if axis else lengths) >= 16]  # Only columns can be mirrored.
    return edges, _shape(_wave(axis, edges, count)).astype(np.float32)


def _fit(axis, profile):
    """The edges between which the wave looks most like a profile."""
    shape = _shape(profile)
    edges, shapes = _candidates(axis, len(profile))
    best = edges[np.argmax(np.einsum("ij,j", shapes, shape.astype(np.float32)))]
    for step in (0.4, 0.15, 0.05):
        edges = best + step * _pairs(np.arange(-2, 3))
        best = edges[np.argmax(_shape(_wave(axis, edges, len(profile))) @ shape)]
    return best.tolist()
