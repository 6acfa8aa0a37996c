"""From a request and its open file to tasks, each for one decoder."""

from collections.abc import Sequence
from typing import NamedTuple

from ..decoding import native
from ..decoding.capabilities import NvdecCapabilities
from ..decoding.colour import is_approximate
from ..decoding.formats import format_of
from ..decoding.jobs import job_of
from ..decoding.native import JobRequest
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest
from ..planning.runs import packets_a_restart, plan_runs, split_at_keys
from ..reading.packets import Block, PacketReader
from ..sampling.pixels import OutputOptions
from ..storage import is_url
from .health import FileHealth


class Task(NamedTuple):
    """Those frames of a request that one decoder takes."""

    request: DecodeRequest
    frames: list[int]
    job: JobRequest | None
    """None for the Python route."""
    blocks: Sequence[Block] = ()
    kind: tuple[str, int] | None = None
    """A job's codec and bit depth."""
    from_card: bytes | None = None
    """A digest of what an untried card made of these frames."""


class TaskPlanner(NamedTuple):
    has_core: bool
    card: NvdecCapabilities
    options: OutputOptions
    health: FileHealth
    clip_frames: int

    def tasks_of(self, request: DecodeRequest, reader: PacketReader) -> list[Task]:
        """It reads the packets for the core. The Python route reads its own."""
        table, info = reader.table, reader.table.info
        if is_approximate(info.colorspace):
            self.health.warn_once(
                "colours",
                f'"{printable(reader.path)}" is tagged with the colour matrix {info.colorspace}. '
                "Its colours, and those of others like it, may be approximate.",
            )
        if not reader.blocks and is_url(reader.path):
            reader.fetch(reader.spans(request.frames))
        parts = split_at_keys(table, request.frames, self.clip_frames)
        form = format_of(table) if self.has_core and table.facts.standalone else None
        on_gpu = not (self.card.cpu_reason(info) or self.health.is_refused(reader.path))
        if form is None or (not on_gpu and native.ffmpeg_problem()):
            return [Task(request, frames, None, reader.blocks) for frames in parts]
        tasks, kind = [], (info.codec, info.bit_depth)
        for frames in parts:
            for run in plan_runs(table, frames, packets_a_restart(info, on_gpu)):
                job = None
                if (stored := reader.read(run)) is not None:
                    job = job_of(table, form, run, stored, request, self.options, on_gpu)
                tasks.append(Task(request, list(run.wanted.values()), job, (), kind))
        return tasks
