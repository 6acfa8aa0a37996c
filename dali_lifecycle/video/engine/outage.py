"""Telling a few bad videos, which `skip_bad` gets past, from a mount or a server that is gone."""

from contextlib import suppress

from ..index.video import Video
from ..storage import Unreadable, Version
from .batch import MOST_FAILURES, Batch, outage_error


class Outage:
    """The failures since a sample was last read. It outlives a teardown, so a retry raises too."""

    def __init__(self) -> None:
        self._videos: dict[str, Video] = {}
        self._samples: set[tuple[int, int]] = set()
        """Each by its batch's seed and its row, so that a batch that is read again counts once."""
        self._versions: list[Version | None] = []
        """Of the videos, when they were last looked at."""

    def note(self, batch: Batch, epoch_samples: int) -> None:
        """Raises if too many videos have failed in a row, or as many samples as an epoch has."""
        if not (batch.faults or self._videos):
            return
        rows = {s.first_row + n for s in batch.videos for n in range(len(s.clips))}
        rows |= {s.first_row + n for s in batch.sounds for n in range(len(s.sounds))}
        for row in range(len(batch.valid)):
            self._samples.add((batch.seed, row))
            if row in batch.faults:
                video, fault = batch.faults[row]
                self._videos[video.path] = video
                if len(self._videos) >= MOST_FAILURES or len(self._samples) >= epoch_samples:
                    self._raise_unless_back(video, fault)
            elif row in rows:  # A sample of text alone says nothing about the storage.
                self._end()

    def _raise_unless_back(self, video: Video, fault: str) -> None:
        before, self._versions = self._versions, list(map(_version, self._videos.values()))
        if any(old != new for old, new in zip(before, self._versions, strict=False)):
            self._end()  # The others are back, so this one is bad by itself.
        elif len(self._videos) > 1 or self._versions == [None]:  # One damaged file is no outage.
            raise outage_error(len(self._videos), video, fault)

    def _end(self) -> None:
        self._videos, self._samples, self._versions = {}, set(), []


def _version(video: Video) -> Version | None:
    with suppress(Unreadable):
        return video.index.storage.locate_anew(video.path).version()
    return None
