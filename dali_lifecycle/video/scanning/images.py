"""An image, or a folder of them, as a video. Each file is a packet, and a scan reads the first.

FFmpeg decodes JPEG, as it does in the core, and what Pillow would cut down to 8 bits. Pillow
decodes the rest.
"""

import functools
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TILEWIDTH, YCBCRSUBSAMPLING, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from ..manifest.paths import FRAME_EXTENSIONS, looks_like_image
from ..storage import StoredFile, Unreadable, Version, file_in, names_in
from .container import (
    EXACT_PICTURES,
    MAX_PIXELS,
    PAST_THE_LIMIT,
    holding_the_log,
    padded_packet,
    refuse_if_too_large,
)
from .info import FLIP_X, FLIP_Y, NO_RATE, TRANSPOSE, VideoInfo
from .packets import DROPPABLE, KEY, SHOWN, PacketTable, StreamFacts

MAX_IMAGE_BYTES = 2**30

_SIGNATURE = re.compile(
    rb"(?s)(?P<mjpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])|(?P<gif>GIF8)|(?P<ppm>P[1-6]\s)|(?P<jp2>....jP  )"
    rb"|(?P<avif>....ftyp(?:avif|mif1.{4,24}avif))|(?P<heic>....ftyp(?:hei[cx]|mif1))"
)
IMAGE_CODECS = tuple(_SIGNATURE.groupindex)
_PLUGINS: dict[str, type[ImageFile.ImageFile]] = {
    "mjpeg": JpegImageFile, "png": PngImageFile, "webp": WebPImageFile, "bmp": BmpImageFile,
    "tiff": TiffImageFile, "gif": GifImageFile, "ppm": PpmImageFile, "jp2": Jpeg2KImageFile,
    "avif": AvifImageFile,
}  # fmt: skip
_ALSO_STREAMS = {"mjpeg": ".jpg", "bmp": ".bmp", "ppm": ".ppm"}
"""A stream of video can start as these images do, so their extensions count."""
_UNKNOWN_KIND = re.compile("(?i)unknown|unsupported|not supported|not implemented|cannot handle")
_ARITHMETIC_JPEG = re.compile(rb"(?s)\xff[\xc9\xca]\0.\x08")
_DEEP_AV1 = re.compile(rb"(?s)av1C\x81.[\x40-\x7f]")
_YCBCR = 6
_ORIENTATION_TAG = ExifTags.Base.Orientation
_ORIENTATIONS = {
    2: FLIP_X, 3: FLIP_X | FLIP_Y, 4: FLIP_Y, 5: TRANSPOSE, 6: TRANSPOSE | FLIP_X,
    7: TRANSPOSE | FLIP_X | FLIP_Y, 8: TRANSPOSE | FLIP_Y,
}  # fmt: skip


def is_image(file: StoredFile) -> bool:
    """An animated PNG or GIF is a video."""
    codec = _codec_of(file.read(0, 64)[0])
    if codec in _ALSO_STREAMS:
        return looks_like_image(file.name)
    if codec in ("png", "gif"):
        data = read_image(file, "", 2**20)
        with _blaming_the_image():
            return not getattr(_PLUGINS[codec](io.BytesIO(data)), "is_animated", False)
    return bool(codec)


def extension_for(data: bytes) -> str:
    """For bytes with no name, where `is_image` needs one. A stream's pictures all start alike."""
    if (codec := _codec_of(data)) not in _ALSO_STREAMS:
        return ""
    # A thumbnail follows no picture's end, and "MPF" marks a photograph with further pictures.
    next_picture = b"\xff\xd9" * (codec == "mjpeg") + data[:11]
    is_stream = data.find(next_picture, 1) > 0 and b"MPF\0" not in data[: 2**17]
    return ".mjpeg" * (codec == "mjpeg") if is_stream else _ALSO_STREAMS[codec]


def scan_images(file: StoredFile, version: Version) -> PacketTable:
    """The table of an image or of a folder. Raises `Unreadable`."""
    names = frame_names(file) if version.is_folder else [""]
    try:
        data = read_image(file, names[0], 2**20)
        first, orientation = decode_image(data)
    except Unreadable as error:
        raise Unreadable(frame_fault(names[0], error)) from None
    codec, count, pixels = _codec_of(data), len(names), first.format.name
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
        status_ns=version.status_ns,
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


def _codec_of(data: bytes) -> str:
    """An image's format, or nothing. A file's extension is often wrong."""
    found = _SIGNATURE.match(data)
    return (found and found.lastgroup) or ""


def decode_image(data: bytes) -> tuple[av.VideoFrame, int]:
    """The picture as it is stored, and its orientation. Raises `Unreadable`."""
    if not (codec := _codec_of(data)):
        raise Unreadable("is not an image" if data else "is empty")
    with _blaming_the_image():
        if codec == "mjpeg":
            frame, orientation = _jpeg(data), jpeg_orientation(data)
        elif codec == "heic":
            frame, orientation = _heic(data), 0
        else:
            frame, orientation = _other(codec, data)
    refuse_if_too_large("is", frame.width, frame.height)
    return frame, orientation


def jpeg_orientation(data: bytes) -> int:
    """It is asked of each frame that the core gets, so Pillow sees only the segment of tags."""
    at = 2
    while b"\xff\xe0" <= data[at : at + 2] <= b"\xff\xfe":
        start, at = at + 4, at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if data.startswith(b"Exif\0\0", start):
            return _exif_orientation(data[start:at])
    return 0


@functools.lru_cache(16)
def _exif_orientation(tags: bytes) -> int:
    with suppress(Exception):  # Viewers show an image with broken tags as it is stored.
        exif = Image.Exif()
        exif.load(tags)
        return _ORIENTATIONS[exif[_ORIENTATION_TAG]]
    return 0


def _jpeg(data: bytes) -> av.VideoFrame:
    """FFmpeg tries first, because it finds damage that Pillow passes over."""
    try:
        frame = _with_ffmpeg("mjpeg", data)
        if len(frame.format.components) < 4:  # Four are CMYK, in one of several conventions.
            return frame
    except av.FFmpegError as error:
        refuse_if_too_large("is", *JpegImageFile(io.BytesIO(data)).size)
        if not (isinstance(error, av.error.PatchWelcomeError) or _ARITHMETIC_JPEG.search(data)):
            raise
    _load(image := JpegImageFile(io.BytesIO(data)))
    return _frame_of_image(image)


def _heic(data: bytes) -> av.VideoFrame:
    try:
        import pillow_heif
    except ImportError:
        raise Unreadable("is a HEIC image, which needs `pip install pillow-heif`") from None
    image = pillow_heif.open_heif(data, convert_hdr_to_8bit=False)
    refuse_if_too_large("is", *image.size)
    return _frame_of(np.asarray(image))


def _other(codec: str, data: bytes) -> tuple[av.VideoFrame, int]:
    image = _PLUGINS[codec](io.BytesIO(data))
    refuse_if_too_large("is", *image.size)
    if isinstance(image, WebPImageFile) and image.is_animated:
        raise Unreadable("is an animated WebP; convert it to a video")
    if isinstance(image, TiffImageFile) and image.info["compression"] == "raw":
        plain = image.mode != "RGB" and image.tag_v2.get(YCBCRSUBSAMPLING, (1, 1)) == (1, 1)
        if image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _YCBCR and not plain:
            raise Unreadable("is an uncompressed TIFF in YCbCr; convert it to PNG")
    if codec == "png":  # Decoding alone looks at no checksum of the pixels.
        PngImageFile(io.BytesIO(data)).verify()
    # Pillow turns a TIFF upright as it loads it, and a PNG's tags may follow its pixels.
    turned = image.getexif().get(_ORIENTATION_TAG, 1) if codec == "tiff" else 1
    if (frame := _deep_picture(image, data)) is None:
        _load(image)
        if turned != 1:
            image.getexif()[_ORIENTATION_TAG] = {6: 8, 8: 6}.get(turned, turned)
            ImageOps.exif_transpose(image, in_place=True)
        frame = _frame_of_image(image)
    with suppress(Exception):
        return frame, _ORIENTATIONS[image.getexif().get(_ORIENTATION_TAG, turned)]
    return frame, 0


@holding_the_log()
def _deep_picture(image: ImageFile.ImageFile, data: bytes) -> av.VideoFrame | None:
    """None unless the image has more bits than Pillow would keep."""
    if image.mode.startswith(("I", "F")):
        return None
    if isinstance(image, PngImageFile) and ";16" in str(image.tile[0].args):
        return _with_ffmpeg("png", data)
    if isinstance(image, TiffImageFile) and max(image.tag_v2.get(BITSPERSAMPLE, [1])) > 8:
        if TILEWIDTH in image.tag_v2 or image.mode == "CMYK":
            raise Unreadable("is a 16-bit colour TIFF in tiles or in CMYK; convert it to PNG")
        return _with_ffmpeg("tiff", data)
    if isinstance(image, PpmImageFile | Jpeg2KImageFile):  # Pillow does not tell their depth.
        with suppress(av.FFmpegError):
            frame = _with_ffmpeg(str(image.format).lower(), data)
            return frame if frame.format.components[0].bits > 8 else None
    if isinstance(image, AvifImageFile) and _DEEP_AV1.search(data):
        with av.open(io.BytesIO(data), "r", format="mov") as container:
            context = container.streams.video[0].codec_context
            if context.format and context.format.components[0].bits > 8:
                if (context.width, context.height) != image.size:
                    raise Unreadable("is an AVIF of over 8 bits in tiles; convert it to PNG")
                return next(container.decode(video=0))
    return None


@holding_the_log()
def _with_ffmpeg(codec: str, data: bytes) -> av.VideoFrame:
    """With a new decoder, set up as in core/ffmpeg.h."""
    context = av.CodecContext.create(codec, "r")
    assert isinstance(context, av.VideoCodecContext)
    context.thread_count = 1
    # With "explode", FFmpeg would refuse a TIFF for any tag that it does not know.
    checks = "0" if codec == "tiff" else "explode"
    context.options = {**EXACT_PICTURES, "err_detect": checks, "max_pixels": str(2 * MAX_PIXELS)}
    frames = context.decode(padded_packet(data))
    if not frames or frames[0].is_corrupt:
        raise Unreadable("is damaged or cut off")
    return frames[0]


def _frame_of_image(image: Image.Image) -> av.VideoFrame:
    if image.mode in ("P", "PA") or image.format == "GIF":
        palette = np.full((256, 4), 255, np.uint8)  # Alpha, red, green and blue.
        colours = image.getpalette() or np.arange(256).repeat(3)
        palette[:, 1:] = np.pad(colours, (0, 768 - len(colours))).reshape(256, 3)
        planes: Any = np.asarray(image.getchannel(0)), palette
        return av.VideoFrame.from_ndarray(planes, "pal8")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or not 0 <= values.min() <= values.max() < 2**16:
            kind = "floats" if image.mode == "F" else "numbers outside 0 to 65535"
            raise Unreadable(f"is a {image.format} of {kind}; convert it to 16-bit whole numbers")
        return _frame_of(values.astype(np.uint16))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return _frame_of(np.asarray(image if image.mode == mode else image.convert(mode)))


def _load(image: ImageFile.ImageFile) -> None:
    """Many scripts set `LOAD_TRUNCATED_IMAGES`, with which Pillow would fill in what is missing."""

    def read(size: int) -> bytes:
        if image.fp and (block := image.fp.read(size)):
            return block
        raise EOFError("the data ends early")

    if not hasattr(image, "load_read"):
        vars(image)["load_read"] = read
    try:
        image.load()
    finally:
        vars(image).pop("load_read", None)


def _frame_of(values: NDArray[Any]) -> av.VideoFrame:
    """From rows of grey or RGB values, which may have alpha."""
    values, deep = np.atleast_3d(values), values.itemsize > 1
    if values.shape[2] < 3:
        return av.VideoFrame.from_ndarray(values[..., 0], "gray16le" if deep else "gray")
    return av.VideoFrame.from_ndarray(values[..., :3], "rgb48le" if deep else "rgb24")


@contextmanager
def _blaming_the_image() -> Iterator[None]:
    """Pillow raises errors of many types, and only their words tell a rare kind from damage."""
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"is {PAST_THE_LIMIT}") from None
    except Exception as error:
        if isinstance(error.__cause__, KeyError) or _UNKNOWN_KIND.search(str(error)):
            cause = f"is a kind of image that cannot be decoded ({error}); convert it to PNG"
            raise Unreadable(cause) from None
        raise Unreadable("is damaged or cut off") from None
