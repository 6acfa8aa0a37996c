"""The read stage: from requests to tasks that hold their packets, on as few threads as keep up.

More threads would only queue for the GIL.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ..decoding import native
from ..decoding.colour import is_approximate
from ..decoding.tasks import Task, Tasks, tasks_of
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest
from ..reading.packets import Block, PacketReader, Piece
from ..storage import is_url
from ..workers import check_cancelled
from .ahead import ReadAhead
from .context import Context

MOST_READERS = 32
_GIL_SHARE = 1 / 3
"""Readers that wait for a slow disk are added until they would together hold the GIL so much."""
_HEAVY_SECONDS = 0.002
"""A clip that takes more CPU time is being demuxed or scanned, largely without the GIL."""
_MOST_HEAVY_READERS = 8
_READS_A_CALL = 32
"""The core reads so many local files without the GIL, and cannot be cancelled meanwhile."""
_LEAST_CPU_SECONDS = 0.0001
_DECAY = 0.9
"""Of the average time of a read, for each clip that is read."""


def readers_for(seconds: float, cpu_seconds: float) -> int:
    """From what a clip has lately taken.

    Where readers only wait for one another, `seconds` is their number times `cpu_seconds`, and so
    the result falls back to one.
    """
    waiting = _GIL_SHARE * seconds / max(cpu_seconds, _LEAST_CPU_SECONDS)
    working = min(cpu_seconds / _HEAVY_SECONDS, _MOST_HEAVY_READERS)
    return int(min(max(1, waiting, working), MOST_READERS))


class Readers:
    """Each of its threads passes the tasks that it has read to `then`, several at a time."""

    def __init__(self, context: Context, ahead: ReadAhead, then: Callable[[Tasks], None]) -> None:
        self._context = context
        self._ahead = ahead
        self._then = then
        # A pool for each thread, so that only so many of them work as `readers_for` says.
        self._local = [context.threads("read", 1) for _ in range(MOST_READERS)]
        self._remote = context.threads("read", MOST_READERS)
        self._going_on: dict[str, int] = {}
        """The reader of each video that the next requests may go on with."""
        self._proven = _READS_A_CALL
        """The core's good reads less its others. Copied files have new versions, so it gives up."""
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._seconds = self._cpu_seconds = self._busy_seconds = 0.0

    def submit(self, requests: Sequence[DecodeRequest]) -> None:
        self._context.files.expect(request.video for request in requests)
        count, before = readers_for(self._seconds, self._cpu_seconds), self._going_on
        paths = (request.video.path for request in requests if request.goes_on)
        self._going_on = {path: before.get(path, next(self._turns) % count) for path in paths}
        linked = before | self._going_on
        at_hand: list[DecodeRequest] = []
        on_the_way: list[DecodeRequest] = []
        sounds: Tasks = {}
        for request in requests:
            if request.sound is not None:  # Its decoder reads it.
                sounds[request] = [Task(request, [0])]
                continue
            is_remote = is_url(path := request.video.path) and path not in linked
            fetches = self._ahead.fetches_of(request) if is_remote else ()
            if not is_remote or (fetches and all(fetch.blocks for fetch in fetches)):
                at_hand.append(request)
            elif fetches and all(fetch.is_on_the_way for fetch in fetches):
                on_the_way.append(request)
            else:
                self._remote.post(self._read, [request])
        if sounds:
            self._then(sounds)
        for wanted in _by_batch(at_hand):
            # A request can go on from another only if that has been read, so one thread has both.
            for request in wanted if linked else ():
                if (reader := linked.get(request.video.path)) is not None:
                    self._local[reader].post(self._read_timed, [request], count)
            wanted = [request for request in wanted if request.video.path not in linked]
            # Of two threads, one makes jobs while the core reads for the other.
            parts = max(count, 2 if min(len(wanted), self._proven) > _READS_A_CALL else 1)
            for first in range(min(parts, len(wanted))):
                thread = self._local[next(self._turns) % parts]
                thread.post(self._read_timed, wanted[first::parts], parts)
        for wanted in _by_batch(on_the_way):
            self._remote.post(self._read, wanted)

    def busy_seconds(self) -> float:
        """How long a thread that was in use has worked, on average."""
        return max(self._busy_seconds, self._remote.busy_seconds, self._ahead.threads.busy_seconds)

    def _read(self, wanted: list[DecodeRequest]) -> None:
        context = self._context
        # In order, a request may go on from the one before, so that must be known to be good.
        at_once = self._proven > 0 and not context.config.in_order
        for first in range(0, len(wanted), _READS_A_CALL):
            tasks: Tasks = {}
            pieces: list[Piece] = []
            owners: list[DecodeRequest] = []
            for request in wanted[first : first + _READS_A_CALL]:
                check_cancelled()
                blocks, unread = self._ahead.take(request), pieces if at_once else None
                tasks[request] = read_request(context, request, blocks, unread=unread)
                owners += [request] * (len(pieces) - len(owners))
            filled = native.fill(pieces) if pieces else []
            self._proven += 2 * sum(filled) - len(filled)
            for request in {owner for owner, good in zip(owners, filled, strict=True) if not good}:
                tasks[request] = read_request(context, request)
            self._then(tasks)

    def _read_timed(self, wanted: list[DecodeRequest], threads: int) -> None:
        started, used = time.perf_counter(), time.thread_time()
        self._read(wanted)
        seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - used
        weight = 1 - _DECAY ** len(wanted)
        with self._lock:
            self._busy_seconds += seconds / threads
            self._seconds += weight * (seconds / len(wanted) - self._seconds)
            self._cpu_seconds += weight * (cpu_seconds / len(wanted) - self._cpu_seconds)


def read_request(
    context: Context,
    request: DecodeRequest,
    blocks: Sequence[Block] = (),
    pausing: bool = True,
    unread: list[Piece] | None = None,
) -> list[Task]:
    """There are none if it has failed. `blocks` have been fetched ahead.

    The tasks are good only once the pieces that it adds to `unread` have been filled.
    """
    work = partial(_tasks_of, context, request, pausing, unread)
    return context.attempt(request, request.frames, work, blocks) or []


def _tasks_of(
    context: Context,
    request: DecodeRequest,
    pausing: bool,
    unread: list[Piece] | None,
    reader: PacketReader,
) -> list[Task]:
    info, reader.unread = reader.table.info, unread
    if is_approximate(info.colorspace):
        context.once.log(
            "colours",
            f'"{printable(reader.path)}" is tagged with the colour matrix {info.colorspace}. '
            "Its colours, and those of others like it, may be approximate.",
        )
    on_gpu = not (context.card.cpu_reason(info) or context.is_refused(reader.path))
    # What an untried card has decoded, the CPU must be able to decode again by itself.
    pausing = pausing and context.config.in_order
    pausing = pausing and (not on_gpu or context.card.is_trusted((info.codec, info.bit_depth)))
    pauses = context.pauses if pausing else None
    return tasks_of(request, reader, context.options, context.config.least_frames, on_gpu, pauses)


def _by_batch(wanted: list[DecodeRequest]) -> Iterator[list[DecodeRequest]]:
    return (list(group) for _, group in itertools.groupby(wanted, lambda each: each.batch))
