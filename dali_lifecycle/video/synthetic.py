"""Small videos made on the spot, for the demo, the doctor, the examples and the notebooks."""

from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}


def make_clips(
    folder: str | Path, per_class: int = 8, frames: int = 48, size: tuple[int, int] = (192, 256)
) -> Path:
    """Write H.264 videos of a moving square, in a subfolder for each direction.

    Args:
        folder: Where to write them. It is made if need be.
        per_class: Videos for each of the four directions.
        frames: Frames in each video.
        size: Their height and width.

    Returns:
        The folder.
    """
    side, speed = size[0] // 3, size[0] // 48
    random = np.random.default_rng(0)
    for name, direction in DIRECTIONS.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            picture: NDArray[np.uint8] = np.empty((*size, 3), np.uint8)
            picture[:] = random.integers(0, 80, 3)
            picture[:side, :side] = random.integers(160, 256, 3)
            corner = random.integers(0, size)
            with av.open(f"file:{Path(folder, name, f'{number:03}.mp4').absolute()}", "w") as file:
                stream = file.add_stream("libx264", 30, {"preset": "veryfast", "g": "24"})
                assert isinstance(stream, av.VideoStream)
                context = stream.codec_context
                context.height, context.width, context.pix_fmt = *size, "yuv420p"
                for frame in range(frames):
                    moved = np.roll(picture, corner + speed * frame * np.array(direction), (0, 1))
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "rgb24")))
                file.mux(stream.encode())
    return Path(folder)
