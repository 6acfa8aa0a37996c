"""What the codecs' inspectors share. They read packets' headers, as containers' flags can lie."""

from collections.abc import Hashable

from .packets import KEY

# These flags go beside those of packets.py during a scan, and are not stored.
OPEN = 32
"""The key frame of an open GOP: some pictures after it may still depend on earlier ones."""
RASL = 64
"""An HEVC picture that cannot be decoded after a start at the key frame before it."""
UNSURE = 128
"""Only decoding tells which pictures come out here, or at what size."""
SPLICED = 256
"""An open H.264 key frame that does not go on from the pictures before it."""
LEADING = 512
"""An HEVC picture that is shown before the key frame that it follows."""
LAYER_SHIFT = 10
"""HEVC's temporal layer is kept above the flags."""

ZEROS = bytes(64)


class Malformed(Exception):
    """A packet or a header does not follow its codec's rules."""


class Bits:
    """Reads a header's fields in the order of its specification. Raises `Malformed` at the end."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def take(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise Malformed
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        """An Exp-Golomb code: some zeros, a one, and as many bits again."""
        zeros = 0
        while not self.take(1):
            zeros += 1
        return (1 << zeros) - 1 + self.take(zeros)

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


class Inspector:
    """Goes through one stream's packets. This one is for codecs whose headers are not read."""

    most_references = 8
    length_bytes = 0
    preamble = b""
    """What a decoder must be given before the packet that was inspected last."""
    poc_step: int | None = None
    """For an HEVC CRA picture: its picture order count, less that of the packet before it."""

    def __init__(self, extradata: bytes) -> None:
        self.formats: set[Hashable] = set()
        """The different headers that state a frame size and a pixel format."""
        self.configure(extradata)

    def configure(self, extradata: bytes) -> None:
        """Take the stream's extra data, at the start or when the container replaces it."""

    def flags(self, data: bytes, marked_key: bool) -> int:
        """Raises `Malformed` or `IndexError` for a packet that cannot be one of this codec."""
        return KEY if marked_key else 0

    def is_zeroed(self, data: bytes) -> bool:
        """Whether a packet has a run of zeros, as an interrupted download leaves."""
        return ZEROS in data

    def is_erased(self, data: bytes) -> bool:
        """Whether no encoder can have written such a run. In most codecs a flat picture has one."""
        return False

    def references(self, width: int, height: int) -> int:
        """An upper bound on the frames that a decoder keeps."""
        return self.most_references

    def cpu_reason(self) -> str:
        """What the headers name that NVDEC does not decode exactly as FFmpeg does."""
        return ""
