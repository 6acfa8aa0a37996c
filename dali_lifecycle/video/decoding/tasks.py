"""From a request and its open file to tasks, each for one decoder, and the Python route for them.

Most tasks are jobs for the core. The Python route decodes with PyAV, straight into the batches. It
takes the videos that only their container can set a decoder up for, whatever the core has failed
on, and everything where there is no core. It alone says which frames are damaged.
"""

import functools
import hashlib
import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import av
import torch
from av.video.reformatter import VideoReformatter

from ..planning.requests import DecodeRequest, Destination
from ..planning.runs import (
    Pause,
    Run,
    key_packets,
    packets_a_restart,
    plan_runs,
    run_after,
    split_at_keys,
    with_pause,
)
from ..reading.packets import Block, PacketReader, StoredRun
from ..sampling.pixels import OutputOptions
from ..sampling.plans import View
from ..scanning.packets import PacketTable
from ..storage import Unreadable, is_url
from ..workers import check_cancelled
from . import native
from . import pixels as oracle
from .capabilities import CODECS
from .formats import PictureFormat, format_of, planes_of
from .geometry import transform_of
from .pyav import Faults, decode_frames, decoder_name

MOST_PAUSES = 32
_tickets = itertools.count()


class Task(NamedTuple):
    """Those frames of a request that one decoder takes."""

    request: DecodeRequest
    frames: Sequence[int]
    job: bytes | None = None
    """The core's `JobHeader` and what follows it. None for the Python route, and for sound."""
    blocks: Sequence[Block] = ()
    kind: tuple[str, int] = ("", 0)
    """A job's codec and bit depth."""
    ticket: int = -1
    data: bytes = b""
    """A job's packets, which the core reads where they lie."""
    is_sequel: bool = False
    """Its job goes on where another has paused, so no other decoder can take it."""
    from_card: bytes | None = None
    """A digest of what an untried card made of these frames."""


Tasks = dict[DecodeRequest, list[Task]]


class Pauses:
    """Where the core's decoders will have stopped, by their jobs' tickets. Any thread may ask."""

    def __init__(self) -> None:
        self._pauses: dict[int, tuple[PacketTable, Pause]] = {}

    def add(self, ticket: int, table: PacketTable, pause: Pause) -> None:
        self._pauses[ticket] = table, pause
        for old in list(self._pauses)[:-MOST_PAUSES]:
            self.drop(old)

    def drop(self, ticket: int) -> None:
        self._pauses.pop(ticket, None)

    def take(self, table: PacketTable, frame: int) -> tuple[int, Pause | None]:
        """The latest from which a frame can be reached. Where clips overlap, it is not the last."""
        for ticket, (own, pause) in reversed(self._pauses.copy().items()):
            fits = own is table and pause.frame < frame
            fits = fits and key_packets(table, [frame]) == [pause.key]
            if fits and self._pauses.pop(ticket, None) is not None:
                return ticket, pause
        return -1, None


def tasks_of(
    request: DecodeRequest,
    reader: PacketReader,
    options: OutputOptions,
    least: int,
    on_gpu: bool,
    pauses: Pauses | None = None,
) -> list[Task]:
    """A decoder gets at least `least` frames. It reads the core's packets; PyAV reads its own."""
    table, info, frames = reader.table, reader.table.info, request.frames
    follows, before = pauses.take(table, frames[0]) if pauses else (-1, None)
    if not (reader.blocks or before) and is_url(reader.path):
        reader.fetch(reader.spans(frames))
    form = format_of(table) if table.facts.standalone and native.is_there() else None
    if form is None or (not on_gpu and native.ffmpeg_problem()):
        parts = split_at_keys(table, frames, least)
        return [Task(request, part, None, reader.blocks) for part in parts]
    runs, tasks, kind = [], [], (info.codec, info.bit_depth)
    if before:
        count = key_packets(table, frames).count(before.key)
        runs, frames = [run_after(table, before, frames[:count])], frames[count:]
    for part in split_at_keys(table, frames, least):
        runs += plan_runs(table, part, packets_a_restart(info, on_gpu))
    for run in runs:
        job, data, ticket, pause = None, b"", next(_tickets), None
        # A hardware decoder's pictures are known by counting them.
        for_gpu = on_gpu and bool(run.outputs)
        if pauses and request.goes_on and run is runs[-1]:
            run, pause = with_pause(table, run, before)
        if (stored := reader.read(run)) is not None:
            links = ticket, follows, pause is not None
            job = _job_of(links, table, form, run, stored, request, options, for_gpu)
            data = stored.data
            if pauses and pause:
                pauses.add(ticket, table, pause)
        wanted = tuple(run.wanted.values())
        tasks.append(Task(request, wanted, job, (), kind, ticket, data, follows >= 0))
        follows, before = -1, None
    return tasks


def _job_of(
    links: tuple[int, int, bool],
    table: PacketTable,
    form: PictureFormat,
    run: Run,
    stored: StoredRun,
    request: DecodeRequest,
    options: OutputOptions,
    on_gpu: bool,
) -> bytes:
    """Bytes are quicker to make than a record of ctypes, and cost the garbage collector nothing.

    `links` are the job's ticket, that of the job which it follows, and whether it pauses.
    """
    info, facts = table.info, table.facts
    packet_of = {frame: packet for packet, frame in run.wanted.items()}
    views: list[bytes] = []
    targets: list[int] = []
    for clip, _, _, address in request.destinations:
        pixels, view = options.decoded_pixels(clip.format), len(views)
        before, step = len(targets), pixels.steps(len(clip.frames), clip.view.size)[0]
        for frame in clip.frames:
            if frame in packet_of:
                targets += packet_of[frame], view, address
            address += step
        if len(targets) > before:
            transform = transform_of(clip.view, info, form, pixels)
            views.append(native.packed_view(transform, pixels, len(clip.frames)))
    outputs = run.outputs if (on_gpu or links[2]) and run.outputs else []
    header = native.JOB_HEADER.pack(
        CODECS[info.codec] if on_gpu else -1,
        *links,
        request.batch,
        stored.start,
        len(stored.data),
        len(run.packets),
        len(outputs),
        len(targets) // 3,
        len(views),
        len(stored.preamble),
        *form[:5],
        _codec_of(
            info.codec, facts.pixel_format, facts.codec_tag, facts.reorder_depth, facts.length_bytes
        ),
    )
    numbers = *run.packets, *stored.offsets, *stored.sizes, *outputs, *targets
    return b"".join([header, struct.pack(f"{len(numbers)}q", *numbers), *views, stored.preamble])


@functools.lru_cache(256)
def _codec_of(codec: str, pixel_format: str, tag: str, reorder_depth: int, length: int) -> bytes:
    names = decoder_name(codec).encode(), pixel_format.encode()
    number = int.from_bytes(tag.encode()[:4], "little", signed=True)
    return native.CODEC.pack(*names, number, reorder_depth, length)


def decode_into(
    reader: PacketReader,
    frames: Sequence[int],
    destinations: Sequence[Destination],
    options: OutputOptions,
) -> Faults:
    """Write these rising frames wherever they are wanted. It works on the current stream."""
    finish_frame = native.finish_frame if native.is_there() else oracle.finish_frame
    table, reformatter = reader.table, VideoReformatter()
    wanted_at = defaultdict(list)
    for destination in destinations:
        for place, number in enumerate(destination.clip.frames):
            wanted_at[number].append((destination, place))

    def deliver(number: int, frame: av.VideoFrame) -> None:
        planar = functools.cache(functools.partial(planes_of, frame, table, reformatter))
        for (clip, batch, row, _), place in wanted_at[number]:
            pixels = options.decoded_pixels(clip.format)
            planes, form = planar(pixels.channels == 1)
            view = _view_of_values(clip.view, frame, table) if pixels.channels == 1 else clip.view
            transform = transform_of(view, table.info, form, pixels)
            bits = finish_frame(planes, form, transform, pixels)
            check_cancelled()
            # torch would start a team of threads for a copy in host memory.
            target = batch[row].select(pixels.layout.index("T"), place).view(torch.uint8)
            if target.is_cuda:
                target.copy_(torch.from_numpy(bits.view("u1")))
            else:
                target.numpy()[...] = bits.view("u1")

    return decode_frames(reader, frames, deliver)


def _view_of_values(view: View, frame: av.VideoFrame, table: PacketTable) -> View:
    """A palette's numbers are names, so nothing lies between two of them."""
    if table.info.codec in ("gif", "apng") and frame.format.name in ("bgra", "rgba"):
        raise Unreadable(
            "is an animated GIF or PNG, whose frames have colours and no palette's numbers; read "
            'it as "rgb24", or save masks as a folder of PNG files'
        )
    return view._replace(interpolation="nearest") if frame.format.has_palette else view


def digest_of(task: Task, options: OutputOptions) -> bytes:
    """Of the frames that a task has written. It works on the current stream."""
    digest, written = hashlib.blake2b(), set(task.frames)
    for clip, batch, row, _ in task.request.destinations:
        axis = options.decoded_pixels(clip.format).layout.index("T")
        frames = batch[row].view(torch.uint8).unbind(axis)
        for number, frame in zip(clip.frames, frames, strict=True):
            if number in written:
                digest.update(frame.cpu().numpy().tobytes())
    return digest.digest()
