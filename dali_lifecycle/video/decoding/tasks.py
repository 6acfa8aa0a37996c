"""From a request and its open file to tasks, each for one decoder, and the Python route for them.

Most tasks are jobs for the core. The Python route decodes with PyAV, straight into the batches. It
takes the videos that only their container can set a decoder up for, whatever the core has failed
on, and everything where there is no core. It alone says which frames are damaged.
"""

import functools
import hashlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import av
import torch
from av.video.reformatter import VideoReformatter

from ..planning.requests import DecodeRequest, Destination
from ..planning.runs import Run, packets_a_restart, plan_runs, split_at_keys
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

_tickets = itertools.count()


class Task(NamedTuple):
    """Those frames of a request that one decoder takes."""

    request: DecodeRequest
    frames: list[int]
    job: native.JobRequest | None = None
    """None for the Python route, and for sound."""
    blocks: Sequence[Block] = ()
    kind: tuple[str, int] = ("", 0)
    """A job's codec and bit depth."""
    from_card: bytes | None = None
    """A digest of what an untried card made of these frames."""


Tasks = dict[DecodeRequest, list[Task]]


def tasks_of(
    request: DecodeRequest, reader: PacketReader, options: OutputOptions, least: int, on_gpu: bool
) -> list[Task]:
    """A decoder gets at least `least` frames. It reads the core's packets; PyAV reads its own."""
    table, info = reader.table, reader.table.info
    if not reader.blocks and is_url(reader.path):
        reader.fetch(reader.spans(request.frames))
    parts = split_at_keys(table, request.frames, least)
    form = format_of(table) if table.facts.standalone and native.is_there() else None
    if form is None or (not on_gpu and native.ffmpeg_problem()):
        return [Task(request, frames, None, reader.blocks) for frames in parts]
    tasks, kind = [], (info.codec, info.bit_depth)
    for frames in parts:
        for run in plan_runs(table, frames, packets_a_restart(info, on_gpu)):
            job = None
            if (stored := reader.read(run)) is not None:
                job = _job_of(table, form, run, stored, request, options, on_gpu)
            tasks.append(Task(request, list(run.wanted.values()), job, (), kind))
    return tasks


def _job_of(
    table: PacketTable,
    form: PictureFormat,
    run: Run,
    stored: StoredRun,
    request: DecodeRequest,
    options: OutputOptions,
    on_gpu: bool,
) -> native.JobRequest:
    info, facts = table.info, table.facts
    of_frame = dict(zip(run.wanted.values(), run.wanted, strict=True))
    views: list[bytes] = []
    targets: list[int] = []
    for clip, _, _, address in request.destinations:
        pixels = options.decoded_pixels(clip.format)
        before, step = len(targets), pixels.steps(len(clip.frames), clip.view.size)[0]
        for number, frame in enumerate(clip.frames):
            if frame in of_frame:
                targets += of_frame[frame], len(views), address + number * step
        if len(targets) > before:
            transform = transform_of(clip.view, info, form, pixels)
            views.append(native.packed_view(transform, pixels, len(clip.frames)))
    # A hardware decoder's pictures are known by counting them.
    outputs = run.outputs if on_gpu and run.outputs else []
    return native.JobRequest(
        ticket=next(_tickets),
        group=request.batch,
        decoder=decoder_name(info.codec).encode(),
        pixel_format=facts.pixel_format.encode(),
        format=form[:5],
        nvdec_codec=CODECS[info.codec] if outputs else -1,
        codec_tag=int.from_bytes(facts.codec_tag.encode()[:4], "little", signed=True),
        reorder_depth=facts.reorder_depth,
        length_bytes=facts.length_bytes,
        packet_count=len(run.packets),
        output_count=len(outputs),
        view_count=len(views),
        target_count=len(targets) // 3,
        preamble_size=len(stored.preamble),
        data_size=len(stored.data),
        preamble=stored.preamble,
        data=stored.data,
        numbers=array("i", run.packets).tobytes(),
        offsets=array("q", stored.offsets).tobytes(),
        sizes=array("i", stored.sizes).tobytes(),
        outputs=array("i", outputs).tobytes(),
        views=b"".join(views),
        targets=array("q", targets).tobytes(),
    )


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
