"""The sound, the images and the shards among the samples, and how they were made."""

import io
import tarfile

import av
import numpy as np
from PIL import Image

from . import pictures
from .samples import MEDIA_FOLDER, VIDEO_FOLDER

SHOWN = "steady.mp4"
"""The video whose frames the images and the file with sound show."""
SOUND, FRAMES, DEPTH, MASK, SHARDS, INDEX = (
    str(MEDIA_FOLDER / name)
    for name in ("sound.mp4", "frames", "depth.png", "mask.png", "{0..1}.tar", "shards.index")
)
STILLS = ["still.jpg", "still.png", "still.webp", "turned.jpg"]
RATE = 8000
FULL_SCALE_MS = 2000
"""The left channel rises evenly, and would reach 1 at this time. The right one is half of it."""


def rows(*paths):
    return [{"path": str(MEDIA_FOLDER / path), "shows": SHOWN} for path in paths]


def read_sound(sound):
    """The shape, and the milliseconds that each channel's level tells near its start and end."""
    levels = (FULL_SCALE_MS * sound[..., [100, -100]].double()).round(decimals=1)
    return [f"{sound.dtype} {list(sound.shape)}", *levels.flatten(1).tolist()]


def write():
    (MEDIA_FOLDER / "frames").mkdir(parents=True)
    _write_sound()
    _write_images()
    for number in range(2):
        _write_shard(number)


def _write_sound():
    left = np.arange(RATE * 3 // 2) * (2**15 * 1000 / FULL_SCALE_MS / RATE)
    both = np.stack([left, left / 2], 1).round().astype(np.int16).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(both, "s16", "stereo")
    frame.rate, frame.pts = RATE, 0
    with av.open(str(VIDEO_FOLDER / SHOWN)) as silent, av.open(SOUND, "w") as file:
        video = file.add_stream_from_template(silent.streams.video[0])
        sound = file.add_stream("flac", RATE, layout="stereo")
        for packet in silent.demux():
            if packet.size:
                packet.stream = video
                file.mux(packet)
        file.mux([*sound.encode(frame), *sound.encode()])


def _write_images():
    def image(number):
        return Image.fromarray(np.rint(pictures.draw(SHOWN, number)).astype(np.uint8))

    for number, name in enumerate(STILLS[:3]):
        image(number).save(MEDIA_FOLDER / name, quality=90)
    exif = Image.Exif()
    exif[0x0112] = 6  # Viewers turn it clockwise.
    image(3).rotate(90, expand=True).save(MEDIA_FOLDER / STILLS[3], quality=90, exif=exif)
    for number in (1, 2, 10):
        image(number).save(f"{FRAMES}/{number}.jpg", quality=90)
    values = np.arange(24).reshape(4, 6)
    Image.fromarray((2801 * values).astype(np.uint16)).save(DEPTH)
    Image.fromarray((11 * values).astype(np.uint8)).save(MASK)


def _write_shard(number):
    """Its keys are not in sorted order. Each text names the video that its sample shows."""
    with tarfile.open(MEDIA_FOLDER / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for label, (key, name) in enumerate({"b": "short.mp4", "a": "rotated.mp4"}.items()):
            video = (VIDEO_FOLDER / name).read_bytes()
            members = {"mp4": video, "cls": b"%d" % (2 * number + label), "txt": name.encode()}
            for ending, data in members.items():
                member = tarfile.TarInfo(f"{number}{key}.{ending}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
