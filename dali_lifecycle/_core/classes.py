"""Whether the sources of one manager give a class the same label."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import ConfigurationError
from .warn import log

_MOST_SHOWN = 500
"""The characters of a list of classes that a message has room for."""


class Numbering(NamedTuple):
    labels: dict[str, int]
    """By class name, in label order."""
    given: bool
    """It comes from `classes=`."""


def check_classes(
    name: str, new: Sequence[Numbering], others: Mapping[str, Sequence[Numbering]]
) -> None:
    """A split that lacks a class numbers the later ones differently, unless it has `classes=`."""
    for other, theirs in others.items():
        for mine, old in itertools.product(new, theirs):
            if not (clash := _clash(name, mine, other, old) or _clash(other, old, name, mine)):
                continue
            if not mine.given:
                raise ConfigurationError(clash)
            log.warning("%s", clash)


def _clash(name: str, part: Numbering, other: str, whole: Numbering) -> str:
    if part.given or not part.labels.keys() <= whole.labels.keys():
        return ""
    for key, label in part.labels.items():
        if label != whole.labels[key]:
            classes = repr([*whole.labels])
            if len(classes) > _MOST_SHOWN:
                classes = f'videos.classes, where videos is the VideoSet of "{other}",'
            return (
                f'The class {key!r} has the label {label} in "{name}", but {whole.labels[key]} in '
                f'"{other}", which has all of its classes. Pass classes={classes} to the '
                f'VideoSource or VideoSet of "{name}". If that has been added, remove() it first.'
            )
    return ""
