"""From the lines of a text list to their cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ..cells import as_number, unquote
from ..layout import Numbered
from ..messages import list_error
from ..paths import EXTENSIONS, is_file
from ..text import is_filler, starts_with_hash

WORDS = ""
"""In place of a separator: `path [label] [start end]`, with spaces in the path and the label."""

_PATH_FIRST = re.compile(
    rf"""\s*(?:"([^"]+)"|'([^']+)'|(.*(?:{"|".join(map(re.escape, EXTENSIONS))})))(?:\s+(.*))?""",
    re.IGNORECASE,
)
_QUOTED_WORDS = re.compile(r'"[^"]*"(\s+"[^"]*")+')
_ALL_IN_QUOTES = re.compile(r'"(?:[^"]|"")*"')


class Splitter(NamedTuple):
    separator: str
    root: str

    def cells(self, line: str, more: Iterable[str] = ()) -> list[str]:
        """The line's cells. While a quote is open, further lines are taken from `more`."""
        if self.separator == WORDS:
            return _split_words(self.root, line)
        if self.separator == " ":
            line = line.strip()
        if '"' not in line:
            return self._cut(line)
        try:
            return self._read([line], strict=True)
        except csv.Error:
            cells = self._read(chain([line + "\n"], more), strict=False)
        written = self._cut(line)
        if len(written) != len(cells) or any("\n" in cell for cell in cells):
            return cells
        # In `"Stop" she said`, the quotes are part of the text.
        return [
            raw if raw.count('"') > 1 and not _ALL_IN_QUOTES.fullmatch(raw) else cell
            for raw, cell in zip(written, cells, strict=True)
        ]

    def _cut(self, line: str) -> list[str]:
        if self.separator == " ":
            return line.split() or [""]
        return [cell.strip() for cell in line.split(self.separator)]

    def _read(self, lines: Iterable[str], strict: bool) -> list[str]:
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)
        return [cell.strip() for cell in next(reader)]


def split_rows(
    name: str,
    lines: Sequence[str],
    splitter: Splitter,
    *,
    after: int = 0,
    names_video: Callable[[list[str]], bool],
    is_no_comment: Callable[[list[str]], bool],
) -> Iterator[Numbered]:
    """The rows below line `after`, each with its line's number. Blanks and comments are left out.

    Args:
        names_video: Whether cells are a video's row, which an open quote must not swallow.
        is_no_comment: Whether cells are a row although their line starts with #.
    """
    read = after

    def is_another_row(line: str) -> bool:
        # A path that comes after the closing quote belongs to the row that opened it.
        return names_video(splitter.cells(line.partition('"')[0]))

    def continuation() -> Iterator[str]:
        nonlocal read
        start = read
        while read < len(lines) and not is_another_row(lines[read]):
            read += 1
            yield lines[read - 1] + "\n"
        raise list_error(f"{name} line {start}: a quote is not closed. Close or remove it.")

    while read < len(lines):
        line, number = lines[read], read + 1
        read = number
        if is_filler(line):
            continue
        try:
            if not starts_with_hash(line):
                yield number, splitter.cells(line, continuation())
            elif line.lstrip().startswith('"') and line.count('"') % 2:
                # Only the next lines can tell what this quoted cell belongs to.
                if is_no_comment(cells := splitter.cells(line, continuation())):
                    yield number, cells
            elif is_no_comment(splitter.cells(line)):
                yield number, splitter.cells(line, continuation())
        except csv.Error as error:
            raise list_error(f"{name} line {number} cannot be read: {error}.") from None


def _split_words(root: str, line: str) -> list[str]:
    line = line.strip()
    if match := _PATH_FIRST.fullmatch(line):
        path, rest = match[1] or match[2] or match[3], match[4] or ""
    else:
        # An unusual extension, or none: the path is the longest start of the line that exists.
        ends = [len(line), *reversed([gap.start() for gap in re.finditer(r"\s+", line)])][:16]
        end = next((end for end in ends if is_file(root, line[:end])), None)
        if end is None:
            return line.split() or [""]
        path, rest = line[:end], line[end:].strip()
    if _QUOTED_WORDS.fullmatch(rest):
        return [path, *re.findall(r'"([^"]*)"', rest)]
    words = rest.split()
    if all(as_number(word) is not None for word in words):
        return [path, *words]
    if len(words) > 2 and all(as_number(word) is not None for word in words[-2:]):
        return [path, _without_quotes(rest.rsplit(maxsplit=2)[0]), *words[-2:]]
    return [path, _without_quotes(rest)]


def _without_quotes(text: str) -> str:
    return text[1:-1] if _ALL_IN_QUOTES.fullmatch(text) else unquote(text)
