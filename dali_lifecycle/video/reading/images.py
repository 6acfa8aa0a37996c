"""The frames of a video that is made of image files."""

from functools import partial

import av

from ..scanning.images import decode_image, jpeg_orientation, read_image
from ..scanning.packets import PacketTable
from ..storage import Changed, StoredFile, Unreadable, in_parallel, is_url


def read_images(
    file: StoredFile, table: PacketTable, frames: list[int], most_bytes: int
) -> list[bytes] | None:
    """These frames' files.

    None if they would be too large, or if a file is at fault. `read_picture` then tells which.
    """
    likely_size = table.sizes[0]
    if len(frames) * likely_size > most_bytes:
        return None
    names = [table.facts.images[frame] for frame in frames]
    read = partial(read_image, file, likely_size=likely_size)
    try:
        images = in_parallel(read, names) if is_url(file.name) else list(map(read, names))
    except Changed:
        raise
    except Unreadable:
        return None
    return images if set(map(jpeg_orientation, images)) == {table.info.orientation} else None


def read_picture(file: StoredFile, table: PacketTable, frame: int) -> av.VideoFrame:
    """Raises an `Unreadable` that speaks of the frame's own file, or `Changed`."""
    info, data = table.info, read_image(file, table.facts.images[frame], table.sizes[0])
    picture, orientation = decode_image(data)
    if (picture.width, picture.height, orientation) != (info.width, info.height, info.orientation):
        if frame == 0:
            raise Changed("has changed since it was indexed")
        # A folder keeps its version when its files are overwritten, as by a resize in place.
        read_picture(file, table, 0)
    if orientation != info.orientation:
        raise Unreadable("has another orientation in its EXIF tag than the first frame")
    return picture
