"""The text of a file, and its lines."""

import logging
import os
import re

import numpy as np
from charset_normalizer import from_bytes

from ..storage import Changed, Storage, StoredFile, Unreadable
from ..storage.archives import starts_like_archive
from .messages import list_error, printable
from .row import MAX_ROWS, too_many_rows

log = logging.getLogger("dali_lifecycle")

MAX_BYTES = 4 * 2**30
MAX_LINE = 65536
_CHUNK_BYTES = 2**23
# Given every encoding to choose from, the library guesses wrong on short lists.
_ENCODINGS = "utf_8 utf_16 utf_16_le utf_16_be utf_32 utf_32_le utf_32_be cp1252".split()
_RULE_OR_FENCE = re.compile(r"[\s|:+]*[-=]{3}[-=\s|:+]*|\s*```\w*\s*")


def read_text(path: str, encoding: str | None, storage: Storage | None = None) -> str:
    """The file's text. Line ends stay as they are, since a CSV cell may hold them."""
    name = os.path.basename(path)
    try:
        text = _decode(name, _bytes_of(name, table_file(path, storage or Storage())), encoding)
    except Unreadable as error:
        raise list_error(f'"{path}" cannot be read: it {error}.') from None
    # Joined files have a byte order mark in the middle, and DOS ends a file with Ctrl-Z.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def table_file(path: str, storage: Storage) -> StoredFile:
    """In an archive, it may no longer lie where an index has it."""
    file = storage.locate(path)
    try:
        if storage.split(path)[1]:
            file.read(0, 1)
    except Changed:
        return storage.locate_anew(path)
    return file


def _bytes_of(name: str, file: StoredFile) -> bytes:
    """Count the rows before decoding, which takes far longer. Blank and indented lines are none."""
    if (size := file.version().size) > MAX_BYTES:
        raise list_error(f"{name} is larger than the limit of 4 GiB for a list. Split it.")
    count, chunks = 0, list[bytes]()
    for start in range(0, size, _CHUNK_BYTES):
        last = chunks[-1][-1:] if chunks else b"\n"
        chunks.append(file.read(start, min(size, start + _CHUNK_BYTES))[0])
        if not start and starts_like_archive(chunks[0]):
            raise list_error(
                f"{name} is not a text file, but compressed or an archive. End the name of an "
                "archive in .tar or .zip, unpack a compressed list, and save a spreadsheet as CSV."
            )
        data = np.frombuffer(last + chunks[-1], np.uint8)
        count += int(np.count_nonzero((data[:-1] == ord("\n")) & (data[1:] > ord(" "))))
        if count > MAX_ROWS:
            raise too_many_rows(name)
    return b"".join(chunks)


def _decode(name: str, data: bytes, encoding: str | None) -> str:
    if encoding is not None:
        try:
            return data.decode(encoding)
        except UnicodeError as error:
            raise list_error(
                f"{name} is not valid {encoding}: {error}. Pass the encoding= that it was saved in."
            ) from None
    # Lists are less tidy than the prose that the library expects, hence the lenient threshold.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=2, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        raise list_error(
            f"{name} is not a text file in Unicode or Windows-1252. If it is text, pass encoding=, "
            'such as "shift_jis", "gbk" or "cp1251". Save a spreadsheet as CSV, and pass one video '
            "as a sequence: [path]."
        )
    if match.encoding != "utf_8" and not match.bom:
        message = "%s is not UTF-8, and was read as %s. If its names look wrong, pass encoding=."
        log.warning(message, printable(name), match.encoding)
    return str(match)


def split_lines(name: str, text: str) -> list[str]:
    """The lines of an untidy text, however they end."""
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n")
    text = text.replace("\r", "\n")
    if text.count("\n") > MAX_ROWS:
        raise too_many_rows(name)
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE:
            raise list_error(f"{name} line {number} is longer than {MAX_LINE} characters.")
    return lines


def is_blank(line: str) -> bool:
    """Whether a line is empty, or a spreadsheet's row of empty cells."""
    return not line.replace('""', "").strip(" \t\r,;|\xa0")


def is_filler(line: str) -> bool:
    """Whether a line of a list is blank, or a rule or fence such as Markdown has."""
    return is_blank(line) or bool(_RULE_OR_FENCE.fullmatch(line))


def starts_with_hash(line: str) -> bool:
    """Whether a line could be a comment. A spreadsheet may have put one in quotes."""
    return line.lstrip().startswith(("#", '"#'))
