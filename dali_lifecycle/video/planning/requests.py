"""What decoders are asked for: the frames that some batches need of one file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from ..index.video import Video
from ..sampling.clips import ClipPlan

Target = TypeVar("Target")


@dataclass(eq=False)
class DecodeRequest:
    video: Video
    frames: list[int]
    """Rising, each once."""
    faults: dict[int, str] = field(default_factory=dict)
    """What is wrong with the file, by the frames that it spoils."""
    error: BaseException | None = None
    """A failure for which the file is not to blame."""


def plan_requests(
    clips: Iterable[tuple[ClipPlan, Target]],
) -> dict[DecodeRequest, list[tuple[ClipPlan, Target]]]:
    """One request for each file, with the clips that it serves, in the order of their need."""
    by_file: dict[str, list[tuple[ClipPlan, Target]]] = {}
    for entry in clips:
        by_file.setdefault(entry[0].video.path, []).append(entry)
    return {
        DecodeRequest(uses[0][0].video, sorted({n for clip, _ in uses for n in clip.frames})): uses
        for uses in by_file.values()
    }
