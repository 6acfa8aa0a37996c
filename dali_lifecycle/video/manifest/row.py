"""One entry of a collection, before its video is opened."""

import functools
import marshal
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

from ...errors import ListError
from .messages import list_error

MAX_ROWS = 20_000_000
_PLACES_A_GROUP = 1024


class Row(NamedTuple):
    path: str
    labels: tuple[str, ...] = ()
    """As written. There is at most one without `multi_label`."""
    segment: tuple[float, float] | None = None
    where: str = ""
    """The place in a list, for messages."""
    named: bool = False
    """The labels are names even if they read as numbers."""


class Rows(Sequence[Row]):
    """Rows kept as columns, since an object for each of millions would take too much memory."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.labels: list[tuple[str, ...]] = []
        self.segments: list[tuple[float, float] | None] = []
        self._named = bytearray()
        self._packed_places: list[bytes] = []
        self._places: list[str] = []
        """Those that are not packed yet."""

    def add(
        self,
        path: str,
        labels: tuple[str, ...],
        segment: tuple[float, float] | None,
        where: str,
        named: bool = False,
    ) -> None:
        self.paths.append(path)
        self.labels.append(labels)
        self.segments.append(segment)
        self._named.append(named)
        self._places.append(where)
        if len(self._places) == _PLACES_A_GROUP:
            self._packed_places.append(zlib.compress(marshal.dumps(self._places), 1))
            self._places = []
        if len(self.paths) > MAX_ROWS:
            raise too_many_rows("The collection")

    def examples(self) -> list[Row]:
        """For each different cell of labels, the first row that has it."""
        backwards = zip(reversed(self.labels), reversed(range(len(self))), strict=True)
        numbers = sorted(dict(backwards).values())
        return [self[number] for number in numbers]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: Any) -> Any:
        group, place = divmod(range(len(self))[number], _PLACES_A_GROUP)
        packed = self._packed_places[group : group + 1]
        where = (_unpacked(packed[0]) if packed else self._places)[place]
        cells = self.paths[number], self.labels[number], self.segments[number]
        return Row(*cells, where, bool(self._named[number]))

    def __iter__(self) -> Iterator[Row]:
        places = chain(chain.from_iterable(map(_unpacked, self._packed_places)), self._places)
        columns = self.paths, self.labels, self.segments, places, map(bool, self._named)
        return starmap(Row, zip(*columns, strict=True))


@functools.lru_cache(1)
def _unpacked(places: bytes) -> list[str]:
    return list(marshal.loads(zlib.decompress(places)))


def too_many_rows(what: str) -> ListError:
    return list_error(f"{what} has more than the limit of {MAX_ROWS:,} rows. Split it.")
