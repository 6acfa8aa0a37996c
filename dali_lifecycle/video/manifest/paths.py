"""Recognising the paths of videos, and making them absolute."""

import os
import re
import unicodedata
from contextlib import suppress
from typing import Any

from ..storage import LocalFile, Unreadable, names_in

EXTENSIONS = tuple(
    f".{extension}"
    for extension in (
        "mp4 m4v mov qt mkv webm avi divx mpg mpeg m2v vob ts m2ts mts flv f4v wmv asf ogv 3gp 3g2 "
        "mxf rm rmvb dv y4m ivf h264 h265 hevc 264 265"
    ).split()
)
IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) is not None


def looks_like_video(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def looks_like_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def is_file(root: str, cell: str) -> bool:
    return bool(cell) and os.path.isfile(resolve(root, cell))


def video_score(root: str, cell: str) -> float:
    """How sure it is that a cell is a video's path: 1 for its extension, 2 more if it exists.

    A folder of images has less than either, because labels and headings can name folders too.
    """
    return looks_like_video(cell) + 2 * is_file(root, cell) or holds_images(root, cell) / 2


def holds_images(root: str, cell: str) -> bool:
    with suppress(Unreadable, ValueError):
        folder = LocalFile(resolve(root, cell))
        return bool(cell) and any(map(looks_like_image, names_in(folder)))
    return False


def resolve(root: str, path: str) -> str:
    """An absolute path. URLs stay as they are, to be refused with the other unreadable files."""
    if is_url(path):
        return path
    full = os.path.join(root, path if "\0" in path else os.path.expanduser(path))
    if "\\" in path and not os.path.lexists(full):
        full = os.path.join(root, path.replace("\\", "/"))
    if not full.isascii() and not os.path.lexists(full):
        # macOS and Windows spell accented letters differently.
        spellings = (unicodedata.normalize(form, full) for form in ("NFC", "NFD"))
        full = next(filter(os.path.lexists, spellings), full)
    # Dropping "link/.." would change the meaning.
    return full if ".." in full else os.path.normpath(full)
