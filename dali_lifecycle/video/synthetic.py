"""Small videos made on the spot, for the demo, the doctor and the examples."""

from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
HEIGHT, WIDTH, SIDE = 192, 256, 64


def make_clips(folder: str | Path, per_class: int = 8, frames: int = 48) -> Path:
    """Write H.264 videos of a moving square, in a subfolder for each direction."""
    random = np.random.default_rng(0)
    for name, direction in DIRECTIONS.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            picture: NDArray[np.uint8] = np.empty((HEIGHT, WIDTH, 3), np.uint8)
            picture[:] = random.integers(0, 80, 3)
            picture[:SIDE, :SIDE] = random.integers(160, 256, 3)
            corner = random.integers(0, (HEIGHT, WIDTH))
            with av.open(f"file:{Path(folder, name, f'{number:03}.mp4').absolute()}", "w") as file:
                stream = file.add_stream("libx264", 30, {"preset": "veryfast", "g": "24"})
                assert isinstance(stream, av.VideoStream)
                stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
                for frame in range(frames):
                    moved = np.roll(picture, corner + 4 * frame * np.array(direction), (0, 1))
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "rgb24")))
                file.mux(stream.encode())
    return Path(folder)
