"""One entry of a collection, before its video is opened."""

import math
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import ListError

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
    label: str | None = None
    segment: tuple[float, float] | None = None
    where: str = ""
    """The place in a list, for messages."""
    named: bool = False
    """The label is a name even if it reads as a number."""

    @classmethod
    def of(
        cls, where: str, root: str, path: str, label: str | None, bounds: Sequence[Any], unit: Any
    ) -> "Row":
        """Check a list's cells. `unit` is the `segments` argument."""
        if not path:
            raise ListError(f"{where}: the path is empty. Fill it in, or remove the row.")
        label = plain_name(label or "") or None
        if not any(bound not in ("", None) for bound in bounds):
            return cls(resolve(root, path), label, None, where)
        if unit is None:
            raise ListError(
                f"{where}: the row ends in {bounds[0]} and {bounds[1]}, which could be more labels "
                'or a start and an end. For the latter, pass segments="frames" or "seconds".'
            )
        start, end = as_number(bounds[0]), as_number(bounds[1])
        if start is None or end is None or (unit == "frames" and (start % 1 or end % 1)):
            raise ListError(
                f'{where}: "{bounds[0]}" and "{bounds[1]}" are not a start and an end in {unit}.'
            )
        if 0 < end <= start:
            raise ListError(f"{where}: the end, {end:g}, must come after the start, {start:g}.")
        return cls(resolve(root, path), label, (start, end), where)


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) is not None


def looks_like_video(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def plain_name(name: str) -> str:
    """One spelling for names that look the same, so that they are one class."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def as_number(value: Any) -> float | None:
    if isinstance(value, str) and "," in value:
        # A decimal comma. With three digits after it, it could as well mark thousands.
        value = re.sub(r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2", value)
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) and "_" not in str(value) else None


def resolve(root: str, path: str) -> str:
    """An absolute path. URLs stay as they are, to be refused with the other unreadable files."""
    if is_url(path):
        return path
    full = os.path.join(root, os.path.expanduser(path))
    if "\\" in path and not os.path.lexists(full):
        full = os.path.join(root, path.replace("\\", "/"))
    if not full.isascii() and not os.path.lexists(full):
        # macOS and Windows spell accented letters differently.
        spellings = (unicodedata.normalize(form, full) for form in ("NFC", "NFD"))
        full = next(filter(os.path.lexists, spellings), full)
    # Dropping "link/.." would change the meaning.
    return full if ".." in full else os.path.normpath(full)


def too_many_rows(what: str) -> ListError:
    return ListError(f"{what} has more than the limit of {MAX_ROWS:,} rows. Split it.")
