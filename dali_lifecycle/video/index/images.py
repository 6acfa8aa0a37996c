"""An image, or a folder of them, as a video. Each file is a packet. A scan reads the first."""

import re
import struct
from contextlib import suppress

import av

from ..manifest.paths import looks_like_image
from ..storage import StoredFile, Unreadable, Version, file_in, names_in
from .container import EXACT_PICTURES, MAX_PIXELS, MAX_SIDE, padded_packet
from .info import FLIP_X, FLIP_Y, NO_RATE, TRANSPOSE, VideoInfo
from .packets import DROPPABLE, KEY, SHOWN, PacketTable, StreamFacts

MAX_IMAGE_BYTES = 2**30

_SIGNATURE = re.compile(
    rb"(?s)(?P<mjpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)"
    rb"|(?P<tiff>II\*\0|MM\0\*)"
)
IMAGE_CODECS = tuple(_SIGNATURE.groupindex)
_EXIF = {
    "mjpeg": re.compile(rb"\xff\xe1..Exif\0\0", re.DOTALL),
    "png": re.compile(rb"eXIf(?=II\*\0|MM\0\*)"),
    "webp": re.compile(rb"EXIF....(?:Exif\0\0)?(?=II\*\0|MM\0\*)", re.DOTALL),
    "tiff": re.compile(rb""),
}
"""What precedes the directory of tags, in each format."""
_ORIENTATION_TAG = 274
_MISREAD_TIFF_TAGS = {(259, 6), (259, 7), (262, 6)}
"""Two kinds of JPEG compression, and YCbCr. FFmpeg gives such files wrong colours."""
_ORIENTATIONS = {
    2: FLIP_X, 3: FLIP_X | FLIP_Y, 4: FLIP_Y, 5: TRANSPOSE, 6: TRANSPOSE | FLIP_X,
    7: TRANSPOSE | FLIP_X | FLIP_Y, 8: TRANSPOSE | FLIP_Y,
}  # fmt: skip


def is_image(file: StoredFile) -> bool:
    """An animated PNG is a video, and so is a GIF that has an image's name."""
    if not looks_like_image(file.name):
        return False
    head = file.read(0, 4096)[0]
    codec = codec_of(head)
    return bool(codec) and not (codec == "png" and b"\0\0\0\x08acTL" in head)


def was_misread(info: VideoInfo) -> bool:
    """Whether facts from release 0.3.0 or before may be wrong. It took these images for videos."""
    return info.codec == "apng" or (info.frames == 1 and info.codec in ("gif", "av1", "hevc"))


def scan_images(file: StoredFile, version: Version) -> PacketTable:
    """The table of an image or of a folder. Raises `Unreadable`."""
    names = _frame_names(file) if version.is_folder else [""]
    try:
        data = read_image(file, names[0], 2**20)
        first = decode_image(data)
    except Unreadable as error:
        raise Unreadable(frame_fault(names[0], error)) from None
    codec, count = codec_of(data), len(names)
    info = VideoInfo(
        frames=count,
        width=first.width,
        height=first.height,
        codec=codec,
        rate=NO_RATE,
        timing=0,
        orientation=orientation_of(data),
        colorspace="bt601",
        full_range=True,
        bit_depth=first.format.components[0].bits,
        cpu_reason="images",
        references=0,
        has_audio=False,
    )
    facts = StreamFacts(
        stream=0,
        origin=0.0,
        contiguous=False,
        standalone=True,
        needs_counting=False,
        length_bytes=0,
        reorder_depth=0,
        codec_tag="",
        preambles=[""],
        status_ns=version.status_ns,
        fingerprint=0,
        # The core takes ordinary JPEG alone, whose colours are the same in every file.
        pixel_format=first.format.name if first.format.name.startswith("yuvj") else "",
        size=version.size,
        changed_ns=version.changed_ns,
        images=names,
    )
    numbers, zeros = range(count), [0] * count
    return PacketTable(
        info,
        facts,
        offsets=zeros,
        sizes=[len(data)] * count,  # The first file's size is a guess at that of the others.
        ranks=numbers,
        checksums=zeros,
        preambles=zeros,
        flags=[KEY | DROPPABLE | SHOWN] * count,
        of_frame=numbers,
        keys=numbers,
        key_ranks=numbers,
    )


def _frame_names(folder: StoredFile) -> list[str]:
    names = [name for name in names_in(folder) if looks_like_image(name) and name[0] != "."]
    if not names:
        raise Unreadable("is a folder with no JPEG, PNG, WebP, BMP or TIFF images directly in it")
    return sorted(names, key=_natural_order)


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """2.jpg comes before 10.jpg."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def frame_fault(name: str, error: Unreadable) -> str:
    """What is wrong with a video, if one of its table's `images` has this error."""
    return f'has the frame "{name}", which {error}' if name else str(error)


def read_image(video: StoredFile, name: str, likely_size: int) -> bytes:
    """One of a table's `images`. It is mostly read in one go, without asking for its size."""
    file = file_in(video, name) if name else video
    data = file.read(0, 2 * likely_size)[0]
    if len(data) < 2 * likely_size:
        return data
    if (size := file.version().size) > MAX_IMAGE_BYTES:
        raise Unreadable(f"is past the limit of {MAX_IMAGE_BYTES // 2**30} GiB for an image")
    return data + file.read(len(data), size)[0]


def codec_of(data: bytes) -> str:
    """FFmpeg's decoder for an image, or nothing. A file's extension is often wrong."""
    found = _SIGNATURE.match(data)
    return (found and found.lastgroup) or ""


def decode_image(data: bytes) -> av.VideoFrame:
    """With a new decoder, set up as in core/ffmpeg.h. Raises `Unreadable`."""
    if not (codec := codec_of(data)):
        raise Unreadable("is not an image" if data else "is empty")
    if codec == "webp" and data[30:34] == b"ANIM":
        raise Unreadable("is an animated WebP; convert it to a video")
    if codec == "tiff" and _MISREAD_TIFF_TAGS & _tags_of(data).items():
        raise Unreadable("is a TIFF with JPEG compression or YCbCr colours; convert it to PNG")
    context = av.CodecContext.create(codec, "r")
    assert isinstance(context, av.VideoCodecContext)
    context.thread_count = 1
    # With "explode", FFmpeg would refuse a TIFF for any tag that it does not know.
    checks = {"png": "explode+crccheck", "tiff": "0"}.get(codec, "explode")
    context.options = {**EXACT_PICTURES, "err_detect": checks, "max_pixels": str(2 * MAX_PIXELS)}
    limit = f"past the limit of {MAX_SIDE} a side and {MAX_PIXELS:,} pixels"
    try:
        frames = context.decode(padded_packet(data))
    except av.error.ArgumentError:
        raise Unreadable(f"is damaged, or {limit}") from None
    except av.error.PatchWelcomeError:
        raise Unreadable("is a kind of image that FFmpeg cannot decode") from None
    except av.FFmpegError:
        frames = []
    if not frames or frames[0].is_corrupt:
        raise Unreadable("is damaged or cut off")
    width, height = frames[0].width, frames[0].height
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise Unreadable(f"is {width}x{height}, {limit}")
    return frames[0]


def orientation_of(data: bytes) -> int:
    """By the EXIF tag. Which formats' tags FFmpeg itself reads depends on its release."""
    return _ORIENTATIONS.get(_tags_of(data).get(_ORIENTATION_TAG, 0), 0)


def _tags_of(data: bytes) -> dict[int, int]:
    """The tags of a TIFF or of EXIF data, each taken for a short number."""
    codec = codec_of(data)
    # In JPEG, later tags would be those of a second picture.
    end = _jpeg_header_size(data) if codec == "mjpeg" else len(data)
    if codec not in _EXIF or not (found := _EXIF[codec].search(data, 0, end)):
        return {}
    block, tags = memoryview(data)[found.end() :], dict[int, int]()
    order = "<" if bytes(block[:2]) == b"II" else ">"
    with suppress(struct.error):  # Viewers show an image with broken tags as it is stored.
        (start,) = struct.unpack_from(f"{order}I", block, 4)
        (count,) = struct.unpack_from(f"{order}H", block, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tags.setdefault(*struct.unpack_from(f"{order}H6xH", block, entry))
    return tags


def _jpeg_header_size(data: bytes) -> int:
    """Where the segments of tags and comments end."""
    at = 2
    while b"\xff\xe0" <= data[at : at + 2] <= b"\xff\xfe":
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return at
