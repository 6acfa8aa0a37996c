"""An image, or a folder of them, as a video. Each file is a packet. A scan reads the first."""

import re

from ..manifest.paths import FRAME_EXTENSIONS, looks_like_image
from ..storage import StoredFile, Unreadable, Version, file_in, names_in
from .info import NO_RATE, VideoInfo
from .packets import DROPPABLE, KEY, SHOWN, PacketTable, StreamFacts
from .stills import codec_of, decode_image, is_animated

MAX_IMAGE_BYTES = 2**30


def is_image(file: StoredFile) -> bool:
    """An animated PNG or GIF is a video."""
    codec = codec_of(file.read(0, 64)[0])
    if codec in ("mjpeg", "bmp", "ppm"):  # A stream of video can start as these do.
        return looks_like_image(file.name)
    if codec in ("png", "gif"):
        return not is_animated(read_image(file, "", 2**20))
    return bool(codec)


def was_misread(info: VideoInfo) -> bool:
    """Whether facts from release 0.3.0 or before may be wrong. It took these images for videos."""
    return info.codec == "apng" or (info.frames == 1 and info.codec in ("gif", "av1", "hevc"))


def scan_images(file: StoredFile, version: Version) -> PacketTable:
    """The table of an image or of a folder. Raises `Unreadable`."""
    names = frame_names(file) if version.is_folder else [""]
    try:
        data = read_image(file, names[0], 2**20)
        first, orientation = decode_image(data)
    except Unreadable as error:
        raise Unreadable(frame_fault(names[0], error)) from None
    codec, count, pixels = codec_of(data), len(names), first.format.name
    info = VideoInfo(
        frames=count,
        width=first.width,
        height=first.height,
        codec=codec,
        rate=NO_RATE,
        timing=0,
        orientation=orientation,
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
        pixel_format=pixels if codec == "mjpeg" and re.fullmatch("yuvj.*|gray", pixels) else "",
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


def frame_names(folder: StoredFile) -> list[str]:
    names = [name for name in names_in(folder) if looks_like_image(name) and name[0] != "."]
    if not names:
        raise Unreadable("is a folder with no images directly in it")
    names = [name for name in names if name.lower().endswith(FRAME_EXTENSIONS)] or names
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
