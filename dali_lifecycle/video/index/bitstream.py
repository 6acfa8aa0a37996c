"""Checks on packets that cost no decoding.

A hardware decoder hides damage: it patches the picture up and reports nothing. So a file whose
packets look wrong goes to FFmpeg's decoders, which do report it.
"""

import zlib

_ZEROS = bytes(64)
_H264_BUFFER_BLOCKS = {
    11: 900, 12: 2376, 13: 2376, 20: 2376, 21: 4752, 22: 8100, 30: 8100, 31: 18000, 32: 20480,
    40: 32768, 41: 32768, 42: 34816, 50: 110400, 51: 184320, 52: 184320,
}  # fmt: skip


class PacketCheck:
    """Looks at each packet of one stream."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec = codec
        self._extradata = extradata
        self._headers: set[bytes] = set()
        self.suspect = False
        self._prefix = 0
        if codec in ("h264", "hevc") and extradata[:1] == b"\x01":
            at = 4 if codec == "h264" else 21
            self._prefix = (extradata[at] & 3) + 1 if len(extradata) > at else 0

    @property
    def is_framed(self) -> bool:
        """False for H.264 and HEVC with start codes, where a packet need not be one frame."""
        return self._codec not in ("h264", "hevc") or self._prefix > 0

    @property
    def level(self) -> int:
        """Of H.264, as its configuration record states it; otherwise 0."""
        return self._extradata[3] if self._codec == "h264" and self._prefix else 0

    @property
    def changes_format(self) -> bool:
        return len(self._headers) > 1

    @property
    def signature(self) -> int:
        """A checksum of the parameters with which a decoder is set up."""
        parameters = self._extradata
        if self._codec == "hevc":
            # x265 appends its settings, as text that differs between files.
            parameters = parameters.partition(b"x265 (build")[0][:512]
        return zlib.crc32(b"".join(sorted(self._headers)), zlib.crc32(parameters))

    def add(self, data: bytes, is_key: bool) -> None:
        if _ZEROS in data:
            self.suspect = True
        if self._prefix:
            self._walk_units(data)
        elif self._codec == "vp9":
            self.suspect |= data[0] >> 6 != 2
            if is_key:
                self._headers.add(data[1:8])  # Colour and frame size.
        elif self._codec == "vp8" and is_key:
            self._headers.add(data[3:10])
        elif self._codec == "mpeg4":
            self.suspect |= not data.startswith(b"\x00\x00\x01")

    def _walk_units(self, data: bytes) -> None:
        """Each unit states its length, and together they must fill the packet."""
        at = 0
        while at + self._prefix < len(data):
            start = at + self._prefix
            at = start + int.from_bytes(data[at:start], "big")
            if at == start or data[start] & 0x80:
                at = -1
                break
            h264 = self._codec == "h264"
            if (data[start] & 0x1F == 7) if h264 else (data[start] >> 1 == 33):
                self._headers.add(data[start:at])  # A sequence parameter set.
        self.suspect |= at != len(data)


def reference_frames(codec: str, level: int, width: int, height: int) -> int:
    """The most frames that a decoder of this stream may have to keep."""
    if codec == "h264":
        blocks = -(-width // 16) * -(-height // 16)
        return max(2, min(16, _H264_BUFFER_BLOCKS.get(level, 16 * blocks) // blocks))
    return {"mpeg4": 2, "vp8": 4}.get(codec, 8)
