"""What decoders are asked for: the frames that some batches need of one file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..index.video import Video
from ..sampling.plans import AudioPlan, ClipPlan


class Destination(NamedTuple):
    """A clip, and its place in a batch."""

    clip: ClipPlan
    batch: Any
    """The tensor."""
    row: int
    address: int
    """Of the row's first byte."""


@dataclass(eq=False, slots=True)
class DecodeRequest:
    video: Video
    batch: int
    """The number of the first batch that waits for it."""
    destinations: Sequence[Destination] = ()
    frames: Sequence[int] = ()
    """Rising, each once."""
    faults: dict[int, str] = field(default_factory=dict)
    """What is wrong with the file, by the frames that it spoils."""
    error: BaseException | None = None
    """A failure for which the file is not to blame."""
    sound: tuple[AudioPlan, Any] | None = None
    """Instead of frames: a stretch of sound, and the array for it. Its fault has the key 0."""
    goes_on: bool = False
    """The next batches will likely want the frames after these."""


def plan_requests(destinations: Iterable[tuple[int, Destination]]) -> dict[str, DecodeRequest]:
    """One request for each file, in the order of need. Each destination has its batch's number.

    Tuples give the garbage collector far less work than lists, so only shared requests have those.
    """
    requests: dict[str, DecodeRequest] = {}
    shared: dict[DecodeRequest, list[Destination]] = {}
    for batch, destination in destinations:
        video = destination.clip.video
        if (request := requests.get(video.path)) is None:
            frames = tuple(sorted({*destination.clip.frames}))
            requests[video.path] = DecodeRequest(video, batch, (destination,), frames, {})
        else:
            shared.setdefault(request, [*request.destinations]).append(destination)
    for request, own in shared.items():
        request.destinations = own
        request.frames = sorted(set().union(*(each.clip.frames for each in own)))
    return requests
