"""The format of `state_dict`.

A loader's state has the same keys wherever the loader stands. `torch.distributed.checkpoint` needs
that, because it loads the keys that a new loader's state has.

| version | change                                                                        |
|---------|-------------------------------------------------------------------------------|
| 2       | Adds `identity`.                                                              |
| 3       | `bookmark` is JSON text, not a dict. A `ClipSource` has a longer digest.      |
| 4       | `bookmark` may hold a `lead`. Batch sizes by bucket follow their digest.      |
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..errors import StateError
from .epochs import Cursor
from .source import Identity

VERSION = 4


@dataclass(frozen=True)
class LoaderState:
    """A cursor, and the settings under which it was saved.

    The sizes and `ranks` are None if the loader had not needed them yet.
    """

    kind: str
    seed: int
    data_size: int | None
    batch_size: int | None
    batches: int | None
    ranks: int | None
    epoch: int
    position: int
    ended: bool
    bookmark: dict | None  # type: ignore[type-arg]  # `parse` gives these types to isinstance
    identity: dict  # type: ignore[type-arg]
    """The source's `identity`."""

    def to_dict(self) -> dict[str, Any]:
        bookmark = None if self.bookmark is None else json.dumps(self.bookmark)
        return {"version": VERSION, **asdict(self), "bookmark": bookmark}

    @classmethod
    def parse(cls, name: str, state: Any) -> "LoaderState":
        check_version(f'loader "{name}"', state)
        # Version 1 has no identity, and torch.distributed.checkpoint does not store an empty one.
        state = {"identity": {}, **state}
        if isinstance(state.get("bookmark"), str):
            with suppress(ValueError):  # Text that is not JSON is refused below.
                state["bookmark"] = json.loads(state["bookmark"])
        for field in fields(cls):
            value = state.get(field.name, ...)
            negative = isinstance(value, int) and value < 0 and field.name != "seed"
            if negative or not isinstance(value, field.type):  # type: ignore[arg-type]
                found = "is missing" if value is ... else f"is {value!r}"
                raise StateError(
                    f'The state for loader "{name}" is not valid: "{field.name}" {found}. '
                    "Pass what a loader's state_dict() returned; a manager's goes to the manager."
                )
        parsed = cls(**{field.name: deepcopy(state[field.name]) for field in fields(cls)})
        if parsed.position > (parsed.batches or 0):
            raise StateError(
                f'The state for loader "{name}" is not valid: position {parsed.position} lies '
                "past the end of its epoch. Pass what state_dict() returned, unchanged."
            )
        return parsed

    def require(self, name: str, **actual: Any) -> None:
        """Refuse the state if one of its fields differs from the loader's value."""
        for key, value in actual.items():
            saved = getattr(self, key)
            if saved is not None and saved != value:
                label = _LABELS.get(key, key)
                raise StateError(
                    f'Loader "{name}" cannot load this state: its {label} is {value}, but the '
                    f"state was saved with {saved}. Restore that setting, or start at an epoch's "
                    f"top with set_epoch({self.epoch + self.finished})."
                )

    def require_identity(self, name: str, identity: Identity) -> None:
        """Refuse a state from mid-epoch if its position would now mean other samples."""
        if not self.begun or self.finished:
            return
        changes = [
            # Text is a digest, which would tell the user nothing.
            f"its {key} has changed"
            if isinstance(value, str)
            else f"its {key} is {value}, but was {self.identity[key]}"
            for key, value in identity.items()
            if not _agrees(self.identity.get(key, value), value)
        ]
        if changes:
            raise StateError(
                f'Loader "{name}" cannot load this state from the middle of an epoch: '
                f"{', and '.join(changes)}, so samples would repeat or vanish. Restore that, or "
                f"start at an epoch's top with set_epoch({self.epoch})."
            )

    def is_split_like(self, other: "LoaderState") -> bool:
        """Whether the number of ranks and all batch sizes are the same."""
        own, others = (str(it.identity.get("batch_size")).split()[0] for it in (self, other))
        return (self.ranks, self.batch_size, own) == (other.ranks, other.batch_size, others)

    @property
    def begun(self) -> bool:
        return self.position > 0 or self.cursor.bookmark is not None

    @property
    def finished(self) -> bool:
        return self.ended or 0 < self.position == self.batches

    @property
    def cursor(self) -> Cursor:
        bookmark = dict(self.bookmark or {})
        lead = tuple(bookmark.pop("lead", ()))
        return Cursor(self.epoch, self.position, bookmark or None, self.ended, True, lead=lead)


def _agrees(saved: Any, value: str | int | bool) -> bool:
    """A digest may have grown since an earlier release saved it, so its start is enough."""
    both_text = isinstance(saved, str) and isinstance(value, str)
    return str(value).startswith(saved) if both_text else bool(saved == value)


_LABELS = {
    "kind": "kind of source",
    "data_size": "data size",
    "batch_size": "batch size (batch_size)",
    "ranks": "number of ranks",
}


def check_version(owner: str, state: Any) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(
            f"The state for {owner} has no format version. Pass what state_dict() returned."
        )
    if state["version"] not in range(1, VERSION + 1):
        raise StateError(
            f"The state for {owner} has format version {state['version']!r}, but this release "
            f"reads versions up to {VERSION}. Upgrade dali-lifecycle."
        )
