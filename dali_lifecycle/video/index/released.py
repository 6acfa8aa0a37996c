"""What is kept of an index of version 1 or 2.

Those versions got some files wrong, and an entry does not tell whether it is one of them. So an
entry is kept only if the file's header gives no reason to doubt it.
"""

import json
import sqlite3
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ..storage import StoredFile, Unreadable
from .bitstream import INSPECTORS
from .cache import cache_file, is_whole, select_rows
from .container import NO_PROBING, blaming_the_file, open_container
from .info import Stamp, VideoInfo, timing_of
from .rates import even_rate
from .scan import GPU_CODECS, Scan
from .tags import colours_of

_QUERIES = {
    1: ("videos", "checksum, facts, keys, times"),
    2: ("videos LEFT JOIN details USING (path, size, changed_ns)", "checksum, facts, times"),
}
_STILL_FOR_THE_CPU = ("pixel format", "interlaced", "signs of damage", "format changes")


def load_released(stamps: Mapping[str, Stamp]) -> dict[str, Scan]:
    """The entries of those files that have not changed. Decoding adds their packets."""
    found = {}
    for version, (table, columns) in _QUERIES.items():
        address = f"{cache_file(version).as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            for path, stamp, (checksum, *blobs) in select_rows(database, table, columns, stamps):
                if stamp == stamps[path] and is_whole(checksum, *blobs[: 3 if version == 1 else 1]):
                    facts, times = json.loads(blobs[0]), blobs[-1] or b""
                    info = _from_version_1(facts, times) if version == 1 else VideoInfo(*facts)
                    if info.codec not in GPU_CODECS:
                        info = info._replace(cpu_reason=info.codec)
                    found[path] = Scan(stamps[path], info, times, b"")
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
    """Those versions did not note whether a file has sound. Its header tells, if it opens."""
    with suppress(Unreadable), blaming_the_file(""), open_container(file, NO_PROBING) as opened:
        return info._replace(has_audio=bool(opened.streams.audio))
    return info


def is_in_doubt(file: StoredFile, info: VideoInfo) -> bool:
    """False for ordinary H.264 in MP4, whose header has all that those versions got wrong.

    Also false for a file that does not open, which no scan could tell more of. Decoding reports it.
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
            or even_rate(np.array(ticks) * float(stream.time_base or 1), info.rate, stream)
            != info.rate
            or colours_of(context) != (info.colorspace, info.full_range)
            or bool(INSPECTORS["h264"](context.extradata or b"").cpu_reason())
        )
    return False
