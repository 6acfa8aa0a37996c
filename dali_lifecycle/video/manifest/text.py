"""The lines of a text file, however it was saved."""

import codecs
import os
import re

from ...errors import ListError
from .row import MAX_ROWS, too_many_rows

MAX_BYTES = 4 * 2**30
MAX_LINE = 65536


def read_lines(path: str) -> list[tuple[int, str]]:
    """Each line with its number, less blank lines and comments."""
    name = os.path.basename(path)
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise ListError(f"{name} is larger than the limit of 4 GiB for a list. Split it.")
        with open(path, "rb") as file:
            # A file of another kind is refused before all of it is read.
            encoding = _encoding(name, file.read(4096))
            file.seek(0)
            data = file.read()
    except OSError as error:
        raise ListError(f'"{path}" cannot be read: {error.strerror}.') from None
    if data.count(b"\n") > MAX_ROWS:
        raise too_many_rows(name)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise ListError(f"{name} is not valid {encoding}. Save it as UTF-8.") from None
        text = data.decode("cp1252", errors="replace")
    lines = []
    for number, line in enumerate(re.split(r"\r*\n|\r", text), start=1):
        if len(line) > MAX_LINE:
            raise ListError(f"{name} line {number} is longer than {MAX_LINE} characters.")
        line = line.replace("\ufeff", "").rstrip("\x1a")
        if line.replace('""', "").strip(" \t,;|\xa0") and not line.lstrip().startswith(("#", '"#')):
            lines.append((number, line))
    return lines


def _encoding(name: str, head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" not in head:
        return "utf-8-sig"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    raise ListError(
        f"{name} is not a text file. Save the list as CSV, or pass one video as a sequence: [path]."
    )
