"""DALI's rule for epochs, for the drop-in iterators.

One pipeline with the user's own seeds runs through all epochs, which DALI's iterator counts. Here
that pipeline can leave the GPU and come back where it was, unnoticed by the iterator.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from nvidia.dali import Pipeline

from .._core.interrupts import uninterrupted
from .._core.source import SpareParts
from .._core.warn import warn
from .._dali.failures import GOES_ON, translated
from .._dali.private import iterator as private
from .._dali.private.blueprint import Blueprint, python_part, retire, successor_of
from .._dali.private.feeding import fed_half
from .._dali.private.running import destroy
from .fingerprints import Fingerprints
from .runner import BuildContext, Run, Runner, Saved, require_settings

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


def adopt_object(name: str, original: Pipeline) -> "RestartablePipeline":
    """Build a pipeline to learn its readers, as DALI's iterator does, and free it again."""
    # A second iterator over the same object goes on where the first stopped, as in DALI.
    pipeline: RestartablePipeline | None = successor_of(original)
    if pipeline is not None:
        pipeline.runner.name = name
        return pipeline
    require_settings(name, original)
    part = python_part(original)
    private.build_for_iterator(original)
    if part or private.has_started(original):
        warn(
            f'The pipeline of "{name}" has {part or "batches under way"}, which DALI cannot '
            "serialise, so it stays on the GPU while others run, and its memory is not freed. "
            "Pass a factory in its place: partial(my_pipeline, batch_size=8, ...)."
        )
        return RestartablePipeline(original, Runner(name, lambda: original), stays=True)
    blueprint = Blueprint.of(original)
    pipeline = RestartablePipeline(original, Runner(name, blueprint), endless=True)
    retire(original, blueprint.graph, successor=pipeline)
    return pipeline


def adopt_factory(name: str, factory: Any, context: BuildContext) -> "RestartablePipeline":
    """The same for the first pipeline of a factory."""
    runner = Runner(name, factory)
    original = runner.new_pipeline(context, factory)
    try:
        endless = python_part(original) is None
        private.build_for_iterator(original)
        pipeline = RestartablePipeline(original, runner, context, endless=endless)
        retire(original, None)
    except BaseException:
        with uninterrupted():
            destroy(original)
        raise
    return pipeline


class RestartablePipeline(private.PipelineProxy):
    """What DALI's iterator drives in place of the user's pipeline. It runs copies of that.

    Attributes:
        stays: It runs the original itself, which never leaves the GPU.
        wake: Asks the manager for a turn, which ends in a call of `resume`.
        peeking: While set, a batch that the iterator releases is kept, and shared again.
        resets: How often the iterator has begun a new epoch.
        has_readers: The pipeline has our video reader, which hands its decoders on.
        budget: The manager's, which that reader fits itself to.
    """

    def __init__(
        self,
        original: Pipeline,
        runner: Runner,
        context: BuildContext | None = None,
        *,
        endless: bool = False,
        stays: bool = False,
    ) -> None:
        """`original` is built. `endless` says that no Python source can end its epochs."""
        super().__init__(original)
        self.runner, self._context, self._endless, self.stays = runner, context, endless, stays
        self.wake: Callable[[], object] = self.resume
        self.peeking = False
        self.resets = 0
        self.has_readers = fed_half(original) is not None
        self.budget: int | None = None
        self.place = Place(private.checkpoint_of(original) if self.wants_checkpoints else None)
        self._seed = secrets.randbits(31) if original.seed is None else original.seed
        self._run: Run | None = None
        self._saved = Saved()
        self._fed_before: tuple[bytes | None, int, int | None] = None, 0, None
        """A checkpoint, and the number and fingerprint of the batches that were fed after it."""

    @property
    def has_checkpoint_at_hand(self) -> bool:
        """Whether `current_checkpoint` would build nothing."""
        return self._run is not None or not self.place.steps

    @property
    def torch_bytes(self) -> int:
        return self._run.torch_bytes if self._run else 0

    def resume(self, spares: SpareParts | None = None) -> Run:
        """Build a copy, unless one runs, and bring it to `place`."""
        if self._run is not None:
            return self._run
        run = self._build()
        self._peeked = self._settled = self._epochs_overlap = False
        self._before_peek: bytes | None = None
        self._taken_at_checkpoint, self._save_at = 0, time.monotonic() + SAVE_SECONDS
        self._run, started = run, time.perf_counter()
        with self._failures():
            if run.readers:
                run.readers.open(self.budget, spares)
            run.pipeline.schedule_run()
            for step, count in self.place.steps:
                for _ in range(count):
                    if step == "reset":
                        self._reset(run)
                    elif run.share() is not None:
                        run.release()
                        run.pipeline.schedule_run()
        self._settled = True  # It is False while a step is under way, and for good if one failed.
        if (seconds := time.perf_counter() - started) > SLOW_REPLAY_SECONDS and self.place.steps:
            self.runner.warn(
                "replay",
                f"took {seconds:.0f} s to come back, and will take longer each time: DALI has no "
                "checkpoint for its pipeline, so all epochs so far are read again. Give it a "
                "manager whose memory_budget keeps it live, or use manager.add(), which reads at "
                "most one epoch again.",
            )
        checkpoint, count, fingerprint = self._fed_before
        if checkpoint is self.place.checkpoint:
            self.runner.check_fed(run, 0, count, fingerprint)
        return run

    def park(self, keep: SpareParts | None = None) -> None:
        """Free the running copy, and remember where it stood."""
        run = self._run
        if run is None or self.stays:
            return

        def wait_for_copies() -> None:
            if run.pipeline.device_id is not None and torch.cuda.is_initialized():
                torch.cuda.synchronize(run.pipeline.device_id)

        try:
            # An error in a prefetched batch can prevent this. The last checkpoint then serves.
            with suppress(RuntimeError):
                self._save(run)
        finally:
            start, stop = self._taken_at_checkpoint, len(run.fed)
            self._fed_before = self.place.checkpoint, stop - start, run.fed.of(start, stop)
            self._run = None
            run.close(keep, wait_for_copies)

    def rewind(self, place: Place) -> None:
        """Go back to an earlier place. A pipeline that stays on the GPU cannot."""
        if place is not self.place and not self.stays:
            self.park()
            self.place = place

    # DALI's iterator calls the methods from here on.

    def share_outputs(self) -> Any:
        run = self._run or self._wake()
        if run.outputs is not None and self._peeked:
            return run.outputs
        self.release_outputs()
        with self._failures():
            if self.peeking or run.pipeline.empty():
                self._save(run)
            if self.peeking and self.wants_checkpoints:
                self._before_peek = private.checkpoint_of(run.pipeline)
            self._settled = False
            run.share()
            self._settled, self._peeked = True, self.peeking
        if run.outputs is None:
            self.place = self.place.after("stop")
            raise StopIteration
        return run.outputs

    def release_outputs(self) -> None:
        run = self._run
        if run is None or run.outputs is None or self.peeking:
            return
        with self._failures():
            self._settled = False
            run.release()
            run.pipeline.schedule_run()
            self.place = self.place.after("batch")
            self._settled = True
            if time.monotonic() > self._save_at:
                self._save(run)

    def reset(self) -> None:
        self.resets += 1
        if self._endless:
            return
        if (run := self._run) is not None:
            with self._failures():
                self._save(run)
                self._settled = False
                self._reset(run)
                self._settled = True
        self.place = self.place.after("reset")

    def current_checkpoint(self) -> bytes:
        if self.place.checkpoint is not None and not self.place.steps:
            return self.place.checkpoint
        run = self._run or self._wake()
        held = self._before_peek if run.outputs is not None else None
        return held or private.checkpoint_of(run.pipeline)

    def _wake(self) -> Run:
        self.wake()
        return self.resume()

    def _build(self) -> Run:
        if self.stays:
            return Run(self.original, Saved(), False, Fingerprints())
        checkpoint = self.place.checkpoint
        files = None if self.place == Place() else self._saved.files
        run = self.runner.build(
            self._context,
            replace(self._saved, checkpoint=checkpoint, files=files),
            lambda graph, _: graph.set_seed(self._seed),
            needs_checkpoints=self.wants_checkpoints or checkpoint is not None,
        )
        self._saved = run.began
        return run

    def _reset(self, run: Run) -> None:
        drained = run.pipeline.empty() and run.outputs is None
        if private.has_run_dry(run.pipeline):
            # DALI counts batches still queued as the new epoch's, which falsifies checkpoints.
            self._epochs_overlap = not drained
        run.pipeline.reset()
        if drained:
            run.pipeline.schedule_run()

    def _save(self, run: Run) -> None:
        """Replace the steps so far by a checkpoint, where DALI's would be right."""
        after_batch = bool(self.place.steps) and self.place.steps[-1][0] == "batch"
        is_true = self._settled and run.outputs is None and not self._epochs_overlap
        if run.checkpoints and after_batch and is_true:
            self.place = Place(private.checkpoint_of(run.pipeline))
            self._taken_at_checkpoint, self._save_at = run.taken, time.monotonic() + SAVE_SECONDS

    def _failures(self) -> AbstractContextManager[None]:
        fix = "Its pipeline cannot be built again, so make a new one." if self.stays else GOES_ON
        return translated(self.runner.name, "failed", fix)
