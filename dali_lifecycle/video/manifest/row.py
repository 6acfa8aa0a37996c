"""One entry of a collection, before its video is opened."""

from typing import NamedTuple

from ...errors import ListError
from .messages import list_error

MAX_ROWS = 20_000_000


class Row(NamedTuple):
    path: str
    labels: tuple[str, ...] = ()
    """As written. There is at most one without `multi_label`."""
    segment: tuple[float, float] | None = None
    where: str = ""
    """The place in a list, for messages."""
    named: bool = False
    """The labels are names even if they read as numbers."""


def too_many_rows(what: str) -> ListError:
    return list_error(f"{what} has more than the limit of {MAX_ROWS:,} rows. Split it.")
