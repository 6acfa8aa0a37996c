"""Several sets of videos as one, with their classes united by name."""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...errors import ConfigurationError
from ..manifest.cells import plain_name
from ..manifest.labels import NO_LABEL, by_spelling
from ..manifest.messages import listed, printable
from ..storage import is_url
from .video import Schema, Video

if TYPE_CHECKING:
    from .videoset import VideoSet


class Joined:
    """As in a `Catalog`, a `Video` is made when it is asked for. It keeps its own set's index."""

    def __init__(self, parts: Sequence["VideoSet"]) -> None:
        self._parts = parts
        self._videos_before = [0, *itertools.accumulate(map(len, parts))]
        self._rows_before = [0, *itertools.accumulate(len(part.files) for part in parts)]
        self._made: dict[int, Video] = {}
        self.paths = [path for part in parts for path in part.files]
        self.skipped = [
            entry._replace(row=before + entry.row)
            for part, before in zip(parts, self._rows_before, strict=False)
            for entry in part.skipped
        ]
        _refuse_namesakes(parts)
        firsts = {f"videos[{n}]": part[0] for n, part in enumerate(parts) if part}
        labelled = {name: video.schema for name, video in firsts.items() if video.schema.classes}
        classes, given = _classes(labelled), all(each.classes_given for each in labelled.values())
        multi_label = any(part.multi_label for part in parts)
        self._schema = Schema(classes, multi_label, _column_types(firsts), given)
        numbers = {plain_name(name): label for label, name in enumerate(classes)}
        self._labels = [[numbers[plain_name(name)] for name in part.classes] for part in parts]

    def video(self, number: int) -> Video:
        """By its place among the readable ones."""
        if video := self._made.get(number):
            return video
        at, schema = bisect.bisect_right(self._videos_before, number) - 1, self._schema
        own = self._parts[at][number - self._videos_before[at]]
        written = own.label if isinstance(own.label, tuple) else (own.label,)
        labels = sorted(self._labels[at][label] for label in written if label != NO_LABEL)
        cells = dict(zip(own.schema.column_types, own.cells, strict=True))
        cells |= {k: float(cells[k]) for k, kind in schema.column_types.items() if kind is float}
        video = dataclasses.replace(
            own,
            row=self._rows_before[at] + own.row,
            label=tuple(labels) if schema.multi_label else min(labels, default=NO_LABEL),
            cells=tuple(map(cells.get, schema.column_types)),
            schema=schema,
        )
        return self._made.setdefault(number, video) if own.index.keeps_videos else video


def _classes(schemas: dict[str, Schema]) -> list[str]:
    """The first set keeps its labels, and new classes follow in the order in which they come."""
    are_several = len(set(map(id, schemas.values()))) > 1
    names: dict[str, str] = {}
    for part, schema in schemas.items():
        if are_several and not schema.classes_given and all(map(str.isdecimal, schema.classes)):
            raise ConfigurationError(
                f"The labels of {part} are plain numbers, which may mean other classes in another "
                "set. Read it with classes=, so that its classes have names."
            )
        for name in schema.classes:
            names.setdefault(plain_name(name), name)
    each_set = [set(map(plain_name, schema.classes)) for schema in schemas.values()]
    for alike in by_spelling(names).values():
        if not any(own.issuperset(alike) for own in each_set):
            raise ConfigurationError(
                f"The classes {printable(listed(alike, 4))} of different sets differ only in "
                "spelling. Read the sets with classes= that spell them alike, or that list both."
            )
    return list(names.values())


def _column_types(firsts: dict[str, Video]) -> dict[str, type]:
    """From each set's first video. Whole numbers become floats where another set has floats."""

    def described(video: Video) -> dict[str, str]:
        kinds = video.schema.column_types
        words = {
            key: "number" if kinds[key] in (int, float) else kinds[key].__name__ for key in kinds
        }
        lists = (key for key in kinds if kinds[key] is list)
        return words | {key: f"list of shape {np.shape(video.columns[key])}" for key in lists}

    (name, first), *others = firsts.items()
    types = dict(first.schema.column_types)
    for other, video in others:
        if described(video) != described(first):
            raise ConfigurationError(
                f"{name} carries the columns {described(first)}, but {other} carries "
                f"{described(video)}. A batch needs the same keys and types from all its videos, "
                "so carry only those with columns=."
            )
        types |= {key: float for key, kind in video.schema.column_types.items() if kind is float}
    return types


def _refuse_namesakes(parts: Sequence["VideoSet"]) -> None:
    """Files are told apart by their names, which leave out logins, queries and options."""
    urls = Counter(path for part in parts for path in set(filter(is_url, part.files)))
    shared, addresses = {url for url, count in urls.items() if count > 1}, dict[str, str]()
    for video in itertools.chain(*parts) if shared else ():
        if video.path in shared:
            address = video.index.storage.address_of(video.path)
            if addresses.setdefault(video.path, address) != address:
                raise ConfigurationError(
                    f'"{printable(video.path)}" is in several sets, with different queries, logins '
                    "or storage_options=, so it may name different files. Give it the same in all."
                )
