"""What is kept of an index of version 1, 2 or 3.

Those versions got some files wrong, and an entry does not tell whether it is one of them. So an
entry is kept only if the file's header gives no reason to doubt it.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ..scanning.bitstream import INSPECTORS
from ..scanning.container import NO_PROBING, blaming_the_file, open_container
from ..scanning.holes import mp4_is_cut_off
from ..scanning.images import was_misread
from ..scanning.info import Stamp, VideoInfo, timing_of
from ..scanning.packets import PacketTable
from ..scanning.rates import even_rate
from ..scanning.scan import GPU_CODECS, Scan
from ..scanning.tags import colours_of
from ..storage import StoredFile, Unreadable
from .cache import cache_file, is_whole, select_rows

_QUERIES = {
    1: ("videos", "checksum, facts, keys, times"),
    2: ("videos LEFT JOIN details USING (path, size, changed_ns)", "checksum, facts, times"),
    3: ("videos JOIN details USING (path, size, changed_ns)", "checksum, facts, packets, times"),
}
_KNOWN_TO_VERSION_3 = ("mov", "matroska", "avi", "mpegts", "mpeg")
"""The containers in which it missed no damage."""
_STILL_FOR_THE_CPU = ("pixel format", "interlaced", "signs of damage", "format changes")


def load_released(stamps: Mapping[str, Stamp]) -> dict[str, Scan]:
    """The entries of those videos that have not changed. Only version 3 has their packets."""
    found = {}
    for version, (table, columns) in _QUERIES.items():
        address = f"{cache_file(version).as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            for path, stamp, (checksum, *blobs) in select_rows(database, table, columns, stamps):
                summed = {1: blobs, 2: blobs[:1], 3: [os.fsencode(path), blobs[0]]}[version]
                if stamp == stamps[path] and is_whole(checksum, *summed):
                    facts, times = json.loads(blobs[0]), blobs[-1] or b""
                    info = _from_version_1(facts, times) if version == 1 else VideoInfo(*facts)
                    if version < 3 and info.codec not in GPU_CODECS:
                        info = info._replace(cpu_reason=info.codec)
                    packets = blobs[1] if version == 3 else b""
                    found[path] = Scan(stamps[path], info, times, packets)
    return found


def _from_version_1(facts: list[Any], packed_times: bytes) -> VideoInfo:
    frames, width, height, codec, rate, orientation, colorspace, full_range, depth = facts[:9]
    reason, references = facts[12], facts[15]
    timing = timing_of(np.frombuffer(zlib.decompress(packed_times))) if packed_times else 0
    return VideoInfo(
        frames, width, height, codec, rate, timing, orientation, colorspace, full_range, depth,
        reason if reason.startswith(_STILL_FOR_THE_CPU) else "", references,
    )  # fmt: skip


def with_sound(file: StoredFile, info: VideoInfo) -> VideoInfo:
    """Versions 1 and 2 did not note whether a file has sound. Its header tells, if it opens."""
    with suppress(Unreadable), blaming_the_file(""), open_container(file, NO_PROBING) as opened:
        return info._replace(has_audio=bool(opened.streams.audio))
    return info


def taken_over(file: StoredFile, entry: Scan) -> Scan | None:
    """None if the file must be scanned again.

    One that does not open keeps its entry, since no scan could tell more. Decoding reports it.
    """
    with suppress(ValueError):
        return None if _table_is_in_doubt(file, PacketTable.unpack(entry.packed_table)) else entry
    if _is_in_doubt(file, entry.info):
        return None
    return entry._replace(info=with_sound(file, entry.info), packed_table=b"")


def may_be_misread(table: PacketTable) -> bool:
    """For what release 0.3.0 scanned. It misread some stills, starts of videos and damage."""
    info = table.info
    return was_misread(info) or info.codec == "av1" or info.missing_frames > 0 or table.ranks[0] > 0


def _table_is_in_doubt(file: StoredFile, table: PacketTable) -> bool:
    if table.facts.images:
        return False
    with suppress(Unreadable), blaming_the_file(""), open_container(file, NO_PROBING) as container:
        known = container.format.name.split(",")[0] in _KNOWN_TO_VERSION_3
        return not known or may_be_misread(table) or mp4_is_cut_off(file, container)
    return False


def _is_in_doubt(file: StoredFile, info: VideoInfo) -> bool:
    """False for ordinary H.264 in MP4, whose header has all that versions 1 and 2 got wrong.

    True if the header counts other packets than the entry has frames, as with an edit list.
    """
    with suppress(Unreadable), blaming_the_file(""), open_container(file) as container:
        if info.codec != "h264" or info.variable_rate or info.cpu_reason:
            return True
        if not container.format.name.startswith("mov") or len(container.streams.video) != 1:
            return True
        stream = container.streams.video[0]
        context = stream.codec_context
        ticks = [entry.timestamp for entry in stream.index_entries]
        return (
            len(ticks) != info.frames
            or mp4_is_cut_off(file, container)
            or even_rate(np.array(ticks) * float(stream.time_base or 1), info.rate, stream)
            != info.rate
            or colours_of(context) != (info.colorspace, info.full_range)
            or bool(INSPECTORS["h264"](context.extradata or b"").cpu_reason())
        )
    return False
