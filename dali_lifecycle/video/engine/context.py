"""What the stages of one stream share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from ..._core.interrupts import clear_frames
from ..._core.warn import Once
from ..decoding.capabilities import NvdecCapabilities
from ..decoding.config import DecoderConfig
from ..decoding.tasks import Pauses
from ..planning.requests import DecodeRequest
from ..reading.packets import Block, PacketReader
from ..sampling.pixels import OutputOptions
from ..storage import LocalFile, Storage, Unreadable, Version
from ..workers import ThreadPool, is_cancelled
from .files import VersionsRead, VideoFiles

T = TypeVar("T")


@dataclass
class Context:
    """`refused`, `once` and `versions` belong to the loader, so they outlive a teardown."""

    device: torch.device
    card: NvdecCapabilities
    config: DecoderConfig
    options: OutputOptions
    budgeted_batch_bytes: int | None
    refused: dict[str, Version | None]
    """The files that the card has failed on. Each is kept from it until the file changes."""
    once: Once
    versions: VersionsRead | None = None
    files: VideoFiles = field(default_factory=VideoFiles)
    pauses: Pauses = field(default_factory=Pauses)
    pools: list[ThreadPool] = field(default_factory=list)

    def threads(self, name: str, count: int) -> ThreadPool:
        """A pool that the stream cancels and closes."""
        self.pools.append(pool := ThreadPool(name, count))
        return pool

    def refuse(self, path: str) -> None:
        self.refused[path] = _version(path)

    def is_refused(self, path: str) -> bool:
        return path in self.refused and self.refused[path] == _version(path)

    def attempt(
        self,
        request: DecodeRequest,
        frames: Sequence[int],
        work: Callable[[PacketReader], T],
        blocks: Sequence[Block] = (),
    ) -> T | None:
        """Do some work on a request's file. What goes wrong is noted in the request."""
        if self.versions is not None:
            work = partial(self.versions.note_after, work)
        try:
            return self.files.use(request.video, work, blocks)
        except Unreadable as error:
            request.faults.update(dict.fromkeys(frames, str(error)))
        except BaseException as error:
            clear_frames(error)
            request.error = None if is_cancelled() else error
        return None


def _version(path: str) -> Version | None:
    """Of the file or of its archive. A URL has none, since that would cost a request."""
    with suppress(Unreadable):
        return LocalFile(Storage().split(path)[0]).version()
    return None
