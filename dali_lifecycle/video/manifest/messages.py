"""Messages that quote users' text."""

import inspect
import os
import warnings
from collections.abc import Iterable
from itertools import islice

from ...errors import LifecycleWarning, ListError, shortened, without_secrets

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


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


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the doubt arose."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), LifecycleWarning, stacklevel=level)
