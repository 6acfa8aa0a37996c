"""The fast route: NVDEC through DALI, with FFmpeg for whatever it then fails on."""

import itertools
import logging
from collections import deque
from collections.abc import Generator, Sequence

from ..._core.interrupts import unpin
from ..._core.source import Placement
from ..._dali import private
from ..._dali.failures import GOES_ON, cause_of, translate
from ...errors import DeviceError, LifecycleError, OutOfMemoryError
from ..index.container import Unreadable
from ..planning.reads import DecodeRequest
from .footprint import DecoderConfig
from .nvdec import NvdecPipeline
from .results import DecodedFrames, FileHealth
from .software import SoftwareDecoder

log = logging.getLogger("dali_lifecycle")


class HardwareDecoder:
    """Belongs to one lane's thread, and has at most one pipeline at a time."""

    def __init__(self, placement: Placement, layout: DecoderConfig, findings: FileHealth) -> None:
        self._placement = placement
        self._layout = layout
        self._findings = findings
        self._fallback = SoftwareDecoder(findings)
        self._nvdec: NvdecPipeline | None = None

    def decode(self, reads: Sequence[DecodeRequest]) -> Generator[DecodedFrames, None, None]:
        for _, group in itertools.groupby(reads, lambda read: read.video.info.format):
            todo = deque(group)
            most = len(todo)
            while todo:
                job = self._next_job(todo, most)
                if not job:
                    yield self._fallback.decode_one(todo.popleft())
                    continue
                failure = yield from self._run(job, todo)
                # An error can come early, or from any file in the list. Halving finds the file.
                most = max(1, len(job) // 2) if failure else 2 * most
                if failure and len(job) == 1:
                    refuse(self._findings, job[0].video.path, failure)

    def close(self) -> None:
        self._fallback.close()

    def abandon(self) -> None:
        """Called from another thread, when this one is stuck."""
        if (nvdec := self._nvdec) is not None:
            private.abandon(nvdec.pipeline)

    def _next_job(self, todo: deque[DecodeRequest], most: int) -> list[DecodeRequest]:
        """The first reads, as far as their files are fit for the reader, which hangs on others."""
        job: list[DecodeRequest] = []
        fit: set[str] = set()
        for read in itertools.islice(todo, most):
            if read.video.path not in fit and not self._is_fit(read):
                break
            fit.add(read.video.path)
            job.append(read)
        return job

    def _is_fit(self, read: DecodeRequest) -> bool:
        try:
            self._findings.verify(read.video)
        except Unreadable:
            return False
        return read.video.path not in self._findings.refused

    def _run(
        self, job: list[DecodeRequest], todo: deque[DecodeRequest]
    ) -> Generator[DecodedFrames, None, str]:
        """Yield the job's pieces, taking each off `todo`. Returns the cause of a failure."""
        self._nvdec = NvdecPipeline(job, self._layout, self._placement.device)
        results = iter(self._nvdec)
        try:
            for number in range(len(job)):
                # Taking one read makes the reader begin another, whose file may have gone since.
                ahead = number + self._layout.depth
                if not all(map(self._is_fit, job[ahead : ahead + 1])):
                    break
                piece = DecodedFrames(next(results))
                todo.popleft()
                yield piece
            return ""
        except LifecycleError:
            raise
        except Exception as error:
            unpin(error)
            translated = translate(self._placement.name, error, "could not decode", GOES_ON)
            if isinstance(translated, OutOfMemoryError | DeviceError):
                raise translated from error
            return cause_of(error)
        finally:
            results.close()
            self._nvdec.close()
            self._nvdec = None


def refuse(findings: FileHealth, path: str, cause: str) -> None:
    if path not in findings.refused:
        findings.refused.add(path)
        log.warning('The GPU could not decode "%s" (%s), so the CPU will.', path, cause)
