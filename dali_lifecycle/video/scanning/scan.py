"""From a video file to its facts and its table of packets. It imports neither torch nor DALI."""

import operator
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from ..storage import BufferedFile, Storage, StoredFile, Unreadable
from ..storage.members import Member
from .container import (
    NO_PROBING,
    blaming_the_file,
    choose_stream,
    demuxer_lost_data,
    fingerprint,
    listening,
    open_container,
    starts_like_mp4,
)
from .holes import refuse_holes, refuse_lost_frames
from .images import is_image, scan_images
from .info import DAMAGE, Stamp, VideoInfo, timing_of
from .order import display_order
from .packets import DROPPABLE, ERASED, KEY, SHOWN, UNEVEN_START, PacketTable, StreamFacts
from .rates import frame_times
from .survey import Packet, frame_from_headers, survey_packets
from .tags import frame_orientation, frame_tags, stream_tags, tags_in_container

GPU_CODECS = ("h264", "hevc", "vp8", "vp9")
PLANAR_420 = ("yuv420p", "yuvj420p", "yuv420p10le")

BLOCK_BYTES = 4 * 2**20
BLOCKS_KEPT = 16
"""A file that fits into these is read once, even if it takes a second pass."""


class Scan(NamedTuple):
    """One video, as the cache stores it."""

    stamp: Stamp
    info: VideoInfo
    packed_times: bytes
    """Seconds from frame 0 to each frame, as deflated float64; empty at a constant rate."""
    packed_table: bytes


def scan(file: str | StoredFile) -> Scan:
    """Raises `Unreadable`."""
    with blaming_the_file("is damaged"):
        stored = Storage().locate(file) if isinstance(file, str) else file
        file = BufferedFile(stored, BLOCK_BYTES, BLOCKS_KEPT)
        version = file.version()
        if version.is_folder or is_image(file):
            table, times = scan_images(stored if version.is_folder else file, version), b""
        else:
            table, times = _scan_video(file)
            if isinstance(stored, Member):
                stored.check_crc()
    return Scan(Stamp(version.size, version.changed_ns), table.info, times, table.pack())


def with_damage(found: Scan) -> Scan:
    """For a file in which decoding found damage. It is then kept from the GPU, which hides that."""
    table = PacketTable.unpack(found.packed_table)
    table.info = table.info._replace(cpu_reason=DAMAGE)
    return found._replace(info=table.info, packed_table=table.pack())


def _scan_video(file: BufferedFile) -> tuple[PacketTable, bytes]:
    """Most videos are H.264 in MP4, and are known without decoding any picture."""
    if starts_like_mp4(file.read(0, 8)[0]):
        # A file is never refused for what its container alone says.
        with suppress(Unreadable, av.FFmpegError), open_container(file, NO_PROBING) as container:
            return _scan_stream(file, choose_stream(file, container), probed=False)
    with listening() as messages, open_container(file) as container:
        found = _scan_stream(file, choose_stream(file, container), probed=True)
    if demuxer_lost_data(messages):
        raise Unreadable("is damaged: FFmpeg had to pass over some of its data")
    return found


def _scan_stream(
    file: BufferedFile, stream: av.VideoStream, probed: bool
) -> tuple[PacketTable, bytes]:
    """The table, and the packed times."""
    version, context = file.version(), stream.codec_context
    codec, container_tags = context.codec.canonical_name, stream_tags(file, stream)
    first = None if probed else frame_from_headers(stream, file)
    if first is None and not probed:
        raise Unreadable("is not known from its headers alone")
    survey = survey_packets(stream, file, first)
    refuse_holes(file, stream, survey)
    order = display_order(file, stream, survey)
    packets, first = survey.packets, order.first_frame
    shown = [packets[number] for number in order.packets if not packets[number].hidden]
    frames = len(order.sources) if order.needs_counting else len(shown)
    if first is None or not frames:
        raise Unreadable("has no frame that can be decoded")
    refuse_lost_frames(file, stream, survey, order)

    stamps = [packet.pts for packet in shown if packet.pts is not None]
    seconds, rate, is_even = frame_times(stream, stamps, frames, len(packets))
    least_step = min(map(operator.sub, stamps[1:], stamps), default=0)
    colorspace, full_range, transfer = frame_tags(first, container_tags)
    changes = survey.reconfigured or max(len(survey.inspector.formats), len(order.formats)) > 1
    header_reason = survey.inspector.cpu_reason()
    reasons = {
        DAMAGE: order.damaged,
        codec: codec not in GPU_CODECS,
        f"pixel format {first.format.name}": first.format.name not in PLANAR_420,
        header_reason: bool(header_reason),
        "interlaced": order.interlaced,
        "format changes in mid-stream": changes,
        "spliced": order.spliced,
        "irregular packets": not order.standalone,
    }
    info = VideoInfo(
        frames=frames,
        width=first.width,
        height=first.height,
        codec=codec,
        rate=rate,
        timing=0 if is_even else timing_of(seconds - seconds[0]),
        orientation=frame_orientation(survey.first_frame or first),
        colorspace=colorspace,
        full_range=full_range,
        bit_depth=first.format.components[0].bits,
        cpu_reason=next((reason for reason, found in reasons.items() if found), ""),
        references=survey.inspector.references(first.width, first.height),
        missing_frames=survey.passed_over + len(packets) - len(set(order.packets)),
        has_audio=bool(stream.container.streams.audio),
    )
    facts = StreamFacts(
        stream=stream.index,
        origin=float(seconds[0]),
        contiguous=order.standalone and survey.contiguous,
        standalone=order.standalone,
        needs_counting=order.needs_counting,
        length_bytes=survey.inspector.length_bytes,
        reorder_depth=max(context.reorder_depth, order.reorder_depth),
        codec_tag=context.codec_tag if codec == "mpeg4" else "",
        preambles=[preamble.hex() for preamble in survey.preambles] if order.standalone else [],
        status_ns=version.status_ns,
        fingerprint=fingerprint(file, version.size),
        pixel_format="" if changes else first.format.name,
        size=version.size,
        changed_ns=version.changed_ns,
        transfer=transfer,
        clock_restarts=least_step * float(stream.time_base or 1) < -1,
        container_tags=tags_in_container(file, stream) if changes else None,
    )
    if codec == "mpeg4" and facts.contiguous and any(row.second_picture for row in packets):
        for packet in packets:  # They have been taken apart.
            packet.checksum = zlib.crc32(file.read(packet.offset, packet.offset + packet.size)[0])
    times = b"" if is_even else zlib.compress((seconds - seconds[0]).tobytes())
    return _table(info, facts, packets), times


def _table(info: VideoInfo, facts: StreamFacts, packets: list[Packet]) -> PacketTable:
    def column(field: str, kind: type[np.integer[Any]]) -> NDArray[Any]:
        return np.fromiter(map(operator.attrgetter(field), packets), kind, len(packets))

    flags, ranks = column("flags", np.int32), column("rank", np.int32)
    shown, keys = (np.flatnonzero(flags & flag).astype(np.int32) for flag in (SHOWN, KEY))
    return PacketTable(
        info,
        facts,
        offsets=column("offset" if facts.contiguous else "position", np.int64).data,
        sizes=column("size", np.int32).data,
        ranks=ranks.data,
        checksums=column("checksum", np.uint32).data,
        preambles=np.where(flags & KEY, column("preamble", np.int32), 0).data,
        flags=(flags & (KEY | DROPPABLE | SHOWN | UNEVEN_START | ERASED)).astype(np.uint8).data,
        of_frame=shown[ranks[shown].argsort(kind="stable")].data,
        keys=keys.data,
        key_ranks=ranks[keys].data,
    )
