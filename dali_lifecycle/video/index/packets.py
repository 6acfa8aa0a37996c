"""Where a video's packets lie, and what each is needed for."""

import functools
import json
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .info import VideoInfo

KEY = 1
"""Decoding may start here."""
DROPPABLE = 2
"""No other picture depends on this one."""
SHOWN = 4
"""Its picture has a frame number. An edit list can hide pictures that others depend on."""
ROUGH = 8
"""After a start here, decoders differ in which of the first pictures they put out."""

_COLUMNS = {
    "offsets": "<i8", "sizes": "<i4", "ranks": "<i4", "checksums": "<u4", "preambles": "<i4",
    "of_frame": "<i4", "keys": "<i4", "key_ranks": "<i4", "flags": "u1",
}  # fmt: skip


class StreamFacts(NamedTuple):
    """What it takes to read and decode the packets."""

    stream: int
    origin: float
    """When frame 0 is shown, in the container's seconds."""
    contiguous: bool
    """Each packet lies whole at its offset, so that reading it needs no demuxer."""
    bare: bool
    """A decoder needs only the packets and their preamble. If not, the container sets it up."""
    counted: bool
    """Packets do not match frames, so frames are found by counting from the start."""
    length_bytes: int
    """The size of the length before each unit of H.264 or HEVC; 0 with start codes."""
    reorder_depth: int
    codec_tag: str
    preambles: list[str]
    """The parameter sets that must precede a key frame, in hexadecimal."""
    status_ns: int
    """The file's ctime, which no copy or tool preserves."""
    fingerprint: int


@dataclass
class PacketTable:
    """A row for each packet, in decoding order."""

    info: VideoInfo
    facts: StreamFacts
    offsets: NDArray[np.int64]
    """Where the data lies or, if it is not contiguous, the position that the demuxer reports."""
    sizes: NDArray[np.int32]
    ranks: NDArray[np.int32]
    """The picture's place in the decoder's output; -1 if the packet gives none."""
    checksums: NDArray[np.uint32]
    """By which a demuxed packet is recognised after a seek."""
    preambles: NDArray[np.int32]
    flags: NDArray[np.uint8]
    of_frame: NDArray[np.int32]
    """Each frame's packet."""
    keys: NDArray[np.int32]
    """The packets that are key frames."""
    key_ranks: NDArray[np.int32]

    @functools.cached_property
    def nbytes(self) -> int:
        """Roughly the host memory that the table takes."""
        return 4096 + sum(getattr(self, name).nbytes for name in _COLUMNS)

    def pack(self) -> bytes:
        """Nothing is left to work out on unpacking, where each step would hand over the GIL."""
        columns = [getattr(self, name).astype(kind) for name, kind in _COLUMNS.items()]
        header = json.dumps([self.info[:-1], self.facts, list(map(len, columns))]).encode()
        # The padding aligns the columns.
        header = header.ljust(len(header) // 8 * 8 + 7) + b"\n"
        return zlib.compress(b"".join([header, *(column.tobytes() for column in columns)]))

    @classmethod
    def unpack(cls, packed: bytes) -> "PacketTable":
        data = zlib.decompress(packed, bufsize=16 * len(packed))
        at = data.index(b"\n") + 1
        info, facts, lengths = json.loads(data[:at])
        columns: dict[str, Any] = {}
        for (name, kind), length in zip(_COLUMNS.items(), lengths, strict=True):
            columns[name] = np.frombuffer(data, kind, length, at)
            at += columns[name].nbytes
        return cls(VideoInfo(*info), StreamFacts(*facts), **columns)
