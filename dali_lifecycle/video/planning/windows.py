"""How much of the plan the readers are built on at a time.

A window keeps a start equally cheap for any size of data. Each one costs new decoders.
"""

from collections import Counter
from collections.abc import Iterator

from .reads import BatchPlan

WINDOW_CLIPS = 4096
WINDOW_EPOCHS = 8
"""A small collection that stays live keeps its decoders for this many passes."""
MANY_OPENINGS = 2048
MANY_INDEXED_FRAMES = 2**21
"""A reader keeps an index of each of its files in host memory, at some 120 bytes a frame."""


def window_batches(batch_size: int, epoch_batches: int) -> float:
    return min(WINDOW_CLIPS / batch_size, WINDOW_EPOCHS * epoch_batches)


def next_window(batches: Iterator[BatchPlan], most: float, lanes: int) -> list[BatchPlan]:
    """Up to `most` batches, or fewer if the lanes may have to open many long files."""
    window = []
    clips_of_file: Counter[str] = Counter()
    openings = indexed = 0
    for batch in batches:
        window.append(batch)
        for video in (clip.video for clip in batch.clips):
            clips_of_file[video.path] += 1
            if clips_of_file[video.path] <= lanes:
                openings += 1
                indexed += video.info.frames
        if len(window) >= most or (openings >= MANY_OPENINGS and indexed >= MANY_INDEXED_FRAMES):
            break
    return window
