"""Whether an H.264 or HEVC sequence crops its pictures at the top or the left.

PyNvVideoCodec takes every picture from the coded frame's corner, and so would shift those.
"""

_WITH_CHROMA_FIELDS = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class _Bits:
    """Raises `ValueError` past the end."""

    def __init__(self, unit: bytes) -> None:
        self._bits = "".join(f"{byte:08b}" for byte in unit[:2048].replace(b"\0\0\3", b"\0\0"))
        self._at = 0

    def take(self, count: int) -> int:
        self._at += count
        return int(self._bits[self._at - count : self._at], 2) if count else 0

    def number(self) -> int:
        """An Exp-Golomb code."""
        return self.take(2 * (self._bits.index("1", self._at) - self._at) + 1) - 1


def crops_the_corner(codec: str, sequence: bytes) -> bool:
    """`sequence` is a sequence parameter set. One that cannot be read counts as doing so."""
    bits = _Bits(sequence)
    try:
        (_skip_h264 if codec == "h264" else _skip_hevc)(bits)
        left, _, top = (bits.number() for _ in range(3)) if bits.take(1) else (0, 0, 0)
    except ValueError:
        return True
    return bool(left or top)


def _skip_h264(bits: _Bits) -> None:
    profile = bits.take(32) >> 16 & 0xFF
    bits.number()
    if profile in _WITH_CHROMA_FIELDS:
        full_chroma = bits.number() == 3
        bits.take(full_chroma), bits.number(), bits.number(), bits.take(1)
        for matrix in range(bits.take(1) * (12 if full_chroma else 8)):
            scale = 8
            for _ in range(bits.take(1) * (16 if matrix < 6 else 64)):
                code = bits.number()
                if not (scale := (scale + (code + 1) // 2 * (1 if code % 2 else -1)) % 256):
                    break
    bits.number()
    if (order := bits.number()) == 0:
        bits.number()
    elif order == 1:
        bits.take(1), bits.number(), bits.number()
        for _ in range(bits.number()):
            bits.number()
    bits.number(), bits.take(1), bits.number(), bits.number()
    bits.take(1 if bits.take(1) else 2)


def _skip_hevc(bits: _Bits) -> None:
    layers = bits.take(24) >> 1 & 7
    bits.take(96)
    present = [bits.take(2) for _ in range(8 if layers else 0)][:layers]
    bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
    bits.number()
    bits.take(bits.number() == 3), bits.number(), bits.number()
