"""Reading and editing DALI's serialised pipelines and checkpoints.

They are protocol buffers, whose schema (dali.proto) DALI does not ship. The few field numbers
that are needed are named here, and every other field is copied as it is.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

SEED_ARGUMENTS = ("seed", "shuffle_after_epoch_seed")

_PIPELINE_OPERATOR, _PIPELINE_OUTPUT = 5, 7
_OPERATOR_SCHEMA, _OPERATOR_ARGUMENT = 1, 4
_OUTPUT_DEVICE = 2
_NAME, _TYPE, _INTEGER, _TEXT, _BOOLEAN, _IS_LIST = 1, 2, 4, 5, 6, 8
_CHECKPOINT_CONTEXT, _CONTEXT_ITERATOR = 2, 2

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

Reseed = Callable[[str, int | None], int]
"""Gives a seed for an argument's name and the seed that the user wrote there, if any."""


@dataclass(frozen=True)
class Outline:
    """What a serialised pipeline consists of."""

    schemas: tuple[str, ...]
    output_count: int
    uses_gpu: bool


def outline(pipeline: bytes) -> Outline:
    operators = list(_all(pipeline, _PIPELINE_OPERATOR))
    outputs = [_first(output, _OUTPUT_DEVICE) for output in _all(pipeline, _PIPELINE_OUTPUT)]
    devices = [_first(_arguments(operator)["device"], _TEXT) for operator in operators]
    schemas = tuple(_first(operator, _OPERATOR_SCHEMA).decode() for operator in operators)
    return Outline(schemas, len(outputs), any(device != b"cpu" for device in devices + outputs))


def with_seeds(pipeline: bytes, rewrite: Reseed) -> bytes:
    """Pass each operator's own seeds through `rewrite(argument, seed)`.

    A reader with `shuffle_after_epoch` and no seed for it gets `rewrite(argument, None)`.
    """

    def reseed(operator: bytes) -> bytes:
        given = _arguments(operator)
        written = {name: _first(given[name], _INTEGER) for name in SEED_ARGUMENTS if name in given}
        # A negative seed asks DALI to choose one. Here it reads as a number of 64 bits.
        seeds = {name: rewrite(name, seed) for name, seed in written.items() if seed < 2**63}
        order = "shuffle_after_epoch_seed"
        if order not in given and _first(given.get("shuffle_after_epoch", b""), _BOOLEAN):
            seeds[order] = rewrite(order, None)
        kept = [
            raw
            for number, value, raw in _fields(operator)
            if number != _OPERATOR_ARGUMENT or _first(value, _NAME).decode() not in seeds
        ]
        added = [
            _message([(_NAME, name.encode()), (_TYPE, b"int64"), (_INTEGER, seed), (_IS_LIST, 0)])
            for name, seed in seeds.items()
        ]
        return b"".join(kept) + _message((_OPERATOR_ARGUMENT, argument) for argument in added)

    return _edited(pipeline, _PIPELINE_OPERATOR, reseed)


def with_iterator_data(checkpoint: bytes, data: str) -> bytes:
    """A pipeline's checkpoint as an iterator's, which also holds the iterator's own state."""

    def replace(context: bytes) -> bytes:
        kept = [raw for number, _, raw in _fields(context) if number != _CONTEXT_ITERATOR]
        return b"".join(kept) + _message([(_CONTEXT_ITERATOR, data.encode())])

    return _edited(checkpoint, _CHECKPOINT_CONTEXT, replace)


def _arguments(operator: bytes) -> dict[str, bytes]:
    return {_first(each, _NAME).decode(): each for each in _all(operator, _OPERATOR_ARGUMENT)}


def _edited(message: bytes, wanted: int, edit: Callable[[bytes], bytes]) -> bytes:
    return b"".join(
        _message([(number, edit(value))]) if number == wanted else raw
        for number, value, raw in _fields(message)
    )


def _all(message: bytes, wanted: int) -> Iterator[Any]:
    return (value for number, value, _ in _fields(message) if number == wanted)


def _first(message: bytes, wanted: int) -> Any:
    return next(_all(message, wanted), None)


def _fields(message: bytes) -> Iterator[tuple[int, Any, bytes]]:
    """Each field's number, its value as an int or bytes, and its whole encoding."""
    end = 0
    while end < len(message):
        start = end
        tag, end = _read_varint(message, end)
        value: int | bytes
        if tag & 7 == _VARINT:
            value, end = _read_varint(message, end)
        else:
            size, end = (
                _read_varint(message, end) if tag & 7 == _SIZED else (_FIXED_SIZES[tag & 7], end)
            )
            value, end = message[end : end + size], end + size
        yield tag >> 3, value, message[start:end]


def _message(fields: Iterable[tuple[int, int | bytes]]) -> bytes:
    return b"".join(
        _varint(number << 3 | _VARINT) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | _SIZED) + _varint(len(value)) + value
        for number, value in fields
    )


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if message[at - 1] < 0x80:
            return value, at


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
