"""The decode stage: it sees each task through a decoder. The route decides speed, never a pixel.

A job that a hardware decoder fails goes to the core's CPU threads, and one that those fail goes to
the Python route, which says what is wrong with the file.

On a card that nobody has tried, the CPU decodes again whatever the card has decoded, into the same
place, until the two have agreed once for that codec and depth. So a batch has the CPU's pixels.
"""

import ctypes
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..._core.interrupts import clear_frames
from ..._core.source import SpareParts
from ..._core.warn import log
from ...errors import OutOfMemoryError, PipelineError
from ..decoding import driver, native
from ..decoding.capabilities import CODECS
from ..decoding.config import DecoderSpec
from ..decoding.sound import Stretch, decode_sound
from ..decoding.tasks import Task, Tasks, decode_into, digest_of
from ..manifest.messages import printable
from ..planning.requests import DecodeRequest
from ..reading.packets import PacketReader
from ..storage import Unreadable, is_url
from ..workers import POLL_SECONDS, Crashed, check_cancelled, in_process, is_cancelled
from .context import Context
from .read import read_request

STALL_SECONDS = 60.0
WATCH_SECONDS = 0.5
"""How often the core's decoders are checked for one that hangs."""
REMOTE_SOUND_THREADS = 32
THREADS_A_SOUND_PROCESS = 3
SOUNDS_WORTH_PROCESSES = 16
"""A peek, or a session as short as one, starts none."""
_RESULTS_A_CALL = 256
_STUCK = "A decoder is stuck. Its memory stays in use until its call returns."


@dataclass
class SpareDecoder:
    """A hardware decoder on its way from one stream to the next."""

    specs: tuple[DecoderSpec, ...]
    """It holds no more memory than the largest of these."""
    handle: int | None

    def fits(self, wanted: tuple[DecoderSpec, ...], larger: bool) -> bool:
        covers = any(own.covers(spec) for own in self.specs for spec in wanted)
        return self.specs == wanted or (larger and covers)

    def close(self) -> None:
        handle, self.handle = self.handle, None
        native.load().library.decoder_free(handle)


class Decoders:
    """Any thread may `start` tasks, and one thread waits for them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        threads = context.config.threads
        self._python = context.threads("decode", threads)
        self._sound = context.threads("sound", -(-threads // THREADS_A_SOUND_PROCESS))
        self._remote_sound = context.threads("sound", REMOTE_SOUND_THREADS)
        self._sounds_decoded = itertools.count(1)
        self._pool = ctypes.c_void_p()
        """The core's threads. It is null without a core, and after `close`."""
        self._lock = threading.RLock()  # A finaliser may call `wake` on a thread that holds it.
        self._news = threading.Event()
        """What `wait` sleeps on where there is no core."""
        self._results = (native.Result * _RESULTS_A_CALL)()
        self._in_core: dict[int, Task] = {}
        self._ended: deque[DecodeRequest] = deque()
        """The request of each task that has ended since the last `wait`."""
        self._tasks_left: dict[DecodeRequest, int] = {}
        """For the requests that have more than one."""
        self._stalled: dict[DecodeRequest, int] = {}
        """Those that PyAV has taken over from a stuck CPU thread, and the watches since."""
        self._next_watch = 0.0

    def open(self, spares: SpareParts, larger: bool) -> None:
        """Take over the spare decoders that fit, also `larger` ones. Others are made when used."""
        if not native.is_there():
            return
        context, config = self._context, self._context.config
        if problem := native.ffmpeg_problem():
            slower = "The core leaves all that the GPU does not decode to PyAV, which is slower"
            context.once.log("FFmpeg", f"{slower}: {problem}")
        self._library, self._quick = native.load()
        settings = native.PoolSettings(
            native.lookup(driver.address_of),
            driver.context_of(context.device),
            driver.kernel_of(context.device) if config.decoders else None,
            config.threads,
            not problem,
        )
        self._library.pool_create(settings, self._pool)
        for specs in config.decoders:
            handle = None
            for key, spare in spares.items():
                if isinstance(spare, SpareDecoder) and spare.fits(specs, larger):
                    handle = spares.pop(key).handle
                    break
            packed = b"".join(native.DECODER_SPEC.pack(CODECS[s.codec], *s[1:4]) for s in specs)
            self._quick.pool_add_decoder(self._pool, packed, len(specs), handle)

    def start(self, tasks: Tasks) -> None:
        """A request without tasks has failed, and ends at once."""
        check_cancelled()
        for request, own in tasks.items():
            if len(own) > 1:
                self._tasks_left[request] = len(own)
            elif not own:
                self._end(request)
        self._start([task for own in tasks.values() for task in own])

    def wait(self, trainer: int) -> list[DecodeRequest]:
        """Sleep until there is news. Returns the requests that are decoded, or have failed.

        `trainer` is 0, or the CPU clock of the training thread. The news then waits until that
        thread pauses or asks for another batch, so that the two do not compete for the GIL.
        """
        if self._pool:
            count, wait = ctypes.c_int32(), self._library.pool_wait
            wait(self._pool, WATCH_SECONDS, trainer, self._results, _RESULTS_A_CALL, count)
            for result in self._results[: count.value]:
                self._take_result(self._in_core.pop(result.ticket), result)
            if time.monotonic() > self._next_watch:
                self._watch()
        else:
            self._news.wait(WATCH_SECONDS)
            self._news.clear()
        finished = []
        while self._ended:
            request = self._ended.popleft()
            if (left := self._tasks_left.pop(request, 1) - 1) and request.error is None:
                self._tasks_left[request] = left
            else:
                self._stalled.pop(request, None)
                finished.append(request)
        return finished

    @property
    def open_jobs(self) -> int:
        return len(self._in_core)

    def wake(self) -> None:
        with self._lock:
            if self._pool:
                self._quick.pool_wake(self._pool)
            else:
                self._news.set()

    def set_helpers(self, count: int) -> None:
        """So many CPU threads may take clips that the GPU could decode too."""
        with self._lock:
            if self._pool:
                self._quick.pool_set_helpers(self._pool, count)

    def busy_seconds(self) -> dict[str, float]:
        """By route, how long one of its threads has worked, on average."""
        nanoseconds, config = native.Totals(), self._context.config
        with self._lock:
            if self._pool:
                self._quick.pool_totals(self._pool, nanoseconds)
        return {
            "GPU decoding": nanoseconds[1] / 1e9 / max(1, len(config.decoders)),
            "CPU decoding": nanoseconds[0] / 1e9 / config.threads,
            "Python decoding": self._python.busy_seconds,
            "sound": max(self._sound.busy_seconds, self._remote_sound.busy_seconds),
        }

    def stop(self) -> None:
        """Cancel the core's threads, and end a `wait`."""
        with self._lock:
            if self._pool:
                self._quick.pool_stop(self._pool)
        self.wake()

    def close(self, keep: SpareParts | None) -> None:
        """Once nobody waits. It frees the decoders too, unless there is a `keep` to put them in."""
        with self._lock:
            pool, self._pool = self._pool, ctypes.c_void_p()
        if pool:
            self._library.pool_close(pool, STALL_SECONDS, stuck := ctypes.c_int32())
            if stuck:
                log.warning(_STUCK)
                for ticket, task in list(self._in_core.items()):
                    self._keep_while_abandoned(ticket, task)
            for number, specs in enumerate(self._context.config.decoders):
                if keep is not None:
                    self._quick.pool_release_decoder(pool, number, held := ctypes.c_void_p())
                    if held:
                        keep[f"decoder {held.value}"] = SpareDecoder(specs, held.value)
            self._library.pool_free(pool)
        for requests in (self._in_core, self._ended, self._tasks_left, self._stalled):
            requests.clear()

    def _start(self, tasks: list[Task], urgent: bool = False) -> None:
        jobs = [task for task in tasks if task.job is not None]
        try:
            with self._lock:
                if jobs and self._pool and not is_cancelled():
                    self._in_core |= {task.ticket: task for task in jobs}
                    parts = [part for task in jobs for part in (task.job, task.data)]
                    array = (ctypes.c_char_p * len(parts))(*parts)
                    self._quick.pool_submit(self._pool, array, len(jobs), urgent)
            for task in tasks:
                if task.request.sound is not None:
                    threads = self._remote_sound if is_url(task.request.video.path) else self._sound
                    threads.post(self._run, self._decode_sound, task)
                elif task.job is None:
                    self._python.post(self._run, self._decode_in_python, task)
        except Exception as error:
            # The error ends the stream, so it does not matter which of the tasks have started.
            clear_frames(error)
            for task in tasks:
                task.request.error = error
                self._end(task.request)

    def _end(self, request: DecodeRequest) -> None:
        if not is_cancelled():
            self._ended.append(request)
            self.wake()

    def _take_result(self, task: Task, result: native.Result) -> None:
        request, context = task.request, self._context
        if result.status == native.DONE:
            if result.on_gpu and not context.card.is_trusted(task.kind):
                self._again_on_the_cpu(task._replace(from_card=digest_of(task, context.options)))
            else:
                self._judge_the_card(task)
                self._ended.append(request)
            return
        if result.status == native.STALLED:
            log.warning(_STUCK)
            self._keep_while_abandoned(result.ticket, task)
            if not result.on_gpu:
                self._stalled[request] = 0
        path, cause = printable(request.video.path), result.message.decode()
        context.pauses.drop(result.ticket)
        if task.is_sequel:
            self._python.post(self._start_from_its_key_frame, task)
        elif not result.on_gpu:
            log.debug('The core left "%s" to PyAV: %s.', path, cause)
            self._start([task._replace(job=None)])
        elif result.status == native.OUT_OF_MEMORY:
            request.error = OutOfMemoryError(
                f"The GPU has no memory for a video decoder: {cause}. Free some, or set a "
                "memory_budget; the loader will go on from the same batch."
            )
            self._ended.append(request)
        else:
            context.refuse(request.video.path)
            message = f'The GPU could not decode "{path}" ({cause}), so the CPU will.'
            context.once.log(("refused", path), message)
            self._again_on_the_cpu(task)

    def _start_from_its_key_frame(self, task: Task) -> None:
        """For a sequel whose decoder has failed, or was needed for other work."""
        check_cancelled()
        context, request = self._context, task.request
        part = DecodeRequest(request.video, request.batch, request.destinations, list(task.frames))
        tasks = read_request(context, part, pausing=False)
        # Where the file fails or has changed, the Python route finds out what is wrong.
        again = tasks[0]._replace(request=request) if len(tasks) == 1 else task._replace(job=None)
        self._start([again], urgent=True)

    def _again_on_the_cpu(self, task: Task) -> None:
        assert task.job is not None
        job = native.CPU_ONLY + task.job[len(native.CPU_ONLY) :]
        self._start([task._replace(job=job)], urgent=True)

    def _judge_the_card(self, task: Task) -> None:
        """Once the CPU has decoded a task without a fault, compare what the card had made of it."""
        if task.from_card is None:
            return
        context, (codec, depth) = self._context, task.kind
        if digest_of(task, context.options) == task.from_card:
            context.card.exact.setdefault(task.kind, True)
        else:
            context.card.exact[task.kind] = False
            context.once.log(
                task.kind,
                f"The GPU could not decode {depth}-bit {codec} to the right pixels, so the CPU "
                "will decode it all.",
            )

    def _watch(self) -> None:
        """It counts watches and not seconds, so that a suspended process does not seem stuck."""
        self._next_watch = time.monotonic() + WATCH_SECONDS
        most = round(STALL_SECONDS / WATCH_SECONDS)
        self._quick.pool_replace_stalled(self._pool, most)
        for request in self._stalled:
            self._stalled[request] += 1
            if self._stalled[request] > most:
                request.error = PipelineError(
                    f'Two decoders in turn got stuck on "{printable(request.video.path)}". If '
                    "that happens again, encode the video anew or remove it."
                )
                self._ended.append(request)

    def _keep_while_abandoned(self, ticket: int, task: Task) -> None:
        """Keep what a job reads and writes, for as long as a thread that was given up has it."""
        ask, options = self._quick.job_is_abandoned, self._context.options

        def is_abandoned() -> bool:
            ask(ticket, answer := ctypes.c_int32())
            return bool(answer)

        def keep(*memory: object) -> None:
            while is_abandoned():
                time.sleep(POLL_SECONDS)

        if is_abandoned():
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                threading.Thread(target=keep, args=(task, options), daemon=True).start()

    def _run(self, decode: Callable[[Task, PacketReader], None], task: Task) -> None:
        check_cancelled()
        self._context.attempt(task.request, task.frames, partial(decode, task), task.blocks)
        self._end(task.request)

    def _decode_in_python(self, task: Task, reader: PacketReader) -> None:
        driver.use_side_stream(self._context.device)
        faults = decode_into(reader, task.frames, task.request.destinations, self._context.options)
        task.request.faults.update(faults)
        if not faults:
            self._judge_the_card(task)

    def _decode_sound(self, task: Task, reader: PacketReader) -> None:
        """PyAV hands over the GIL ten times for each packet, so a process of its own is quicker."""
        assert task.request.sound is not None
        (plan, target), facts = task.request.sound, reader.table.facts
        reader.check_version()
        if facts.clock_restarts:
            raise Unreadable("has timestamps that start again, so its sound cannot be placed")
        stretch = Stretch(reader.file, facts.stream, facts.origin, *plan[1:])
        # A server's files stay in this process, which has the connections to it.
        if is_url(reader.path) or next(self._sounds_decoded) <= SOUNDS_WORTH_PROCESSES:
            target[...] = decode_sound(stretch)
            return
        try:
            target[...] = in_process(decode_sound, stretch, wait=False)
        except Crashed:
            raise Unreadable("has sound that crashes the decoder") from None
