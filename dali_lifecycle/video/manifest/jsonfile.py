"""JSON and JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from .messages import list_error, listed
from .row import MAX_ROWS, too_many_rows

_LINES = (".jsonl", ".ndjson")
# A list of paths may start with a bracket too: `[2020] holiday.mp4`.
_START = re.compile(r'\s*(\{\s*["}]|\[\s*["{[\]])')
_NEXT_VALUE = re.compile(r"\S")
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))


def has_json_name(name: str) -> bool:
    return name.lower().endswith((".json", *_LINES))


def is_json(name: str, text: str) -> bool:
    return has_json_name(name) or _START.match(text) is not None


def json_values(
    name: str, text: str, make_object: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> Iterator[tuple[str, Any]]:
    """The file's one value or, in JSON Lines, each of them; with its place for messages."""
    decoder = json.JSONDecoder(object_pairs_hook=make_object)
    line, at, end = 1, 0, 0
    while start := _NEXT_VALUE.search(text, end):
        line += text.count("\n", at, start.start())
        at = start.start()
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise list_error(
                f"{name} line {error.lineno}, column {error.colno}, is not valid JSON: "
                f"{error.msg}. JSON has no comments, single quotes or commas after a last item."
            ) from None
        except (RecursionError, ValueError) as error:
            raise list_error(f"{name} line {line} cannot be read as JSON: {error}.") from None
        yield f"{name} line {line}", value


def json_rows(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """The rows of an array, of the one array of objects in an object, or of JSON Lines."""
    if text.count(",") >= MAX_ROWS and _count_rows(text) > MAX_ROWS:
        raise too_many_rows(name)
    values = json_values(name, text)
    head = list(islice(values, 2))
    if len(head) != 1:
        return chain(head, values)
    whole = head[0][1]
    one_line = name.lower().endswith(_LINES)
    if isinstance(whole, list) and not (one_line and whole and isinstance(whole[0], str)):
        return _numbered(name, whole)
    if one_line or not isinstance(whole, dict):
        return iter(head)
    arrays = [key for key, value in whole.items() if _holds_objects(value)]
    if len(arrays) == 1:
        return _numbered(f'{name}["{arrays[0]}"]', whole[arrays[0]])
    raise list_error(
        f"{name} is an object with the keys {listed(whole, 5)}, and not an array of rows. Load it, "
        'and pass its rows as a list of dicts. From pandas, save with orient="records".'
    )


def _count_rows(text: str) -> int:
    """Of the first value, from its commas and brackets alone. Parsing would take gigabytes."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings are left empty, and go far quicker than the pattern would remove them.
    marks = unescaped.translate(_ONE_BRACKET, _NOT_MARKS).replace(b'""', b"")
    codes = np.frombuffer(re.sub(b'"[^"]*"', b"", marks), np.uint8)
    depths = np.cumsum((codes == ord("[")).view(np.int8) - (codes == ord("]")), dtype=np.int8)
    in_first_value = np.logical_and.accumulate(depths > 0)
    of_rows = depths == (2 if re.match(r"\s*\{", text) else 1)
    return 1 + int(np.count_nonzero(in_first_value & of_rows & (codes == ord(","))))


def _numbered(name: str, rows: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}[{number}]", row) for number, row in enumerate(rows))


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
