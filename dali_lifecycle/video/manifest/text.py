"""From a file's bytes to rows of cells. Lists and class files find their header here."""

import csv
import math
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile, zip_longest
from typing import NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from ..._core.warn import log
from ...errors import ListError
from ..storage import Changed, Storage, StoredFile, Unreadable
from ..storage.archives import starts_like_archive
from .cells import as_number
from .columns import SAMPLE_ROWS
from .messages import list_error, printable
from .paths import looks_like_video
from .row import MAX_ROWS, too_many_rows

MAX_BYTES = 4 * 2**30
MAX_LINE = 65536
_CHUNK_BYTES = 2**23

Cells = list[str]
Line = tuple[int, Cells]
"""The number of a row's first line, and its cells."""
Splitter = Callable[[str], Cells]
"""Cuts a line at spaces. Which of them separate cells depends on the kind of file."""

_SAMPLE_CHARACTERS = 2**19
_DECLARED = re.compile(r'"?sep=(.)"?[\t,;]*(?=[\r\n])', re.IGNORECASE)
_PADDED_QUOTE = re.compile(r'"(?:(?<= ")(?:"")*(?!")|(?<!"")(?:"")* )')
"""A space beside a quote that is not one of a doubled pair."""
_LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r|\Z)")


def read_text(path: str, encoding: str | None, storage: Storage | None = None) -> str:
    """The file's text. Line ends stay as they are, since a CSV cell may hold them."""
    name = os.path.basename(path)
    try:
        data = _bytes_of(name, table_file(path, storage or Storage()))
        text = data.decode(encoding) if encoding else _decode(name, data)
    except UnicodeError as error:
        raise list_error(
            f"{name} is not valid {encoding}: {error}. Pass the encoding= that it was saved in."
        ) from None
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


def _decode(name: str, data: bytes) -> str:
    """As the byte order mark says, or else as UTF-8 if it is valid, or else as Windows-1252."""
    # The library rates a sample by how much it looks like prose, which a list does not. With one
    # byte to rate and no limit to its rating, it only asks which encodings fit the whole file.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match)[:MAX_LINE]:
        raise list_error(
            f"{name} is not a text file in UTF-8, UTF-16 or Windows-1252. If it is text, pass "
            'encoding=, such as "shift_jis" or "utf-16-le". Save a spreadsheet as CSV, and pass '
            "one video as a sequence: [path]."
        )
    if match.encoding == "cp1252":
        message = "%s was read as Windows-1252. If its names look wrong, pass encoding=."
        log.warning(message, printable(name))
    return str(match)


def split_lines(name: str, text: str) -> Iterator[str]:
    """The lines of a text, however they end, without the spaces around them."""
    for number, match in enumerate(_LINE.finditer(text), start=1):
        if len(line := match[0].strip()) > MAX_LINE:
            raise list_error(f"{name} line {number} is longer than {MAX_LINE} characters.")
        if number > MAX_ROWS + 1:
            raise too_many_rows(name)
        yield line


class Layout(NamedTuple):
    text: str
    separator: str | Splitter
    titles: list[Line]
    """What stands above the header, or above the first row if there is none."""
    header: Line | None
    sample: list[Line]
    """The first rows, without comments."""
    width: int

    def rows(self, name: str) -> Iterator[Line]:
        """All that is below the titles and the header, comments included."""
        above = [self.header] if self.header else self.titles
        last = above[-1][0] if above else 0
        return (row for row in split_rows(name, self.text, self.separator) if row[0] > last)


def find_layout(
    text: str,
    splitters: Sequence[Splitter],
    row_score: Callable[[Cells], float],
    header_score: Callable[[Cells, bool], int],
) -> Layout:
    """Try each separator on the first lines, and take the one under which they make most sense.

    Args:
        row_score: How much the cells look like data: 0 for not at all, 1 or more for clearly.
        header_score: How many of the cells are expected headings, or 0 if they are no header. It
            is also told whether they were cut at spaces.
    """
    separators: list[str | Splitter] = [*splitters, *"\t,;|"]
    if declared := _DECLARED.match(text):
        separators, text = [declared[1]], text[declared.end() :]
    tried = (_try_separator(text, each, row_score, header_score) for each in separators)
    return max(tried, key=lambda pair: pair[0])[1]


def _try_separator(
    text: str,
    separator: str | Splitter,
    row_score: Callable[[Cells], float],
    header_score: Callable[[Cells, bool], int],
) -> tuple[tuple[float, ...], Layout]:
    """How well the separator fits, as a key for sorting, and the layout that it gives."""
    spaced = callable(separator)
    lines: list[Line] = []
    with suppress(ListError):  # If this separator wins, reading all rows reports the fault.
        lines += islice(split_rows("", text[:_SAMPLE_CHARACTERS], separator, strict=False), 1000)
    shown = (line for line in lines if not is_comment(line[1]) or row_score(line[1]))
    sample = list(islice(shown, SAMPLE_ROWS))
    scores = [row_score(cells) for _, cells in sample]
    first = next((index for index, score in enumerate(scores) if score), None)

    # The header is the line above the data that has the most expected headings.
    end = sample[-1][0] + 1 if len(sample) == SAMPLE_ROWS else len(text) + 1
    if first is not None:
        end = sample[first][0] + (scores[first] < 1)
    known, header = 0.0, None
    for number, cells in takewhile(lambda line: line[0] < end, lines):
        weight = 1.0
        if is_comment(cells):  # NumPy writes a header as one. A remark seldom fits the rows.
            weight, cells = 0.9, cells[1:] if spaced and cells[0] == "#" else cells
            if not cells or (first is not None and len(cells) != len(sample[first][1])):
                continue
        if (score := weight * header_score(cells, spaced)) > known:
            known, header = score, (number, cells)
    if not known and first and not spaced and _heads(sample[first - 1][1], sample[first][1]):
        header = sample[first - 1]

    top = header[0] if header else sample[first][0] if first else 0
    titles = [line for line in sample if line[0] < top]
    rows = [line for line in sample if line[0] >= top + bool(header)]
    widths = Counter(len(cells) for _, cells in rows)
    width = len(header[1]) if header else max(widths, key=lambda n: (widths[n], n), default=1)
    regular = widths[width] + bool(header) if header or width > 1 else 0
    # A row counts for each line that it spans, or cutting a caption apart would fit better.
    spans = (len(re.split("[\r\n]", "".join(cells))) for _, cells in sample)
    fit = sum(map(operator.mul, scores, spans)), known, 0 if spaced else regular, regular
    return fit, Layout(text, separator, titles, header, rows, width)


def _heads(cells: Cells, row: Cells) -> bool:
    """Whether unknown words are the header of the `row` below them, and not a title."""
    if len(cells) < 2 or any(as_number(cell) is not None for cell in cells):
        return False
    if cells[1].startswith(" ") and not "".join(row[1:]).startswith(" "):  # A comma in a sentence.
        return False
    # pandas gives its row numbers no heading.
    pairs = zip_longest(cells, row, fillvalue="")
    return all([heading.strip() for heading, cell in pairs if cell.strip()][1:])


def is_comment(cells: Cells) -> bool:
    return cells[0].lstrip().startswith("#")


def split_rows(
    name: str, text: str, separator: str | Splitter, strict: bool = True
) -> Iterator[Line]:
    """The rows that are not empty."""
    if callable(separator):
        lines = enumerate(split_lines(name, text), start=1)
        yield from ((number, separator(line)) for number, line in lines if line.strip(",;"))
        return
    if _PADDED_QUOTE.search(text):  # The csv module takes no padding around a cell's quotes.
        edge = rf"[{re.escape(separator)}\r\n]"
        text = re.sub(rf'({edge}) *("[^"]*(?:""[^"]*)*") *(?={edge}|\Z)', r"\1\2", f"\n{text}")[1:]

    def without_remarks() -> Iterator[str]:
        for count, match in enumerate(_LINE.finditer(text), start=1):
            # Only a row's first line can be a comment. Its quotes must not reach into the next.
            yield "" if count == number and _is_remark(match[0], separator) else match[0]

    reader = csv.reader(without_remarks(), delimiter=separator, strict=strict)
    number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise list_error(
            f"{name} line {number} is not valid CSV ({error}), as when a quote is not closed. Put "
            "quotes around the whole cell, and double those inside it."
        ) from None


def _is_remark(line: str, separator: str) -> bool:
    """Whether it starts with #, names no video, and has quotes that no row could have."""
    if '"' in line and is_comment([line]):
        try:
            next(csv.reader([line], delimiter=separator, strict=True))
        except csv.Error:
            return not any(map(looks_like_video, line.split(separator)))
    return False
