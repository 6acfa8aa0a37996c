"""Migration: what is kept of the caches and index files that earlier releases wrote.

Those releases got some files wrong, and an entry does not tell whether it is one of them. So an
entry is kept only if neither it nor the file's header gives a reason to doubt it. Release 0.3.0
wrote both the cache of version 3 and the index file of version 1, so one rule serves both.
"""

import json
import os
import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..scanning.bitstream import INSPECTORS
from ..scanning.container import NO_PROBING, blaming_the_file, open_container
from ..scanning.holes import mp4_is_cut_off
from ..scanning.info import DAMAGE, Stamp, VideoInfo, timing_of
from ..scanning.packets import PacketTable
from ..scanning.rates import even_rate
from ..scanning.scan import GPU_CODECS, Scan
from ..scanning.tags import tags_of
from ..storage import StoredFile, Unreadable
from ..storage.members import Member
from .cache import cache_file, is_whole, whole_table

_COLUMNS = {
    3: "checksum, facts, packets, times FROM videos JOIN details USING (path, size, changed_ns)",
    2: "checksum, facts, times FROM videos LEFT JOIN details USING (path, size, changed_ns)",
    1: "checksum, facts, keys, times FROM videos",
}
_KNOWN_TO_VERSION_3 = ("mov", "matroska", "avi", "mpegts", "mpeg")
"""The containers in which it missed no damage."""
_STILL_FOR_THE_CPU = ("pixel format", "interlaced", "signs of damage", "format changes")


def migrated(file: StoredFile, folder: Path) -> Scan | None:
    """The file's entry from an older cache in this folder. None if it must be scanned.

    A file that does not open keeps its entry, since no scan could tell more. Decoding reports it.
    """
    if (entry := old_entry(file, folder)) is None:
        return None
    if table := whole_table(entry.packed_table):
        return None if table_is_in_doubt(file, table) else entry
    if _facts_are_in_doubt(file, entry.info):
        return None
    return entry._replace(info=with_sound(file, entry.info), packed_table=b"")


def old_entry(file: StoredFile, folder: Path) -> Scan | None:
    """The newest whole entry for this version of the file. Only version 3 has its packets."""
    for version, columns in _COLUMNS.items():
        cache = folder / cache_file(version).name
        if not os.path.exists(cache):
            continue
        key, stamp = os.fsencode(file.name), Stamp(*file.version()[:2])
        address = f"{cache.absolute().as_uri()}?mode=ro"
        query = f"SELECT {columns} WHERE path = ? AND size = ? AND changed_ns = ?"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            for checksum, *blobs in database.execute(query, (key, *stamp)).fetchall():
                if is_whole(checksum, *{1: blobs, 2: blobs[:1], 3: [key, blobs[0]]}[version]):
                    facts, times = json.loads(blobs[0]), blobs[-1] or b""
                    info = _from_version_1(facts, times) if version == 1 else VideoInfo(*facts)
                    if version < 3 and info.codec not in GPU_CODECS:
                        info = info._replace(cpu_reason=info.codec)
                    return Scan(stamp, info, times, blobs[1] if version == 3 else b"")
    return None


def _from_version_1(facts: list[Any], packed_times: bytes) -> VideoInfo:
    """It had no `timing`, and kept some videos from the GPU that it can now decode."""
    timing = timing_of(np.frombuffer(zlib.decompress(packed_times))) if packed_times else 0
    reason = facts[12] if facts[12].startswith(_STILL_FOR_THE_CPU) else ""
    values: list[Any] = [*facts[:5], timing, *facts[5:9], reason, facts[15]]
    return VideoInfo(*values)


def with_sound(file: StoredFile, info: VideoInfo) -> VideoInfo:
    """Versions 1 and 2 did not note whether a file has sound. Its header tells, if it opens."""
    with suppress(Unreadable), blaming_the_file(""), open_container(file, NO_PROBING) as opened:
        return info._replace(has_audio=bool(opened.streams.audio))
    return info


def may_be_misread(info: VideoInfo) -> bool:
    """That part of `table_is_in_doubt` which needs neither the table nor the file."""
    is_still = info.frames == 1 and info.codec in ("gif", "hevc")
    seems_damaged = info.missing_frames > 0 or info.cpu_reason == DAMAGE
    return is_still or info.codec in ("av1", "apng") or seems_damaged


def table_is_in_doubt(file: StoredFile, table: PacketTable) -> bool:
    """Release 0.3.0 misread some stills, starts of videos and damage."""
    if table.facts.images:
        return False
    # Its listings cannot vouch for a member of a copied archive. The packets' checksums do that.
    file = file.unchecked() if isinstance(file, Member) else file
    with suppress(Unreadable), blaming_the_file(""), open_container(file, NO_PROBING) as container:
        if container.format.name.split(",")[0] not in _KNOWN_TO_VERSION_3:
            return True
        return may_be_misread(table.info) or table.ranks[0] > 0 or mp4_is_cut_off(file, container)
    return False


def _facts_are_in_doubt(file: StoredFile, info: VideoInfo) -> bool:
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
            or tags_of(context)[:2] != (info.colorspace, info.full_range)
            or bool(INSPECTORS["h264"](context.extradata or b"").cpu_reason())
        )
    return False
