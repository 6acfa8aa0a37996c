"""Messages that quote users' text."""

from collections.abc import Iterable
from itertools import islice

from ...errors import ListError, shortened, without_secrets


def printable(text: object) -> str:
    """The text as one short line, without control characters that could steer a terminal."""
    chars = (char if char.isprintable() else repr(char)[1:-1] for char in shortened(str(text)))
    return shortened("".join(chars))


def quoted(cell: object) -> str:
    """A cell in quotes, cut short if it is long."""
    text = without_secrets(str(cell))  # Before the cut, after which a login may not look like one.
    return f'"{printable(text[:120])}{"..." * (len(text) > 120)}"'


def listed(cells: Iterable[object], most: int = 20) -> str:
    """The first few cells, each in quotes."""
    shown = [quoted(cell) for cell in islice(cells, most + 1)]
    return ", ".join(shown[:most]) + ", ..." * (len(shown) > most)


def list_error(message: str) -> ListError:
    return ListError(printable(message))
