"""From a run of packets, and the clips that want its frames, to a job for the core."""

import itertools
from array import array

from ..planning.requests import DecodeRequest
from ..planning.runs import Run
from ..reading.packets import StoredRun
from ..sampling.pixels import OutputOptions
from ..scanning.packets import PacketTable
from .capabilities import CODECS
from .formats import PictureFormat
from .geometry import transform_of
from .native import JobRequest, packed_view
from .pyav import decoder_name

_tickets = itertools.count()


def job_of(
    table: PacketTable,
    form: PictureFormat,
    run: Run,
    stored: StoredRun,
    request: DecodeRequest,
    options: OutputOptions,
    on_gpu: bool,
) -> JobRequest:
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
            views.append(packed_view(transform, pixels, len(clip.frames)))
    # A hardware decoder's pictures are known by counting them.
    outputs = run.outputs if on_gpu and run.outputs else []
    return JobRequest(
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
