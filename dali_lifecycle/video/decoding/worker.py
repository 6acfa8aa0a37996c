"""The threads that decode: each takes a task, fills slots with its frames, and takes the next."""

import itertools
import queue
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Protocol

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter

from ..._core.interrupts import unpin
from ..._dali.failures import cause_of
from ...errors import LifecycleError, OutOfMemoryError
from ..planning.requests import DecodeRequest
from ..planning.runs import plan_runs, split_off
from ..storage import Unreadable
from .assignment import DecoderSpec
from .driver import Copier, new_copier, use_device
from .files import VideoFiles
from .frames import FrameFormat, HostFrames, planar
from .hardware import Found, HardwareDecoder, packets_a_restart
from .health import FileHealth
from .reader import Changed, PacketReader
from .software import SoftwareDecoder
from .staging import Cancelled, DecodedFrames, Staging

FAILED_SHORTCUT_COST = 10
"""A failure has the decoder made anew, so it counts against so many successes."""


@dataclass(eq=False)
class Task:
    """A request's frames, or those of them that one decoder takes."""

    request: DecodeRequest
    frames: list[int]
    needs: DecoderSpec | None
    """None for the CPU."""
    plain: bool = False
    """A hardware decoder has failed it while taking shortcuts."""


class Dispatcher(Protocol):
    """A worker's view of its pool."""

    device: torch.device
    files: VideoFiles
    health: FileHealth
    staging: Staging
    call_bytes: int
    least_frames: int

    def publish(self, worker: "DecodeWorker") -> None: ...

    def add_urgent(self, worker: "DecodeWorker", task: Task) -> None: ...

    def finish(self, worker: "DecodeWorker", task: Task) -> None: ...

    def decoder_made(self, worker: "DecodeWorker") -> None: ...


class DecodeWorker:
    """The thread starts with the first task."""

    def __init__(self, pool: Dispatcher) -> None:
        self.task: Task | None = None
        self.filling: DecodedFrames | None = None
        self.stopped = False
        self._pool = pool
        self._has_device = False
        self._inbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="dali-lifecycle decode", daemon=True)

    def give(self, task: Task) -> None:
        """Raises `RuntimeError` if the system refuses a thread."""
        if self._thread.ident is None:
            self._thread.start()
        self.task = task
        self._inbox.put(task)

    def stop(self) -> None:
        self.stopped = True
        self._inbox.put(None)

    def join(self, seconds: float) -> bool:
        if self._thread.ident is not None:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _check_stop(self) -> None:
        if self.stopped:
            raise Cancelled

    def _run(self) -> None:
        try:
            while (task := self._inbox.get()) is not None and not self.stopped:
                self._serve(task)
                self._pool.finish(self, task)
        finally:
            self._close()

    def _serve(self, task: Task) -> None:
        request = task.request
        try:
            if not self._has_device:
                use_device(self._pool.device)
                self._has_device = True
            with suppress(Changed):
                return self._attempt(task)
            self._attempt(task)
        except Cancelled:
            pass
        except Unreadable as error:
            request.faults |= {} if self.stopped else dict.fromkeys(task.frames, str(error))
        except BaseException as error:
            unpin(error)
            if not self.stopped:
                request.error = error

    def _attempt(self, task: Task) -> None:
        pool, video = self._pool, task.request.video
        try:
            with pool.files.open(video.path, video.info, self._check_stop) as reader:
                count = split_off(reader.table, task.frames, pool.least_frames)
                if count < len(task.frames):
                    rest, task.frames = task.frames[count:], task.frames[:count]
                    pool.add_urgent(self, replace(task, frames=rest))
                self._decode(task, reader)
        finally:
            if self.filling is not None and not self.stopped:
                pool.staging.give_back([self.filling.memory])
            self.filling = None

    def _take_slot(self, task: Task, form: FrameFormat) -> DecodedFrames:
        memory = self._pool.staging.take(form, self._check_stop)
        self.filling = DecodedFrames(task.request, form, memory)
        return self.filling

    def _publish(self, copier: Copier) -> None:
        if self.filling is not None:
            copier.hand_on()
            self._pool.publish(self)

    def _decode(self, task: Task, reader: PacketReader) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError


class SoftwareWorker(DecodeWorker):
    """Collects frames in host memory, and takes a slot only to upload them."""

    def __init__(self, pool: Dispatcher) -> None:
        super().__init__(pool)
        self._copier: Copier | None = None
        self._decoder: SoftwareDecoder | None = None
        self._reformatter = VideoReformatter()
        self._held = HostFrames()

    def _decode(self, task: Task, reader: PacketReader) -> None:
        if self._copier is None or self._decoder is None:
            self._copier = new_copier(self._pool.device)
            self._decoder = SoftwareDecoder(self._check_stop)
        copier, staging, held = self._copier, self._pool.staging, self._held
        held.numbers = []

        def upload() -> None:
            if held.numbers:
                data = held.finish()
                frames = self._take_slot(task, held.format)
                frames.numbers, held.numbers = held.numbers, []
                copier.upload(frames.memory.data_ptr(), data.ctypes.data, data.size)
                self._publish(copier)

        def deliver(number: int, frame: av.VideoFrame) -> None:
            frame, form = planar(frame, reader.table.info, self._reformatter)
            if form != held.format or len(held.numbers) == staging.capacity(form):
                upload()
            if not held.numbers:
                held.begin(form, staging.capacity(form))
            held.add(number, frame)

        faults = self._decoder.decode(reader, task.frames, deliver)
        upload()
        task.request.faults |= faults

    def _close(self) -> None:
        self._decoder, self._held = None, HostFrames()
        if self._copier is not None:
            self._copier.close()


class HardwareWorker(DecodeWorker):
    """Holds one decoder at a time, and passes whatever that fails on to the CPU."""

    def __init__(self, pool: Dispatcher, specs: tuple[DecoderSpec, ...]) -> None:
        super().__init__(pool)
        self.specs = specs
        self.decoder: HardwareDecoder | None = None
        self.is_warm = False
        """The driver has made a decoder for it."""
        self.abandoned = False

    def can_take(self, task: Task) -> bool:
        return task.needs is not None and any(spec.covers(task.needs) for spec in self.specs)

    def _decode(self, task: Task, reader: PacketReader) -> None:
        pool, table = self._pool, reader.table
        # The file as it is now may differ from what was planned for.
        needs = None if table.info.cpu_reason else DecoderSpec.least(table.info)
        spec = next((spec for spec in self.specs if needs and spec.covers(needs)), None)
        runs = plan_runs(table, task.frames, packets_a_restart(table.info))
        if spec is None or any(run.outputs is None for run in runs):
            return pool.add_urgent(self, replace(task, needs=None))
        scores, codec = pool.health.shortcuts, table.info.codec
        call_bytes = None if task.plain or scores[codec] < 0 else pool.call_bytes
        try:
            decoder = self._decoder_for(spec)
            form = FrameFormat.of(table.info)
            for run in runs:
                found = decoder.decode(reader, run, call_bytes, self._check)
                self._stage(task, form, found, decoder.copier)
            self._publish(decoder.copier)
            scores[codec] += -FAILED_SHORTCUT_COST if task.plain else call_bytes is not None
        except Cancelled:
            raise
        except Exception as error:
            self._drop_decoder()
            self._check_stop()
            if isinstance(error, Unreadable | LifecycleError | OSError):
                raise
            if "out of memory" in str(error).lower().replace("_", " "):
                raise OutOfMemoryError(
                    f"The GPU has no memory for a video decoder: {cause_of(error)}. Free some, or "
                    "set a memory_budget; the loader will go on from the same batch."
                ) from error
            if call_bytes is not None:
                # No standard asks a decoder to show or stamp the frames of joined packets.
                return pool.add_urgent(self, replace(task, plain=True))
            pool.health.refuse(task.request.video.path, cause_of(error))
            pool.add_urgent(self, replace(task, needs=None))

    def _stage(self, task: Task, form: FrameFormat, found: Iterable[Found], copier: Copier) -> None:
        """Copy frames into slots."""
        size, capacity = form.nbytes, self._pool.staging.capacity(form)
        for numbers, sources in found:
            while numbers:
                frames = self.filling or self._take_slot(task, form)
                count = min(len(numbers), capacity - len(frames.numbers))
                start = len(frames.numbers) * size
                if form.truncated:
                    for at, source in zip(itertools.count(start, size), sources[:count]):
                        _copy_upper_bytes(frames.memory[at : at + size], source, copier)
                else:
                    start += frames.memory.data_ptr()
                    targets = range(start, start + count * size, size)
                    copier.copy(targets, sources[:count], [size] * count)
                frames.numbers += numbers[:count]
                del numbers[:count], sources[:count]
                if len(frames.numbers) == capacity:
                    self._publish(copier)

    def _check(self) -> None:
        self._check_stop()
        if not self.is_warm:
            self.is_warm = True
            self._pool.decoder_made(self)

    def _decoder_for(self, spec: DecoderSpec) -> HardwareDecoder:
        if self.decoder is None or not self.decoder.spec.covers(spec):
            self._drop_decoder()
            self.decoder = HardwareDecoder(spec, self._pool.device)
        return self.decoder

    def _drop_decoder(self) -> None:
        decoder, self.decoder = self.decoder, None
        if decoder is not None:
            decoder.close()

    def _close(self) -> None:
        """The pool closes the decoder or hands it over, unless it has given this worker up."""
        if self.abandoned:
            self._drop_decoder()


def _copy_upper_bytes(target: torch.Tensor, address: int, copier: Copier) -> None:
    """From samples of 16 bits, whose upper bits hold the value."""
    layout = {"shape": (len(target), 2), "typestr": "|u1", "data": (address, False), "version": 3}
    if not target.is_cuda:
        target.numpy()[:] = np.asarray(SimpleNamespace(__array_interface__=layout))[:, 1]
        return
    with torch.cuda.stream(torch.cuda.ExternalStream(copier.handle, target.device)):
        source = SimpleNamespace(__cuda_array_interface__=layout)
        target.copy_(torch.as_tensor(source, device=target.device)[:, 1])
