"""From a video file to its facts and its table of packets. It imports neither torch nor DALI."""

import operator
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import av
import av.container
import av.video
import numpy as np
from numpy.typing import NDArray

from ..storage import BufferedFile, StoredFile, Unreadable, interruptible, locate
from ..storage.members import Member
from .bitstream import INSPECTORS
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
from .holes import WHOLE_PACKETS, break_in_program_stream, find_hole, mp4_is_cut_off
from .images import is_image, scan_images
from .info import DAMAGE, Stamp, VideoInfo, timing_of
from .order import (
    Decoded,
    decode_all,
    goes_back,
    keep_lower_layers,
    keep_splices_whole,
    settle_flags,
    start_before_joints,
    timestamps_give_order,
)
from .packets import DROPPABLE, KEY, SHOWN, UNEVEN_START, PacketTable, StreamFacts
from .rates import DRIFT, even_rate, stated_rate
from .survey import Packet, Survey, frame_from_headers, survey_packets, unpack_pictures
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


def scan(file: str | StoredFile, check_stop: Callable[[], None] = lambda: None) -> Scan:
    """Raises `Unreadable`. `check_stop` is called for each packet, and may raise to give up."""
    with interruptible(check_stop), blaming_the_file("is damaged"):
        stored = locate(file) if isinstance(file, str) else file
        file = BufferedFile(stored, BLOCK_BYTES, BLOCKS_KEPT)
        version = file.version()
        if version.is_folder or is_image(file):
            table = scan_images(stored if version.is_folder else file, version)
            return Scan(Stamp(version.size, version.changed_ns), table.info, b"", table.pack())
        table, times = _scan_video(file, check_stop)
        if isinstance(stored, Member):
            stored.check_crc()
    packed_times = zlib.compress(times.tobytes()) if table.info.variable_rate else b""
    return Scan(Stamp(version.size, version.changed_ns), table.info, packed_times, table.pack())


def with_damage(found: Scan) -> Scan:
    """For a file in which decoding found damage. It is then kept from the GPU, which hides that."""
    table = PacketTable.unpack(found.packed_table)
    table.info = table.info._replace(cpu_reason=DAMAGE)
    return found._replace(info=table.info, packed_table=table.pack())


class _NeedsProbing(Exception):
    """The container and the first packet's headers do not tell enough."""


def _scan_video(
    file: BufferedFile, check_stop: Callable[[], None]
) -> tuple[PacketTable, NDArray[np.float64]]:
    if starts_like_mp4(file.read(0, 8)[0]):
        # A file is never refused for what its container alone says.
        doubts = _NeedsProbing, Unreadable, av.FFmpegError
        with suppress(*doubts), open_container(file, NO_PROBING) as container:
            return _scan(file, container, check_stop, probed=False)
    with listening() as messages, open_container(file) as container:
        found = _scan(file, container, check_stop, probed=True)
    if demuxer_lost_data(messages):
        raise Unreadable("is damaged: FFmpeg had to pass over some of its data")
    return found


def _scan(
    file: BufferedFile,
    container: av.container.InputContainer,
    check_stop: Callable[[], None],
    probed: bool,
) -> tuple[PacketTable, NDArray[np.float64]]:
    version = file.version()
    stream = choose_stream(file, container)
    context = stream.codec_context
    codec, kind = context.codec.canonical_name, container.format.name.split(",")[0]
    container_tags = stream_tags(file, stream, kind)
    first = None if probed else frame_from_headers(stream, file)
    if first is None and not probed:
        raise _NeedsProbing
    survey = survey_packets(container, stream, file, check_stop, first)
    if mp4_is_cut_off(file, container):
        raise Unreadable(f"is cut off after {len(survey.packets)} frames")
    with file.open() as raw:
        _refuse_hole(find_hole(raw, version.size, kind, stream.id, survey), version.size)
    packets = survey.packets
    if codec == "hevc":
        keep_lower_layers(packets)
    has_joints = codec == "h264" and start_before_joints(packets)

    if timestamps_give_order(survey, codec, kind, context.has_b_frames):
        times = [packet.time or 0 for packet in packets]
        order = sorted(range(len(packets)), key=times.__getitem__)
        decoded = Decoded(list(order), first_frame=survey.first_frame)
        decoded.corrupt = survey.zeroed and codec != "av1"
        needs_counting, standalone = False, codec in INSPECTORS
    else:
        decoded = decode_all(file, stream.index, survey, check_stop)
        order = [n for n in decoded.sources if n is not None and 0 <= n < len(packets)]
        needs_counting = len(set(order)) < len(decoded.sources)
        standalone = (
            codec in INSPECTORS
            and not needs_counting
            and _headers_match_decoding(codec, survey, decoded)
        )
    first = decoded.first_frame
    shown = [packets[number] for number in order if not packets[number].hidden]
    frames = len(decoded.sources) if needs_counting else len(shown)
    if first is None or not frames:
        raise Unreadable("has no frame that can be decoded")
    if decoded.failed_start and kind in WHOLE_PACKETS:
        raise Unreadable("is damaged: its first frames cannot be decoded")
    # These decoders pass over a packet that they cannot parse, and later frames would move up.
    if codec in ("av1", "mpeg2video") and survey.malformed and len(order) < len(packets):
        raise Unreadable("is damaged: some of its frames cannot be decoded")
    damaged = survey.malformed or decoded.corrupt
    if damaged and kind == "mpeg":
        with file.open() as raw:
            _refuse_hole(break_in_program_stream(raw), version.size)
    for rank, number in enumerate(dict.fromkeys(order)):
        packets[number].rank = rank
    has_joints |= codec == "hevc" and any(map(goes_back, packets, packets[1:]))
    spliced = bool(decoded.restarts) or has_joints
    standalone = standalone and not damaged and not spliced
    settle_flags(codec, packets, decoded, standalone)
    if spliced:
        keep_splices_whole(packets, decoded.restarts)

    seconds, rate, is_even = _times(container, stream, shown, frames, len(packets))
    colorspace, full_range, transfer = frame_tags(first, container_tags)

    changes = survey.reconfigured or max(len(survey.inspector.formats), len(decoded.formats)) > 1
    header_reason = survey.inspector.cpu_reason()
    reasons = {
        DAMAGE: damaged,
        codec: codec not in GPU_CODECS,
        f"pixel format {first.format.name}": first.format.name not in PLANAR_420,
        header_reason: bool(header_reason),
        "interlaced": decoded.interlaced,
        "format changes in mid-stream": changes,
        "spliced": spliced,
        "irregular packets": not standalone,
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
        missing_frames=survey.passed_over + len(packets) - len(set(order)),
        has_audio=bool(container.streams.audio),
    )
    facts = StreamFacts(
        stream=stream.index,
        origin=float(seconds[0]),
        contiguous=standalone and survey.contiguous,
        standalone=standalone,
        needs_counting=needs_counting,
        length_bytes=survey.inspector.length_bytes,
        reorder_depth=max(context.reorder_depth, decoded.reorder_depth),
        codec_tag=context.codec_tag if codec == "mpeg4" else "",
        preambles=[preamble.hex() for preamble in survey.preambles] if standalone else [],
        status_ns=version.status_ns,
        fingerprint=fingerprint(file, version.size),
        pixel_format="" if changes else first.format.name,
        size=version.size,
        changed_ns=version.changed_ns,
        transfer=transfer,
        clock_restarts=_clock_restarts(shown, float(stream.time_base or 1)),
        container_tags=tags_in_container(file, stream.index, kind) if changes else None,
    )
    if facts.contiguous and survey.second_pictures:  # Their packets have been taken apart.
        for packet in packets:
            packet.checksum = zlib.crc32(file.read(packet.offset, packet.offset + packet.size)[0])
    return _table(info, facts, packets), seconds - seconds[0]


def _refuse_hole(at: int | None, size: int) -> None:
    if at is not None:
        raise Unreadable(f"is damaged: data is missing near byte {at:,} of {size:,}")


def _times(
    container: av.container.InputContainer,
    stream: av.video.VideoStream,
    shown: list[Packet],
    frames: int,
    packet_count: int,
) -> tuple[NDArray[np.float64], float, bool]:
    """When each frame is shown, in the container's seconds; the rate; and whether it is even."""
    kind, rate = container.format.name.split(",")[0], stated_rate(container, stream)
    stamps = [packet.time for packet in shown if packet.time is not None]
    stamps = sorted(stamps) if kind in ("mov", "matroska") else stamps
    seconds = np.array(stamps, np.float64) * float(stream.time_base or 1)
    # Any stamps in raw H.264 and HEVC are FFmpeg's own invention.
    if kind in ("h264", "hevc") or len(seconds) != frames or not np.all(np.diff(seconds) > 0):
        origin = seconds[0] if len(seconds) and kind not in ("h264", "hevc") else 0
        return origin + np.arange(frames, dtype=np.float64) / rate, rate, True
    # Where no index states when the first frame is shown, the grid starts at time 0.
    indexed = kind == "mov" and stream.frames >= packet_count
    grid = float(seconds[0]) if indexed else round(seconds[0] * rate) / rate
    near = np.all(np.abs((seconds - grid) * rate - np.arange(frames)) < DRIFT)
    even = even_rate(seconds, rate, stream) if near else 0
    return seconds, even or rate, bool(even)


def _clock_restarts(shown: list[Packet], tick: float) -> bool:
    stamps = [packet.time for packet in shown if packet.time is not None]
    return min(map(operator.sub, stamps[1:], stamps), default=0) * tick < -1


def _headers_match_decoding(codec: str, survey: Survey, decoded: Decoded) -> bool:
    """Whether the headers tell what the decoder did, once packed pictures are taken apart."""
    if codec != "mpeg4" or not survey.second_pictures:
        return True
    before = [(packet.offset, packet.size, packet.flags) for packet in survey.packets]
    if survey.contiguous and unpack_pictures(survey):
        droppable = {n for n, packet in enumerate(survey.packets) if packet.flags == DROPPABLE}
        if droppable.intersection(decoded.sources) == decoded.bidirectional:
            return True
    for packet, (offset, size, flags) in zip(survey.packets, before, strict=True):
        packet.offset, packet.size, packet.flags = offset, size, flags
    return False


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
        flags=(flags & (KEY | DROPPABLE | SHOWN | UNEVEN_START)).astype(np.uint8).data,
        of_frame=shown[ranks[shown].argsort(kind="stable")].data,
        keys=keys.data,
        key_ranks=ranks[keys].data,
    )
