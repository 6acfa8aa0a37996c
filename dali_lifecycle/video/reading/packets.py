"""A run's packets: straight from their offsets, through a demuxer, or from image files.

Whatever does not fit the table of packets raises `Changed`. Reading never scans.
"""

import ctypes
import itertools
import operator
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import av
import av.container
import av.video
import numpy as np

from ..planning.runs import PACKETS_TO_PAUSE, Run, key_packets
from ..scanning.bitstream import without_packed_mark
from ..scanning.container import fingerprint, open_container
from ..scanning.images import decode_image, frame_names, jpeg_orientation, read_image
from ..scanning.info import DAMAGE
from ..scanning.inspector import Malformed
from ..scanning.nal import START_CODE, split_units
from ..scanning.packets import KEY, PacketTable
from ..storage import (
    BufferedFile,
    Changed,
    LocalFile,
    StoredFile,
    Unreadable,
    Version,
    in_parallel,
    is_url,
)
from ..storage.members import Member
from ..storage.protocol import FOLDER_SIZE
from ..workers import check_cancelled

BLOCK_BYTES = 4 * 2**20
MOST_RUN_BYTES = 256 * 2**20
"""A longer run is read a block at a time, while PyAV decodes it."""
GAP_BYTES = 2**18
"""A request to a server goes on over a gap of this size, which costs less than a second one."""
_RUN_UPS = (8, 64, 512)
"""Frames by which to seek short of a packet, in turn, since some containers seek too far."""

_START = operator.attrgetter("start")
_CHANGED = "has changed since it was indexed"
_WITHOUT_INDEX = ("mpeg", "mpegts")
"""Their timestamps may also start again in mid-file."""

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
"""Without a source, it gives bytes that C may fill. `bytes(size)` would first write zeros."""

Demuxed = Iterator["av.Packet[Any]"]
Piece = tuple[str, bytes, int, Version]
"""A local file, bytes that are yet to be filled from it, their start, and its indexed version."""


class StoredRun(NamedTuple):
    """A run's packets as the file stores them, and what a decoder needs before the first."""

    preamble: bytes
    data: bytes
    offsets: Sequence[int]
    sizes: Sequence[int]
    start: int = 0
    """The offset at which `data` starts."""


class Block(NamedTuple):
    """Bytes of a file that have been fetched, and not yet checked."""

    start: int
    data: bytes


@dataclass
class KnownFile:
    """A table of packets, and whether what is read from the file still fits it."""

    table: PacketTable
    trusts_copies: bool = False
    """The table is from an index file, which is copied with the data, so any mtime will do."""
    stale: bool = False
    """A read has found that the table no longer holds."""
    copy: Version | None = None
    """A version of the file that was found to be a copy of the scanned one."""
    checked: Version | None = None
    """The version of its archive or folder at the last `check_row`."""

    def check_row(self, file: StoredFile) -> None:
        """Raises `Changed` if a member has other labels or texts, or a folder other frames."""
        facts = self.table.facts
        if not (isinstance(file, Member) or facts.version.is_folder):
            return
        if self.checked is not None and is_url(file.name):  # Asking again would cost requests.
            return
        version = (file.archive if isinstance(file, Member) else file).version()
        if version == self.checked:
            return
        if isinstance(file, Member):
            file.check_texts(version)
        elif not version.proves(facts.version) and frame_names(file) != list(facts.images):
            raise Changed("has other frames than when it was indexed")
        self.checked = version

    def proves_unchanged(self, file: StoredFile, version: Version | None) -> bool:
        """If not, the packets' checksums must decide. Raises `Changed` if there is no doubt.

        Size and mtime can survive a change. The ctime cannot, but a plain copy changes it too.
        """
        facts = self.table.facts
        if version is None:
            return False
        same_time = version.changed_ns == facts.changed_ns
        if version not in (facts.version, self.copy) or not version.is_sure:
            possible = version.size == facts.size and (same_time or self.trusts_copies)
            # Mending a file may leave its start, its middle and its end as they were.
            possible &= self.table.info.cpu_reason != DAMAGE or version == facts.version
            if not possible or fingerprint(file, version.size) != facts.fingerprint:
                raise Changed("was being written to while it was read")
            self.copy = version
        return same_time and version.is_sure


class PacketReader:
    """One open video. It belongs to one thread."""

    def __init__(self, file: StoredFile, known: KnownFile, blocks: Sequence[Block] = ()) -> None:
        self.path = file.name
        self.table = known.table
        self.blocks = list(blocks)
        self.file = file
        self.unread: list[Piece] | None = None
        """If this is a list, `read` may leave the reading, and the check of the version, to it."""
        self._known = known
        # Packets have checksums of their own.
        self._raw = file.unchecked() if isinstance(file, Member) else file
        if is_url(file.name) or self.table.facts.size == FOLDER_SIZE:
            known.check_row(file)

    def spans(self, frames: Sequence[int], after: int | None = None) -> list[tuple[int, int]]:
        """The fewest ranges that hold the packets for rising frames, if they are worth fetching.

        With `after`, they are for a decoder that has paused at that frame, and may pause again.
        """
        table, spans = self.table, list[tuple[int, int]]()
        if not table.facts.contiguous:
            return []
        offsets, sizes, packets = table.offsets, table.sizes, table.of_frame
        keys, lasts = key_packets(table, frames), [packets[frame] for frame in frames]
        if after is not None:
            first = packets[min(after, frames[0])] - PACKETS_TO_PAUSE
            keys = [max(key, first) for key in keys]
            lasts[-1] = min(max(lasts) + PACKETS_TO_PAUSE, len(sizes) - 1)
        for key, last in zip(keys, lasts, strict=True):
            start, end = offsets[key], offsets[last] + sizes[last]
            if spans and spans[-1][0] <= start <= spans[-1][1] + GAP_BYTES:
                start, end = spans[-1][0], max(end, spans.pop()[1])
            spans.append((start, end))
        return spans if sum(end - start for start, end in spans) <= MOST_RUN_BYTES else []

    def fetch(self, spans: list[tuple[int, int]]) -> None:
        """Later reads are served from these."""
        self.blocks += [Block(start, self._raw.read(start, end)[0]) for start, end in spans]

    def read(self, run: Run) -> StoredRun | None:
        """A run's packets in one piece; None if that would be too large."""
        table = self.table
        if table.facts.images:
            size = table.facts.size
            if 0 < size <= MOST_RUN_BYTES and (data := self._left_unread(0, size)):
                return StoredRun(b"", data, [0], [size])
            images = _read_images(self.file, table, run.packets)
            return None if images is None else _joined(b"", images)
        sizes = _picked(table.sizes, run)
        if table.facts.contiguous:
            places = _picked(table.offsets, run)
            start, end = min(places), max(map(operator.add, places, sizes))
            if end - start > MOST_RUN_BYTES:
                return None
            unread = self._left_unread(start, end)
            data, proven = (unread, True) if unread else self._bytes(start, end)
            stored = StoredRun(self._preamble(run), data, places, sizes, start)
            if not proven and _checksums(stored) != _picked(table.checksums, run):
                raise Changed(_CHANGED)
        elif sum(sizes[:-1]) > MOST_RUN_BYTES:
            return None
        else:
            stored = _joined(self._preamble(run), list(self._from_demuxer(run)))
        if table.info.codec == "mpeg4":
            return stored._replace(data=without_packed_mark(stored.data))
        return stored

    def check_version(self) -> None:
        """For bytes that have no checksums, as those of sound. Raises `Changed`."""
        self._known.proves_unchanged(self.file, self.file.version())

    def standalone_packets(self, run: Run) -> Iterator[bytes]:
        """With start codes and a preamble, as a decoder that knows no container takes them."""
        table, facts = self.table, self.table.facts
        preamble = self._preamble(run)
        packed, length = table.info.codec == "mpeg4", facts.length_bytes
        found = (self._from_offsets if facts.contiguous else self._from_demuxer)(run)
        for packet, stored in zip(run.packets, found, strict=True):
            if length and int.from_bytes(stored[:length], "big") == len(stored) - length:
                data = preamble + START_CODE + stored[length:]  # One unit, as most packets are.
            elif length:
                try:
                    data = START_CODE.join([preamble, *split_units(stored, length)])
                except Malformed:
                    raise Changed(_CHANGED) from None
            else:
                data = preamble + stored
            yield without_packed_mark(data) if packed and table.flags[packet] & KEY else data
            preamble = b""

    @contextmanager
    def demuxed(self, run: Run) -> Iterator[tuple[av.video.VideoStream, Demuxed]]:
        """The stream, with a decoder that its container has set up, and the run's packets."""
        table = self.table
        frame = table.ranks[run.packets[0]] - table.ranks[table.of_frame[0]]
        for run_up in (*(n for n in _RUN_UPS if n < frame), None):
            file = BufferedFile(self._raw)
            self._known.check_row(self.file)
            if not is_url(self.path):  # On a server, the checksums of the packets must do.
                self._known.proves_unchanged(self._raw, file.version())
            with open_container(file) as container:
                stream = container.streams[table.facts.stream]
                assert isinstance(stream, av.video.VideoStream) and stream.time_base
                if run_up is not None:
                    position = max(table.offsets[: max(1, run.packets[0] - run_up)][-512:])
                    seconds = table.facts.origin + (frame - run_up) / table.info.rate
                    with suppress(av.FFmpegError):
                        if container.format.name in _WITHOUT_INDEX and position > 0:
                            container.seek(position, unsupported_byte_offset=True)
                        else:
                            container.seek(round(seconds / stream.time_base), stream=stream)
                packets = (packet for packet in container.demux(stream) if packet.size)
                if (first := self._find(packets, run.packets[0], run_up is None)) is not None:
                    yield stream, self._select(first, packets, run)
                    return
        raise Changed(_CHANGED)

    def _left_unread(self, start: int, end: int) -> bytes | None:
        is_plain = isinstance(self.file, LocalFile) and self.table.info.codec != "mpeg4"
        if self.unread is None or not is_plain:
            return None
        data: bytes = _new_bytes(None, end - start)
        self.unread.append((self.path, data, start, self.table.facts.version))
        return data

    def _preamble(self, run: Run) -> bytes:
        return bytes.fromhex(self.table.facts.preambles[self.table.preambles[run.packets[0]]])

    def _from_offsets(self, run: Run) -> Iterator[bytes | memoryview]:
        starts, sizes = _picked(self.table.offsets, run), _picked(self.table.sizes, run)
        block, block_start, block_end, proven = memoryview(b""), 0, 0, False
        for number, start, size in zip(run.packets, starts, sizes, strict=True):
            if not block_start <= start <= block_end - size:
                length = max(size, min(BLOCK_BYTES, starts[-1] + sizes[-1] - start))
                data, proven = self._bytes(start, start + length)
                block, block_start, block_end = memoryview(data), start, start + length
            packet = block[start - block_start : start - block_start + size]
            if not proven and zlib.crc32(packet) != self.table.checksums[number]:
                raise Changed(_CHANGED)
            yield packet

    def _bytes(self, start: int, end: int) -> tuple[bytes, bool]:
        """Also whether the version that they came from proves them to be the indexed ones."""
        pieces, at = [], start
        for block in sorted(self.blocks, key=_START):
            if block.start <= at < min(end, block.start + len(block.data)):
                pieces.append(block.data[at - block.start : end - block.start])
                at += len(pieces[-1])
        if at == end:
            return b"".join(pieces), False
        data, version = self._raw.read(start, end)
        if version is None:
            self._known.check_row(self.file)
        return data, self._known.proves_unchanged(self._raw, version)

    def _from_demuxer(self, run: Run) -> Iterator[bytes]:
        with self.demuxed(run) as (_, packets):
            yield from map(bytes, packets)

    def _find(self, packets: Demuxed, wanted: int, from_start: bool) -> "av.Packet[Any] | None":
        """Go on to a packet, by position and content, since times can be wrong after a seek."""
        offsets, at = np.asarray(self.table.offsets, np.int64), None
        for packet in packets:
            check_cancelled()
            if at is not None and self._is(packet, at + 1):
                at += 1
            elif at is None and from_start:
                at = 0 if self._is(packet, 0) else None
            else:
                near = () if packet.pos is None else (offsets == packet.pos).nonzero()[0]
                equal = [int(number) for number in near if self._is(packet, number)]
                at = equal[0] if len(equal) == 1 else None
            if at is not None and at >= wanted:
                return packet if at == wanted else None
        return None

    def _is(self, packet: "av.Packet[Any]", number: int) -> bool:
        table = self.table
        same_size = number < len(table.sizes) and packet.size == table.sizes[number]
        return same_size and zlib.crc32(packet) == table.checksums[number]

    def _select(self, packet: "av.Packet[Any] | None", rest: Demuxed, run: Run) -> Demuxed:
        at = run.packets[0]
        for wanted in run.packets:
            while at < wanted:
                packet, at = next(rest, None), at + 1
            if packet is None or not self._is(packet, wanted):
                raise Changed(_CHANGED)
            yield packet


def _read_images(file: StoredFile, table: PacketTable, frames: list[int]) -> list[bytes] | None:
    """These frames' files.

    None if they would be too large, or if a file is at fault. `read_picture` then tells which.
    """
    likely_size = table.sizes[0]
    if len(frames) * likely_size > MOST_RUN_BYTES:
        return None
    names = [table.facts.images[frame] for frame in frames]
    read = partial(read_image, file, likely_size=likely_size)
    try:
        images = in_parallel(read, names) if is_url(file.name) else list(map(read, names))
    except Changed:
        raise
    except Unreadable:
        return None
    return images if set(map(jpeg_orientation, images)) == {table.info.orientation} else None


def read_picture(file: StoredFile, table: PacketTable, frame: int) -> av.VideoFrame:
    """Raises an `Unreadable` that speaks of the frame's own file, or `Changed`."""
    info, data = table.info, read_image(file, table.facts.images[frame], table.sizes[0])
    picture, orientation = decode_image(data)
    if (picture.width, picture.height, orientation) != (info.width, info.height, info.orientation):
        if frame == 0:
            raise Changed("has changed since it was indexed")
        # A folder keeps its version when its files are overwritten, as by a resize in place.
        read_picture(file, table, 0)
    if orientation != info.orientation:
        raise Unreadable("has another orientation in its EXIF tag than the first frame")
    return picture


def _picked(column: Sequence[int], run: Run) -> tuple[int, ...]:
    picked = operator.itemgetter(*run.packets)(column)
    return picked if isinstance(picked, tuple) else (picked,)


def _joined(preamble: bytes, packets: list[bytes]) -> StoredRun:
    sizes = list(map(len, packets))
    return StoredRun(preamble, b"".join(packets), [0, *itertools.accumulate(sizes[:-1])], sizes)


def _checksums(run: StoredRun) -> tuple[int, ...]:
    view, start, packets = memoryview(run.data), run.start, zip(run.offsets, run.sizes, strict=True)
    return tuple([zlib.crc32(view[at - start : at - start + size]) for at, size in packets])
