"""A pipeline that can leave the GPU and come back where it was, unnoticed by DALI's iterator."""

import secrets
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from nvidia.dali import Pipeline

from .._core.interrupts import uninterrupted
from .._core.seeds import KeptSeeds
from .._core.source import SpareParts
from .._dali import private
from .._dali.failures import GOES_ON, lacks_checkpoint, translated
from .._dali.private import iterator as internals
from .._dali.serialized import with_iterator_data
from ..errors import LifecycleWarning
from ..pipelines.epoch_reader import BuildWatch
from ..pipelines.fingerprints import (
    DIFFERENT_DATA,
    DIFFERENT_FILES,
    Fingerprints,
    fingerprint_of_files,
)

SAVE_SECONDS = 2.0
"""A teardown takes a checkpoint. Those in between limit what is read again after an error."""
SLOW_REPLAY_SECONDS = 10.0

Step = Literal["batch", "stop", "reset"]


@dataclass(frozen=True)
class Place:
    """Where a pipeline stands: a checkpoint, or its beginning, and the steps taken since."""

    checkpoint: bytes | None = None
    steps: tuple[tuple[Step, int], ...] = ()
    """Each step, and how often it came in a row."""

    def after(self, step: Step) -> "Place":
        if self.steps and self.steps[-1][0] == step:
            return Place(self.checkpoint, (*self.steps[:-1], (step, self.steps[-1][1] + 1)))
        return Place(self.checkpoint, (*self.steps, (step, 1)))


class RestartablePipeline(internals.PipelineProxy):
    """Runs copies of the user's pipeline, which `make` returns unbuilt.

    Without `make` it runs the original itself, which then never leaves the GPU.

    Attributes:
        name: The iterator that it belongs to, for messages.
        wake: Asks the manager for a turn, which ends in a call of `resume`.
        peeking: While set, a batch that the iterator releases is kept, and shared again.
        resets: How often the iterator has begun a new epoch.
        wants_checkpoints: The user made the pipeline with `enable_checkpointing=True`.
        has_readers: The pipeline has our video reader, which hands its decoders on.
        budget: The manager's, which that reader fits itself to.
    """

    def __init__(
        self, name: str, original: Pipeline, make: Callable[[], Pipeline] | None, *, endless: bool
    ) -> None:
        """`original` is built. `endless` says that no Python source can end its epochs."""
        super().__init__(original)
        self.name = name
        self.wake: Callable[[], None] = self.resume
        self.peeking = False
        self.resets = 0
        self.has_readers = private.fed_half(original) is not None
        self.budget: int | None = None
        self._watch = BuildWatch()
        self._make = make
        self._endless = endless
        self._seed = secrets.randbits(31) if original.seed is None else original.seed
        self._operator_seeds: list[int] = []
        self.wants_checkpoints = internals.wants_checkpoints(original)
        self._can_checkpoint = make is not None
        self.place = Place(internals.checkpoint_of(original) if self.wants_checkpoints else None)
        self._run: _Run | None = None
        self._fed_before: tuple[bytes | None, int, int | None] | None = None
        """A checkpoint, and the number and fingerprint of the batches that were fed after it."""
        self._files: int | None = None
        """The fingerprint of the files that the last copy's readers were given."""
        self._warned: set[str] = set()

    @property
    def stays(self) -> bool:
        return self._make is None

    @property
    def has_checkpoint_at_hand(self) -> bool:
        """Whether `checkpoint_with` would build nothing."""
        return self._run is not None or not self.place.steps

    @property
    def torch_bytes(self) -> int:
        readers = private.fed_half(self._run.pipeline) if self._run else None
        return readers.torch_bytes if readers else 0

    def resume(self, spares: SpareParts | None = None) -> None:
        """Build a copy, and bring it to `place`."""
        if self._run is not None:
            return
        with translated(self.name, "could not be built", "Correct the pipeline or its data."):
            run = self._run = self._build()
        started = time.perf_counter()
        with self._failures():
            if readers := private.fed_half(run.pipeline):
                readers.open(self.budget, spares)
            run.pipeline.schedule_run()
            for step, count in self.place.steps:
                for _ in range(count):
                    run.replay(step)
        run.settled = True
        if (seconds := time.perf_counter() - started) > SLOW_REPLAY_SECONDS and self.place.steps:
            self._warn(
                f"took {seconds:.0f} s to come back, and will take longer each time: DALI has no "
                "checkpoint for its pipeline, so all epochs so far are read again. Give it a "
                "manager whose memory_budget keeps it live, or use manager.add(), which reads at "
                "most one epoch again.",
                topic="replay",
            )
        checkpoint, count, fingerprint = self._fed_before or (None, 0, None)
        if checkpoint is self.place.checkpoint and run.fed.contradict(0, count, fingerprint):
            self._warn(DIFFERENT_DATA, topic="data")

    def park(self, keep: SpareParts | None = None) -> None:
        """Free the running copy, and remember where it stood."""
        run = self._run
        if run is None or self.stays:
            return
        try:
            # An error in a prefetched batch can prevent this. The last checkpoint then serves.
            with suppress(RuntimeError):
                self._save(run)
            if readers := private.fed_half(run.pipeline):
                readers.close(keep)
        finally:
            start, stop = run.taken_at_checkpoint, len(run.fed)
            self._fed_before = self.place.checkpoint, stop - start, run.fed.of(start, stop)
            self._run = None
            run.destroy()

    def rewind(self, place: Place) -> None:
        """Go back to an earlier place. A pipeline that stays on the GPU cannot."""
        if place is not self.place and not self.stays:
            self.park()
            self.place = place

    # DALI's iterator calls the methods from here on.

    def share_outputs(self) -> Any:
        run = self._running()
        if run.outputs is not None and run.peeked:
            return run.outputs
        self.release_outputs()
        with self._failures():
            if self.peeking or run.pipeline.empty():
                self._save(run)
            if self.peeking and self.wants_checkpoints:
                run.checkpoint_before_peek = internals.checkpoint_of(run.pipeline)
            run.settled = False
            run.share()
            run.settled, run.peeked = True, self.peeking
        if run.outputs is None:
            self.place = self.place.after("stop")
            raise StopIteration
        return run.outputs

    def release_outputs(self) -> None:
        run = self._run
        if run is None or run.outputs is None or self.peeking:
            return
        with self._failures():
            run.settled = False
            run.release()
            self.place = self.place.after("batch")
            run.settled = True
            if time.monotonic() > run.save_at:
                self._save(run)

    def schedule_run(self) -> None:
        """Nothing is left to do: `resume`, `release_outputs` and `reset` keep the queue full."""

    def empty(self) -> bool:
        return False

    def reset(self) -> None:
        self.resets += 1
        if self._endless:
            return
        if (run := self._run) is not None:
            with self._failures():
                self._save(run)
                run.settled = False
                run.reset()
                run.settled = True
        self.place = self.place.after("reset")

    def checkpoint_with(self, iterator_data: str) -> bytes:
        checkpoint = self.place.checkpoint
        if checkpoint is None or self.place.steps:
            run = self._running()
            held = run.checkpoint_before_peek if run.outputs is not None else None
            checkpoint = held or internals.checkpoint_of(run.pipeline)
        return with_iterator_data(checkpoint, iterator_data)

    def _running(self) -> "_Run":
        if self._run is None:
            self.wake()
            self.resume()
        assert self._run is not None
        return self._run

    def _build(self) -> "_Run":
        if self._make is None:
            return _Run(self.original)
        pipeline, seeds = None, KeptSeeds(self._operator_seeds)
        try:
            with private.rewritten_seeds(lambda _, written: seeds.keep(written)):
                pipeline = self._make()
                graph = private.Graph(pipeline)
            self._operator_seeds = seeds.used
            self._can_checkpoint &= graph.supports_checkpoints
            before, self._files = self._files, fingerprint_of_files(graph.listed_files())
            if before not in (None, self._files) and self.place != Place():
                self._warn(DIFFERENT_FILES, topic="files")
            graph.set_seed(self._seed)
            enabled = self._can_checkpoint or self.wants_checkpoints
            graph.set_checkpoint(enabled, self.place.checkpoint)
            run = _Run(pipeline)
            graph.watch_inputs(run.fed.record)
            private.avoid_fork_after_cuda(pipeline)
            self._watch.build(self.name, pipeline, graph)
            return run
        except BaseException as error:
            if pipeline is not None:
                with uninterrupted():
                    private.destroy(pipeline)
            if not (self._can_checkpoint and lacks_checkpoint(error)):
                raise
        self._can_checkpoint = False
        return self._build()

    def _save(self, run: "_Run") -> None:
        """Replace the steps so far by a checkpoint, where DALI's would be right."""
        after_batch = bool(self.place.steps) and self.place.steps[-1][0] == "batch"
        if self._can_checkpoint and after_batch and run.has_true_checkpoint:
            self.place = Place(internals.checkpoint_of(run.pipeline))
            run.taken_at_checkpoint = run.taken
            run.save_at = time.monotonic() + SAVE_SECONDS

    def _failures(self) -> AbstractContextManager[None]:
        fix = "Its pipeline cannot be built again, so make a new one." if self.stays else GOES_ON
        return translated(self.name, "failed", fix)

    def _warn(self, message: str, *, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f'"{self.name}" {message}', LifecycleWarning, stacklevel=2)


class _Run:
    """One built pipeline, driven in the order in which DALI's iterator drives it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.fed = Fingerprints()
        self.outputs: Any = None
        """What is shared and not yet released."""
        self.peeked = False
        self.checkpoint_before_peek: bytes | None = None
        self.settled = False
        """False while a step is under way, and for good if one failed."""
        self.taken = self.taken_at_checkpoint = 0
        self.save_at = time.monotonic() + SAVE_SECONDS
        self._epochs_overlap = False
        self._calls_python = private.calls_python(pipeline)

    @property
    def has_true_checkpoint(self) -> bool:
        return self.settled and self.outputs is None and not self._epochs_overlap

    def share(self) -> None:
        """Set `outputs`, unless a Python source has ended the epoch."""
        with suppress(StopIteration):
            self.outputs = private.share_outputs(self.pipeline, interruptible=self._calls_python)

    def release(self) -> None:
        self.outputs = None
        self.taken += 1
        self.pipeline.release_outputs()
        self.pipeline.schedule_run()

    def reset(self) -> None:
        drained = self.pipeline.empty() and self.outputs is None
        if internals.has_run_dry(self.pipeline):
            # DALI counts batches still queued as the new epoch's, which falsifies checkpoints.
            self._epochs_overlap = not drained
        self.pipeline.reset()
        if drained:
            self.pipeline.schedule_run()

    def replay(self, step: Step) -> None:
        if step == "reset":
            self.reset()
            return
        self.share()
        if self.outputs is not None:
            self.release()

    def destroy(self) -> None:
        self.outputs = None
        try:
            if self.pipeline.device_id is not None and torch.cuda.is_initialized():
                # The copy of the last batch may still be reading DALI's buffers.
                torch.cuda.synchronize(self.pipeline.device_id)
        finally:
            private.destroy(self.pipeline)
