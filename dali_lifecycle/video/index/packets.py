"""Where a video's packets lie, and what each is needed for."""

import json
import zlib
from dataclasses import dataclass, field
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

COLUMNS = {
    "offsets": "<i8", "sizes": "<i4", "ranks": "<i4", "checksums": "<u4", "preambles": "<i4",
    "flags": "u1",
}  # fmt: skip
_BYTES_A_PACKET = sum(np.dtype(kind).itemsize for kind in COLUMNS.values())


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
    of_frame: NDArray[np.intp] = field(init=False)
    """Each frame's packet."""
    keys: NDArray[np.intp] = field(init=False)
    key_ranks: NDArray[np.int32] = field(init=False)

    def __post_init__(self) -> None:
        # Not by sorting, since NumPy hands over the GIL for that however short the array.
        (shown,) = (self.flags & SHOWN).nonzero()
        by_rank = np.full(len(self.ranks), -1)
        by_rank[self.ranks[shown]] = shown
        self.of_frame = by_rank[by_rank >= 0]
        (self.keys,) = (self.flags & KEY).nonzero()
        self.key_ranks = self.ranks[self.keys]

    @property
    def nbytes(self) -> int:
        """Roughly the host memory that the table takes."""
        return 4096 + 2 * _BYTES_A_PACKET * len(self.sizes)

    def pack(self) -> bytes:
        """Offsets are stored as gaps and ranks as distances, since those compress well."""
        columns = {name: getattr(self, name) for name in COLUMNS}
        columns["offsets"] = np.diff(self.offsets + self.sizes, prepend=0) - self.sizes
        columns["ranks"] = self.ranks - np.arange(len(self.ranks))
        header = json.dumps([self.info[:-1], self.facts]).encode()
        body = b"".join(columns[name].astype(kind).tobytes() for name, kind in COLUMNS.items())
        return zlib.compress(header + b"\n" + body)

    @classmethod
    def unpack(cls, packed: bytes) -> "PacketTable":
        header, _, body = zlib.decompress(packed).partition(b"\n")
        info, facts = json.loads(header)
        count, at = len(body) // _BYTES_A_PACKET, 0
        columns: dict[str, Any] = {}
        for name, kind in COLUMNS.items():
            columns[name] = np.frombuffer(body, kind, count, at)
            at += columns[name].nbytes
        columns["offsets"] = (columns["offsets"] + columns["sizes"]).cumsum() - columns["sizes"]
        columns["ranks"] = columns["ranks"] + np.arange(count, dtype=np.int32)
        return cls(VideoInfo(*info), StreamFacts(*facts), **columns)
