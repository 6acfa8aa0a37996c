"""Sees each request through reading and decoding. The route decides speed, and never a pixel.

A job that a hardware decoder fails goes to the core's CPU threads, and one that those fail goes to
the Python route, which says what is wrong with the file.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from ..._core.interrupts import unpin
from ...errors import OutOfMemoryError, PipelineError
from ..decoding import native
from ..decoding.capabilities import NvdecCapabilities
from ..decoding.config import DecoderConfig
from ..decoding.core_pool import CorePool
from ..decoding.driver import use_side_stream
from ..decoding.python_route import decode_into
from ..decoding.sound import Stretch, decode_sound
from ..decoding.sound_processes import SoundProcesses
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest
from ..reading.ahead import Fetch, Planned, ReadAhead
from ..reading.files import VideoFiles
from ..reading.packets import Block, PacketReader
from ..sampling.recipe import OutputOptions
from ..storage import Unreadable, is_url
from .comparison import compare, digest_of
from .health import FileHealth
from .readers import Readers
from .tasks import Task, TaskPlanner
from .workers import Workers

STALL_SECONDS = 60.0
WATCH_SECONDS = 0.5
"""How often the core's decoders are checked for one that hangs."""
REMOTE_READERS = 32
FETCHERS = 64
"""The threads that fetch from servers, ahead of the batches."""
THREADS_A_SOUND_PROCESS = 3

log = logging.getLogger("dali_lifecycle")
T = TypeVar("T")
_Wanted = tuple[DecodeRequest, list[Fetch]]


class Cancelled(Exception):
    """The stream is closing."""


class DecoderPool:
    """One thread submits and waits. Any may call `wake`, `set_helpers` and `stop`."""

    def __init__(
        self,
        device: torch.device,
        config: DecoderConfig,
        card: NvdecCapabilities,
        options: OutputOptions,
        health: FileHealth,
    ) -> None:
        self.device = device
        self.health = health
        self._config = config
        self._options = options
        self._files = VideoFiles(self._check_stop)
        has_core = native.load_if_there() is not None
        if has_core and (problem := native.ffmpeg_problem()):
            slower = "The core leaves all that the GPU does not decode to PyAV, which is slower"
            health.warn_once("FFmpeg", f"{slower}: {problem}")
        self._planner = TaskPlanner(has_core, card, options, health, config.clip_frames)
        self._readers = Readers()
        self._remote_readers = Workers("read", REMOTE_READERS)
        self._fetchers = Workers("fetch", FETCHERS)
        self._ahead = ReadAhead(self._files, self._fetchers.submit)
        self._python = Workers("decode", config.threads)
        self._sound = Workers("sound", -(-config.threads // THREADS_A_SOUND_PROCESS))
        self._all_workers: list[Readers | Workers] = [
            self._readers,
            self._remote_readers,
            self._fetchers,
            self._python,
            self._sound,
        ]
        self._sound_processes = SoundProcesses()
        self._next_watch = 0.0
        self._news = threading.Event()
        self._stopped = False
        self._lock = threading.RLock()  # A finaliser may call `wake` on a thread that holds it.
        self._in_core: dict[int, Task] = {}
        self._open_tasks: dict[DecodeRequest, int] = {}
        self._finished: list[DecodeRequest] = []
        self._stalled: dict[DecodeRequest, int] = {}
        """Those that PyAV has taken over from a stuck CPU thread, and the watches since."""
        # It comes last, because nothing would free it if Ctrl-C ended this method after it.
        self._core = CorePool(device, config) if has_core else None

    def adopt(self, spares: dict[str, Any], larger: bool) -> None:
        if self._core is not None:
            self._core.add_decoders(spares, larger)

    def fetching_ahead(self, plans: Iterator[Planned]) -> Iterator[Planned]:
        """The same plans. The clips of later ones are fetched from servers meanwhile."""
        return self._ahead.over(plans, self._config.ahead + 1)

    def submit(self, requests: Sequence[DecodeRequest]) -> None:
        self._files.expect(request.video for request in requests)
        with self._lock:
            self._open_tasks |= dict.fromkeys(requests, 1)
        at_hand: list[_Wanted] = []
        on_the_way: list[_Wanted] = []
        for request in requests:
            if request.sound is not None:
                workers = self._remote_readers if is_url(request.video.path) else self._sound
                workers.submit(partial(self._decode_sound, request))
                continue
            fetches = self._ahead.take(request)
            if not is_url(request.video.path) or (fetches and all(f.blocks for f in fetches)):
                at_hand.append((request, fetches))
            elif fetches and all(fetch.is_on_the_way for fetch in fetches):
                on_the_way.append((request, fetches))
            else:
                self._remote_readers.submit(partial(self._read, [(request, fetches)]))
        for group in _by_batch(at_hand):
            self._readers.submit(self._read, group)
        for group in _by_batch(on_the_way):
            self._remote_readers.submit(partial(self._read, group))

    def wait(self, trainer: int = 0) -> list[DecodeRequest]:
        """Sleep until there is news. Returns the requests whose frames are all in place.

        `trainer` may be the CPU clock of the training thread. The news then waits until that
        thread pauses or asks for another batch, so that the two do not compete for the GIL.
        """
        if self._core is None:
            self._news.wait(WATCH_SECONDS)
            self._news.clear()
        else:
            for result in self._core.wait(WATCH_SECONDS, trainer):
                self._take_result(self._core, result)
            if time.monotonic() > self._next_watch:
                self._next_watch = time.monotonic() + WATCH_SECONDS
                self._watch(self._core, round(STALL_SECONDS / WATCH_SECONDS))
        with self._lock:
            finished, self._finished = self._finished, []
        return finished

    def wake(self) -> None:
        with self._lock:
            if self._core is None:
                self._news.set()
            else:
                self._core.wake()

    def set_helpers(self, count: int) -> None:
        """So many CPU threads may take clips that the GPU could decode too."""
        with self._lock:
            if self._core is not None:
                self._core.set_helpers(count)

    def busy_seconds(self) -> dict[str, float]:
        """By stage, how long one of its threads has worked, on average."""
        with self._lock:
            on_cpu, on_gpu = (0.0, 0.0) if self._core is None else self._core.busy_seconds()
        readers = self._readers, self._remote_readers, self._fetchers
        return {
            "reading": max(workers.busy_seconds for workers in readers),
            "GPU decoding": on_gpu / max(1, len(self._config.decoders)),
            "CPU decoding": on_cpu / self._config.threads,
            "Python decoding": self._python.busy_seconds,
            "sound": self._sound.busy_seconds,
        }

    def stop(self) -> None:
        """Tell all threads at once, so that they wind down side by side."""
        with self._lock:
            self._stopped = True
            if self._core is not None:
                self._core.stop()
        for workers in self._all_workers:
            workers.stop()
        self._ahead.stop()
        self._sound_processes.stop()
        self._files.stop_waiting()
        self.wake()

    def close(self, keep: dict[str, Any] | None = None) -> None:
        """Once nobody waits. It frees the decoders too, unless there is a `keep` to put them in."""
        self.stop()
        deadline = time.monotonic() + STALL_SECONDS
        with self._lock:
            core, self._core = self._core, None
        if core is not None:
            if core.join(STALL_SECONDS):
                _warn_of_a_stuck_decoder()
                for ticket, task in list(self._in_core.items()):
                    core.keep_while_abandoned(ticket, task, self._options)
            core.close(keep)
        for workers in self._all_workers:
            workers.join(deadline)
        self._sound_processes.close()
        self._files.close()
        with self._lock:
            self._in_core.clear()
            self._open_tasks.clear()
            self._finished.clear()
            self._stalled.clear()

    def _read(self, requests: list[_Wanted]) -> None:
        tasks: list[Task] = []
        for request, fetches in requests:
            blocks = self._ahead.blocks_of(fetches)
            work = partial(self._planner.tasks_of, request)
            tasks += self._attempt(request, request.frames, work, blocks) or ()
        with self._lock:
            if self._stopped:
                return
            for task in tasks:
                self._open_tasks[task.request] += 1
            ended = [self._end_task(request) for request, _ in requests]
        self._start(tasks)
        if any(ended):
            self.wake()

    def _start(self, tasks: list[Task], urgent: bool = False) -> None:
        jobs = {task.job.ticket: task for task in tasks if task.job is not None}
        try:
            with self._lock:
                if jobs and self._core is not None:
                    self._in_core |= jobs
                    self._core.submit([task.job for task in tasks if task.job], urgent)
            for task in tasks:
                if task.job is None:
                    self._python.submit(partial(self._decode_in_python, task))
        except Exception as error:
            # The error ends the stream, so it does not matter which of the tasks have started.
            unpin(error)
            with self._lock:
                for task in tasks:
                    task.request.error = error
                    self._finished.append(task.request)
            self.wake()

    def _watch(self, core: CorePool, ticks: int) -> None:
        core.replace_stalled(ticks)
        with self._lock:
            self._stalled = {r: n + 1 for r, n in self._stalled.items() if r in self._open_tasks}
            for request in (r for r, silent in self._stalled.items() if silent > ticks):
                request.error = PipelineError(
                    f'Two decoders in turn got stuck on "{printable(request.video.path)}". If '
                    "that happens again, encode the video anew or remove it."
                )
                self._finished.append(request)

    def _take_result(self, core: CorePool, result: native.Result) -> None:
        with self._lock:
            task = self._in_core.pop(result.ticket)
        if result.status == native.DONE:
            if result.on_gpu and not self._planner.card.is_trusted(task.kind):
                self._again_on_the_cpu(task._replace(from_card=digest_of(task, self._planner)))
                return
            compare(task, self._planner)
            with self._lock:
                self._end_task(task.request)
            return
        if result.status == native.STALLED:
            _warn_of_a_stuck_decoder()
            core.keep_while_abandoned(result.ticket, task, self._options)
            if not result.on_gpu:
                self._stalled[task.request] = 0
        cause = result.message.decode()
        if not result.on_gpu:
            log.debug('The core left "%s" to PyAV: %s.', printable(task.request.video.path), cause)
            self._start([task._replace(job=None)])
        elif result.status == native.OUT_OF_MEMORY:
            task.request.error = OutOfMemoryError(
                f"The GPU has no memory for a video decoder: {cause}. Free some, or set a "
                "memory_budget; the loader will go on from the same batch."
            )
            with self._lock:
                self._end_task(task.request)
        else:
            self.health.refuse(task.request.video.path, cause)
            self._again_on_the_cpu(task)

    def _again_on_the_cpu(self, task: Task) -> None:
        assert task.job is not None
        task.job.nvdec_codec = -1
        self._start([task], urgent=True)

    def _decode_in_python(self, task: Task) -> None:
        def decode(reader: PacketReader) -> None:
            use_side_stream(self.device)
            destinations, options = request.destinations, self._options
            faults = decode_into(reader, task.frames, destinations, options, self._check_stop)
            request.faults.update(faults)
            if not faults:
                compare(task, self._planner)

        request = task.request
        self._attempt(request, task.frames, decode, task.blocks)
        self._end_and_wake(request)

    def _decode_sound(self, request: DecodeRequest) -> None:
        def decode(reader: PacketReader) -> None:
            assert request.sound is not None
            (plan, target), facts = request.sound, reader.table.facts
            reader.check_version()
            if facts.clock_restarts:
                raise Unreadable("has timestamps that start again, so its sound cannot be placed")
            # A server's files stay in this process, which has the connections to it.
            run = decode_sound if is_url(reader.path) else self._sound_processes.decode
            target[...] = run(Stretch(reader.file, facts.stream, facts.origin, *plan[1:]))

        self._attempt(request, [0], decode, ())
        self._end_and_wake(request)

    def _attempt(
        self,
        request: DecodeRequest,
        frames: list[int],
        work: Callable[[PacketReader], T],
        blocks: Sequence[Block],
    ) -> T | None:
        """Do some work on a request's file. What goes wrong is noted in the request."""
        try:
            self._check_stop()
            return self._files.use(request.video, work, blocks)
        except Unreadable as error:
            request.faults.update(dict.fromkeys(frames, str(error)))
        except BaseException as error:
            unpin(error)
            request.error = None if self._stopped else error
        return None

    def _end_and_wake(self, request: DecodeRequest) -> None:
        with self._lock:
            ended = not self._stopped and self._end_task(request)
        if ended:
            self.wake()

    def _end_task(self, request: DecodeRequest) -> bool:
        """Under the lock. Returns whether it was the request's last."""
        self._open_tasks[request] -= 1
        if self._open_tasks[request]:
            return False
        del self._open_tasks[request]
        self._finished.append(request)
        return True

    def _check_stop(self) -> None:
        if self._stopped:
            raise Cancelled


def _by_batch(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    return (list(group) for _, group in itertools.groupby(wanted, lambda pair: pair[0].batch))


def _warn_of_a_stuck_decoder() -> None:
    log.warning("A decoder is stuck. Its memory stays in use until its call returns.")
