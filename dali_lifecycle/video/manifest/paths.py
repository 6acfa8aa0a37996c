"""Recognising the paths of videos, and making them absolute."""

import os
import re
import unicodedata
from typing import Any

EXTENSIONS = tuple(
    f".{extension}"
    for extension in (
        "mp4 m4v mov qt mkv webm avi divx mpg mpeg m2v vob ts m2ts mts flv f4v wmv asf ogv 3gp 3g2 "
        "mxf rm rmvb dv y4m ivf h264 h265 hevc 264 265"
    ).split()
)


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) is not None


def looks_like_video(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def is_file(root: str, cell: str) -> bool:
    return bool(cell) and os.path.isfile(resolve(root, cell))


def video_score(root: str, cell: str) -> int:
    """How sure it is that a cell is a video's path: 1 for its extension, 2 more if it exists."""
    return looks_like_video(cell) + 2 * is_file(root, cell)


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
