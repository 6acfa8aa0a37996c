"""The runner of a user's DALI graph: it builds the graph again and again, and frees each build.

What an epoch is, it leaves to one of two rules. `loader_epochs.py` has ours, for the manager's
loaders, and `iterator_epochs.py` has DALI's, for the drop-in iterators.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from nvidia.dali import Pipeline

from .._core.arguments import call_with, required_parameters
from .._core.interrupts import clear_frames, uninterrupted
from .._core.source import SpareParts
from .._core.warn import Once
from .._dali.failures import lacks_checkpoint, translated
from .._dali.private import checks, running
from .._dali.private.blueprint import Blueprint
from .._dali.private.feeding import fed_half
from .._dali.private.graph import Graph, avoid_fork_after_cuda
from .._dali.private.seeds import rewritten_seeds
from .._dali.serialized import Reseed
from ..errors import ConfigurationError
from .fingerprints import DIFFERENT_DATA, DIFFERENT_FILES, Fingerprints, fingerprint_of_files

SLOW_BUILD_SECONDS = 2.0

_returned: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


@dataclass(frozen=True)
class BuildContext:
    """What a factory with one required parameter is given.

    Attributes:
        device_id: The GPU's number. None on the CPU, as DALI expects.
        seed: New each epoch and equal across ranks, so it must not be used to split data.
        shard_id: This rank's shard, for a reader's argument of that name.
        num_shards: The number of shards, likewise.
        epoch: The epoch that the pipeline is built for, for schedules such as growing crops.
    """

    device_id: int | None
    seed: int
    shard_id: int
    num_shards: int
    epoch: int = 0


@dataclass(frozen=True)
class Saved:
    """What an earlier build leaves to one that goes on from it."""

    checkpoint: bytes | None = None
    seeds: Sequence[int] = ()
    """The seeds that it used, since a factory may take new ones from a clock."""
    files: int | None = None
    """The fingerprint of the files that its readers were given."""


class Run:
    """One built pipeline.

    Attributes:
        began: Its seeds and files, and the checkpoint from which it was restored.
        checkpoints: Whether a checkpoint of it holds all of its state.
        fed: Fingerprints of the batches that its Python sources have given.
        readers: Our video readers in it, if there are any.
        outputs: The batch that is shared and not yet released.
        taken: The batches that have been released.
    """

    def __init__(
        self, pipeline: Pipeline, began: Saved, checkpoints: bool, fed: Fingerprints
    ) -> None:
        self.pipeline, self.began, self.checkpoints, self.fed = pipeline, began, checkpoints, fed
        self.readers = fed_half(pipeline)
        self.outputs: Any = None
        self.taken = 0
        self._calls_python = running.calls_python(pipeline)

    @property
    def torch_bytes(self) -> int:
        return sum(feed.torch_bytes for feed in self.readers.feeds) if self.readers else 0

    def share(self) -> Any:
        """Wait for the next batch. It is None if a Python source has ended."""
        try:
            if self._calls_python:
                self.outputs = running.wait_for(self.pipeline.share_outputs, self.pipeline)
            else:
                self.outputs = self.pipeline.share_outputs()
        except StopIteration:
            self.outputs = None
        return self.outputs

    def release(self) -> None:
        self.outputs = None
        self.taken += 1
        self.pipeline.release_outputs()

    def close(self, keep: SpareParts | None, wait_for_copies: Callable[[], None]) -> None:
        """Free everything. The copy of the last batch may still be reading DALI's buffers."""
        readers, self.readers = self.readers, None
        with ExitStack() as steps:
            steps.callback(running.destroy, self.pipeline)
            steps.callback(wait_for_copies)
            steps.callback(setattr, self, "outputs", None)
            if readers:
                readers.close(keep)


class Runner:
    """Builds the graph of the loader or iterator `name`, and remembers what builds have shown."""

    def __init__(self, name: str, factory: Callable[..., Any]) -> None:
        self.name = name
        self.factory = factory
        self.takes_context = len(required_parameters(factory)) == 1
        self.once = Once()
        self._checkpoints = True
        """False once a build has shown that an operator has no checkpoint."""

    def build(
        self,
        context: BuildContext | None,
        saved: Saved,
        adjust: Callable[[Graph, Reseed], None],
        reseed: Reseed | None = None,
        *,
        needs_checkpoints: bool = False,
    ) -> Run:
        """Build a new pipeline that goes on from `saved`.

        `reseed` replaces the seeds that are written into the graph. `adjust` is called between
        the graph's definition and its build, with a function that gives further seeds.
        """
        seeds: list[int] = []
        earlier = iter(saved.seeds)

        def seed_for(argument: str, written: Any) -> int:
            seeds.append(next(earlier, reseed(argument, written) if reseed else written))
            return seeds[-1]

        factory, pipeline, fed = self.factory, None, Fingerprints()
        if reseed and isinstance(factory, Blueprint):
            factory = factory.with_seeds(seed_for)
        with translated(self.name, "could not be built", "Correct the pipeline or its data."):
            try:
                with rewritten_seeds(seed_for) as reseeded:
                    pipeline = self.new_pipeline(context, factory)
                    graph = Graph(pipeline, reseeded)
                adjust(graph, seed_for)
                files = fingerprint_of_files(graph.listed_files())
                if None not in (files, saved.files) and files != saved.files:
                    self.warn("files", DIFFERENT_FILES)
                checkpoints = self._checkpoints and graph.supports_checkpoints
                enabled = checkpoints or needs_checkpoints
                began = Saved(saved.checkpoint if enabled else None, seeds, files)
                graph.set_checkpoint(enabled, began.checkpoint)
                graph.watch_inputs(fed.record)
                self._build(graph)
                return Run(pipeline, began, checkpoints, fed)
            except BaseException as error:
                if pipeline is not None:
                    clear_frames(error)
                    with uninterrupted():
                        running.destroy(pipeline)
                if not (self._checkpoints and lacks_checkpoint(error)):
                    raise
        self._checkpoints = False
        return self.build(context, saved, adjust, reseed, needs_checkpoints=needs_checkpoints)

    def new_pipeline(self, context: BuildContext | None, factory: Callable[..., Any]) -> Pipeline:
        """The new, unbuilt pipeline that `factory` returns."""
        given = "a BuildContext" if self.takes_context else "no arguments"
        advice = f"It was called with {given}; bind what else it needs with functools.partial."
        with translated(self.name, "has a factory that raised", advice):
            pipeline = call_with(factory, context) if self.takes_context else factory()
        returned = f'The factory of loader "{self.name}" returned'
        if not isinstance(pipeline, Pipeline):
            raise ConfigurationError(
                f"{returned} {type(pipeline).__name__}, not a DALI pipeline. Return what calling "
                "a @pipeline_def function or a Pipeline class gives."
            )
        checks.check_compatible(pipeline)
        if pipeline in _returned:
            raise ConfigurationError(
                f"{returned} the same pipeline twice. A pipeline does not survive its teardown, "
                "so make a new one inside the factory."
            )
        if not checks.is_fresh(pipeline):
            raise ConfigurationError(
                f"{returned} a pipeline that is already built, so its seeds cannot be set. "
                "Remove build(), run() and start_py_workers()."
            )
        require_settings(self.name, pipeline)
        _returned.add(pipeline)
        return pipeline

    def check_fed(self, run: Run, start: int, stop: int, earlier: int | None) -> None:
        """Warn if those batches of `run` have another fingerprint than in an earlier build."""
        if earlier is not None and run.fed.of(start, stop) not in (None, earlier):
            self.warn("state", DIFFERENT_DATA)

    def warn(self, topic: str, message: str) -> None:
        self.once.warn(topic, f'Loader "{self.name}" {message}')

    def _build(self, graph: Graph) -> None:
        avoid_fork_after_cuda(graph.pipeline)
        started = time.perf_counter()
        graph.pipeline.build()
        seconds = time.perf_counter() - started
        if seconds > SLOW_BUILD_SECONDS and graph.has_dali_video_reader:
            self.once.log(
                "slow build",
                f'"{self.name}" took {seconds:.1f} s to build, and DALI\'s video reader opens '
                "every file again at each turn. `from dali_lifecycle import fn, ops` has one "
                "that does not.",
            )


def require_settings(name: str, pipeline: Pipeline) -> None:
    if (pipeline.max_batch_size or 0) < 1 or (pipeline.num_threads or 0) < 1:
        raise ConfigurationError(
            f'The pipeline of loader "{name}" needs a batch_size and num_threads: '
            "partial(my_pipeline, batch_size=8, num_threads=4)."
        )
