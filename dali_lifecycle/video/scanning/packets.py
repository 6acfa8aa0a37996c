"""Where a video's packets lie, and what each is needed for."""

import functools
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..storage import Version
from .info import VideoInfo

KEY = 1
"""Decoding may start here."""
DROPPABLE = 2
"""No other picture depends on this one."""
SHOWN = 4
"""Its picture has a frame number. An edit list can hide pictures that others depend on."""
UNEVEN_START = 8
"""After a start here, decoders differ in which of the first pictures they put out."""
ERASED = 16
"""A part of its picture was overwritten with zeros, which a decoder may take for data."""

ColourTags = tuple[str, bool, str]
"""The name of the matrix, whether the range is full, and "pq" or "hlg" for HDR."""

_COLUMNS = (
    "offsets", "sizes", "ranks", "checksums", "preambles", "flags", "of_frame", "keys", "key_ranks",
)  # fmt: skip
_STORED_TYPES: dict[str, Any] = {n: np.dtype(n).char for n in "u1 <i2 <u2 <i4 <u4 <i8".split()}
"""From the narrowest on, with the letter by which a `memoryview` knows each."""
_ITEM_BYTES = {name: np.dtype(name).itemsize for name in _STORED_TYPES}
_RANGES = {name: range(np.iinfo(name).min, np.iinfo(name).max + 1) for name in _STORED_TYPES}
_BYTES_WITH_THE_GIL = 5 * 1024
"""For more, zlib hands the GIL over, which takes longer than the checksum."""
_parsed = json.JSONDecoder().raw_decode


class StreamFacts(NamedTuple):
    """What it takes to read and decode the packets. The defaults are those of images."""

    stream: int = 0
    origin: float = 0.0
    """When frame 0 is shown, in the container's seconds."""
    contiguous: bool = False
    """Each packet lies whole at its offset, so that reading it needs no demuxer."""
    standalone: bool = True
    """A decoder needs only the packets and their preamble. If not, the container sets it up."""
    needs_counting: bool = False
    """Packets do not match frames, so frames are found by counting from the start."""
    length_bytes: int = 0
    """The size of the length before each NAL unit of H.264 or HEVC; 0 with start codes."""
    reorder_depth: int = 0
    """How many pictures a decoder must hold back to put them in order."""
    codec_tag: str = ""
    """Of MPEG-4: the four letters from which FFmpeg learns the encoder's quirks."""
    preambles: Sequence[str] = ("",)
    """The parameter sets that must precede a key frame, in hexadecimal."""
    status_ns: int = 0
    """From the `Version` of the file that was scanned."""
    fingerprint: int = 0
    """Tells a mere copy of that file, whose `status_ns` differs, from a changed one."""
    pixel_format: str = ""
    """PyAV's name for it; empty if the format, the size or the colour tags change in mid-stream."""
    size: int = 0
    changed_ns: int = 0
    """With `status_ns`, these are the `version`."""
    images: Sequence[str] = ()
    """Where each frame is a file: its name in the folder, or "" for the video's own file."""
    transfer: str = ""
    """For HDR, "pq" or "hlg"."""
    clock_restarts: bool = False
    """The timestamps go back in mid-file, as where recordings were joined byte to byte."""
    container_tags: ColourTags | None = None
    """Only where the format changes in mid-stream."""

    @property
    def version(self) -> Version:
        return Version(self.size, self.changed_ns, self.status_ns)


@dataclass
class PacketTable:
    """A row for each packet, in decoding order."""

    info: VideoInfo
    facts: StreamFacts
    offsets: Sequence[int]
    """Where the data lies or, if it is not contiguous, the position that the demuxer reports."""
    sizes: Sequence[int]
    ranks: Sequence[int]
    """The picture's place in the decoder's output; -1 if the packet gives none."""
    checksums: Sequence[int]
    """They identify a packet after a seek, and where a file's version proves nothing."""
    preambles: Sequence[int]
    """Of a key frame: which preamble it needs. A decoder must start anew where this changes."""
    flags: Sequence[int]
    of_frame: Sequence[int]
    """Each frame's packet."""
    keys: Sequence[int]
    """The packets that are key frames."""
    key_ranks: Sequence[int]
    nbytes: int = 0
    """Roughly the host memory that an unpacked table takes."""

    def pack(self) -> bytes:
        """A checksum, a line of JSON, and each column in the narrowest type that holds it.

        A table is unpacked for every clip, so its columns are used where they lie, uncompressed.
        """
        layout, columns = [], []
        for name in _COLUMNS:
            column = np.asarray(getattr(self, name))
            least, most = int(column.min(initial=0)), int(column.max(initial=0))
            kind = next(k for k, held in _RANGES.items() if least in held and most in held)
            layout += [kind, len(column)]
            columns.append(column.astype(kind).tobytes())
        header = json.dumps([self.info[:-1], self.facts, layout], separators=(",", ":"))
        body = b"".join([header.encode(), b"\n", *columns])
        return zlib.crc32(body).to_bytes(4, "little") + body

    @classmethod
    def unpack(cls, packed: bytes) -> "PacketTable":
        """Raises `ValueError` if the bytes are empty or damaged."""
        end = packed.index(b"\n", 4)
        view, checksum = memoryview(packed), 0
        for at in range(4, len(packed), _BYTES_WITH_THE_GIL):
            checksum = zlib.crc32(view[at : at + _BYTES_WITH_THE_GIL], checksum)
        if checksum != int.from_bytes(packed[:4], "little"):
            raise ValueError("The table of packets is damaged.")
        layout, body = packed.rindex(b"[", 4, end), view[end + 1 :]
        (info, facts, _), _ = _parsed(packed[4:layout].decode() + "[]]")
        places = _places(packed[layout : end - 1])
        columns: list[Any] = [body[at].cast(kind) for at, kind in places]
        table = cls(VideoInfo(*info), StreamFacts(*facts), *columns)
        table.nbytes = 4096 + len(packed) + 64 * len(table.facts.images)
        return table


@functools.lru_cache(1024)  # Videos of one length mostly have one layout.
def _places(layout: bytes) -> list[tuple[slice, Any]]:
    """Where each column lies, and the letter of its type."""
    places, end, words = [], 0, json.loads(layout)
    for kind, length in zip(words[::2], words[1::2], strict=True):
        start, end = end, end + length * _ITEM_BYTES[kind]
        places.append((slice(start, end), _STORED_TYPES[kind]))
    return places
