"""This process's place among the ranks that read different data."""

from typing import Any

import torch.distributed as dist

from ..errors import ConfigurationError
from .devices import process_group


class DataGroup:
    """A user's `data_group`: None for all ranks, a process group, or a function that gives one."""

    def __init__(self, given: Any) -> None:
        if not (given is None or callable(given)):
            _place_in(given)
        self.given = given
        self._found: tuple[int, int] | None = None

    def place(self) -> tuple[int, int] | None:
        """The data rank and the number of data ranks, or None before a process group starts.

        A function is asked until it returns a group and never after, since making a group is a
        collective call.
        """
        everyone = process_group()
        if everyone is None:
            self._found = None
        elif self._found is None:
            group = self.given() if callable(self.given) else self.given
            self._found = None if group is None else _place_in(group)
        return self._found or everyone

    def __reduce__(self) -> tuple[Any, ...]:
        return DataGroup, (self.given,)


def _place_in(group: Any) -> tuple[int, int]:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ConfigurationError(
            "data_group must be a process group that this rank belongs to, or a function that "
            f'returns one, not {group!r}. From a device mesh, pass mesh.get_group("dp").'
        )
    return group.rank(), group.size()
