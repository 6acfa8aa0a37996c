"""Many ranges from servers in one go.

A request that a thread makes by itself wakes fsspec's thread and is woken by it, and each waking
takes the GIL from the training loop. Ranges that go together share that cost.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .members import Member
from .protocol import StoredFile
from .remote import RemoteFile, seconds_for, wait_for
from .waiting import PassingFailure, in_parallel, wait_for_turn


class Range(NamedTuple):
    file: StoredFile
    start: int
    end: int


def read_together(ranges: Sequence[Range]) -> list[bytes]:
    """A range that failed gives no bytes. Reading it by itself tries again, and tells why."""
    places = [_outside_archives(*each) for each in ranges]
    remote = [(file, start, end) for file, start, end in places if isinstance(file, RemoteFile)]
    loops = {file.event_loop() for file, _, _ in remote}
    if len(remote) < len(places) or len(loops) != 1 or (loop := loops.pop()) is None:
        return in_parallel(_read_or_empty, places)
    for file, _, _ in remote:
        wait_for_turn(file.site)
    future = asyncio.run_coroutine_threadsafe(_request_all(remote), loop)
    try:
        wait_for(future, seconds_for(sum(end - start for _, start, end in ranges)))
    except PassingFailure:
        return [b""] * len(ranges)
    return [
        data if isinstance(data, bytes) and len(data) == end - start else b""
        for data, (_, start, end) in zip(future.result(), ranges, strict=True)
    ]


def _outside_archives(file: StoredFile, start: int, end: int) -> Range:
    if isinstance(file, Member) and (place := file.place()) is not None:
        return Range(place[0], place[1] + start, place[1] + end)
    return Range(file, start, end)


async def _request_all(ranges: list[tuple[RemoteFile, int, int]]) -> list[Any]:
    requests = [file.request(start, end) for file, start, end in ranges]
    return await asyncio.gather(*requests, return_exceptions=True)


def _read_or_empty(wanted: Range) -> bytes:
    with suppress(Exception):
        return wanted.file.read(wanted.start, wanted.end)[0]
    return b""
