"""What a decoder hands over, and what decoders share."""

from dataclasses import dataclass, field

import torch

from ..index.catalog import Video
from ..index.container import Unreadable, stamp_of
from ..index.info import Stamp
from ..index.probe import probe


@dataclass
class DecodedFrames:
    """A read's frames as T x H x W x RGB, resampled but not yet upright."""

    frames: torch.Tensor | None
    """Fewer than were asked for if there is a `fault`."""
    fault: str = ""

    def copy(self) -> "DecodedFrames":
        return DecodedFrames(None if self.frames is None else self.frames.clone(), self.fault)


@dataclass
class FileHealth:
    """What has been learnt about files since they were indexed. It outlives a teardown."""

    refused: set[str] = field(default_factory=set)
    """The hardware failed on these."""
    reported: set[str] = field(default_factory=set)
    """Their damage has been logged."""
    restamped: dict[str, Stamp] = field(default_factory=dict)

    def verify(self, video: Video) -> None:
        """Raise if the file is no longer what the plan was made for."""
        stamp = stamp_of(video.path)
        if stamp not in (video.stamp, self.restamped.get(video.path)):
            found = probe(video.path)
            if found != video.info:
                raise Unreadable(
                    found if isinstance(found, str) else "has changed since it was indexed"
                )
            self.restamped[video.path] = stamp
