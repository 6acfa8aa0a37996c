"""One entry of a collection, before its video is opened."""

import math
import os
import re
import unicodedata
from typing import Any, NamedTuple

from ...errors import ListError
from .messages import list_error

MAX_ROWS = 20_000_000

EXTENSIONS = tuple(
    f".{extension}"
    for extension in (
        "mp4 m4v mov qt mkv webm avi divx mpg mpeg m2v vob ts m2ts mts flv f4v wmv asf ogv 3gp 3g2 "
        "mxf rm rmvb dv y4m ivf h264 h265 hevc 264 265"
    ).split()
)


class Row(NamedTuple):
    path: str
    labels: tuple[str, ...] = ()
    """As written. There is at most one without `multi_label`."""
    segment: tuple[float, float] | None = None
    where: str = ""
    """The place in a list, for messages."""
    named: bool = False
    """The labels are names even if they read as numbers."""


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) is not None


def looks_like_video(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def is_file(root: str, cell: str) -> bool:
    return bool(cell) and os.path.isfile(resolve(root, cell))


def likeness(root: str, cell: str) -> int:
    """How sure it is that a cell is a video's path: 1 for its extension, 2 more if it exists."""
    return looks_like_video(cell) + 2 * is_file(root, cell)


def plain_name(name: str) -> str:
    """One spelling for names that look the same, so that they are one class."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def as_number(value: Any) -> float | None:
    if isinstance(value, str) and "," in value:
        # A decimal comma. With three digits after it, it could as well mark thousands.
        value = re.sub(r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2", value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and "_" not in str(value) else None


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


def too_many_rows(what: str) -> ListError:
    return list_error(f"{what} has more than the limit of {MAX_ROWS:,} rows. Split it.")
