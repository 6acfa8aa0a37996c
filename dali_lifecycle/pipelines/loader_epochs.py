"""Our rule for epochs, for the manager's loaders.

Each epoch gets a new pipeline with new seeds, whose endless stream of samples is cut at the
epoch's end. A batch comes with a bookmark, from which another build goes on.
"""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import nvidia.dali
import torch
from nvidia.dali import Pipeline

from .._core.arguments import whole_number
from .._core.epochs import Bookmark, Cursor, EpochSize, epoch_size_of
from .._core.interrupts import clear_frames, uninterrupted
from .._core.seeds import derive
from .._core.source import Identity, Placement, SpareParts
from .._dali.failures import GOES_ON, translated
from .._dali.private.blueprint import Blueprint, python_part, retire
from .._dali.private.graph import Graph
from .._dali.serialized import Reseed
from ..errors import ConfigurationError, DeviceError, PipelineError
from .batch_format import BatchFormat
from .external_sources import end_with_epoch
from .runner import BuildContext, Run, Runner, Saved, require_settings


class FactorySource:
    """Meets the `Source` protocol for a pipeline, or a callable that returns unbuilt ones."""

    kind = "factory"

    def __init__(
        self,
        name: str,
        factory: Pipeline | Callable[..., Any],
        outputs: Sequence[str] | None,
        ragged: Sequence[str],
        reader_name: str | None,
        epoch_size: int | None,
    ) -> None:
        if not callable(factory) and not isinstance(factory, Pipeline):
            raise ConfigurationError(
                f'The source of loader "{name}" must be a VideoSource, a ClipSource, a DALI '
                f"pipeline or a factory that returns one, not {type(factory).__name__}. A torch "
                "Dataset goes into a DatasetSource."
            )
        if epoch_size is not None and reader_name is not None:
            raise ConfigurationError("reader_name and epoch_size both define the epoch. Pass one.")
        self.identity: Identity = {}
        self._name = name
        self._format = BatchFormat(name, outputs, ragged)
        self.ragged = self._format.ragged
        self._reader_name = reader_name
        self._epoch_size = None if epoch_size is None else whole_number("epoch_size", epoch_size, 1)
        made = _blueprint_of(name, factory) if isinstance(factory, Pipeline) else factory
        self._runner = Runner(name, made)
        self.takes_spares = isinstance(made, Blueprint) and bool(made.wirings)
        """Whether it has our video reader. Of a function's pipelines, only a build shows that."""
        self._data_size: int | None = None
        self._iterators: list[Any] = []
        """Those that the external sources of the last build read."""

    def size(self, placement: Placement) -> None:
        return None

    def estimate(self, placement: Placement) -> None:
        return None

    def open(
        self, placement: Placement, cursor: Cursor, spares: SpareParts | None = None
    ) -> "FactoryStream":
        shards = min(placement.ranks, self._data_size or placement.ranks)
        try:
            return self._open(placement, cursor, shards, spares)
        except (PipelineError, ConfigurationError) as error:
            size_unknown = self._runner.takes_context and self._data_size is None
            if not (size_unknown and "requested number of shards" in str(error)):
                raise
        # A reader refuses fewer samples than shards. Unsharded, it tells how many it has.
        self._open(placement, Cursor(cursor.epoch), 1, None).close()
        return self._open(placement, cursor, min(shards, self._data_size or shards), spares)

    def _open(
        self, placement: Placement, cursor: Cursor, shards: int, spares: SpareParts | None
    ) -> "FactoryStream":
        epoch_seed = derive("epoch", placement.seed, cursor.epoch)
        context = BuildContext(
            placement.device.index, epoch_seed, placement.rank % shards, shards, cursor.epoch
        )

        def reseed(argument: str, written: int | None) -> int:
            # Ranks must agree on the order that they split, and on nothing else.
            rank = None if argument == "shuffle_after_epoch_seed" else placement.rank
            return derive(argument, epoch_seed, written, rank)

        saved = _saved_in(cursor.bookmark or {}, placement.rank)
        run = self._runner.build(context, saved, partial(self._adjust, placement, cursor), reseed)
        try:
            size = self._given_size(run.pipeline, placement)
            if size is None:
                size = self._readers_size(run.pipeline, placement, shards)
            elif placement.ranks > 1 and not self._runner.takes_context:
                self._warn_of_sharding("takes no BuildContext")
            self.takes_spares = run.readers is not None
            if run.readers:
                run.readers.gives_torch = True
                run.readers.open(placement.budget, spares)
        except BaseException as error:
            clear_frames(error)
            with uninterrupted():
                run.close(None, wait_for_copies=lambda: None)
            raise
        return FactoryStream(self._runner, run, placement, size, self._format, cursor)

    def _adjust(self, placement: Placement, cursor: Cursor, graph: Graph, seed_for: Reseed) -> None:
        """Fit a graph to its epoch and its device, before it is built."""
        graph.set_seed(seed_for("seed", graph.pipeline.seed))
        graph.set_epoch(cursor.epoch, seed_for("shuffle_after_epoch_seed", None))
        self._warn_of_hidden_state(graph)
        self._warn_of_another_release(graph, cursor)
        self._format.check_count(graph.outline.output_count)
        self._set_device(graph, placement.device)
        if (size := self._given_size(graph.pipeline, placement)) is not None:
            for external in graph.external_sources:
                end_with_epoch(external, size)

    def _set_device(self, graph: Graph, device: torch.device) -> None:
        uses_gpu, asked = graph.outline.uses_gpu, graph.pipeline.device_id
        if device.type == "cpu" and uses_gpu:
            raise DeviceError(
                f'The pipeline of loader "{self._name}" has GPU operators, but the manager is '
                'on the CPU, as it is when torch finds no GPU or driver. Use device="cpu" '
                "operators, or find what is missing with `dali-lifecycle doctor`."
            )
        if device.type != "cpu" and asked not in (None, device.index):
            raise DeviceError(
                f'The pipeline of loader "{self._name}" has device_id={asked}, but '
                f"the manager is on {device}. Take a BuildContext and pass on its device_id."
            )
        if device.type == "cpu" or uses_gpu:
            graph.set_device(device.index if uses_gpu else None)

    def _given_size(self, pipeline: Pipeline, placement: Placement) -> EpochSize | None:
        if self._epoch_size is None:
            return None
        batch_size, drop = pipeline.max_batch_size, placement.drop_last
        return epoch_size_of(self._epoch_size, batch_size, 0, 1, drop_last=drop, pad=False)

    def _readers_size(self, pipeline: Pipeline, placement: Placement, offered: int) -> EpochSize:
        """`offered` is the number of shards that the factory was told."""
        size, shard, shards = _epoch_reader(self._name, pipeline.reader_meta(), self._reader_name)
        if self._data_size not in (None, size):
            raise PipelineError(
                f'The reader of loader "{self._name}" has {size} samples, but had '
                f"{self._data_size} before. Restore the data, or add a new loader for it."
            )
        self._data_size = size
        batch_size, drop = pipeline.max_batch_size, placement.drop_last
        if shards == offered == size < placement.ranks and self._runner.takes_context:
            # More ranks than samples: the first ranks have one each, and the others repeat them.
            repeats = placement.rank >= shards
            empty = (repeats and not placement.pad_shards) or (drop and batch_size > 1)
            samples = 0 if empty else 1
            return EpochSize(size, batch_size, samples, padding=samples if repeats else 0)
        if shards == 1 < offered:
            self._warn_of_sharding("does not shard its reader")
        pad = placement.pad_shards and placement.ranks > 1
        return epoch_size_of(size, batch_size, shard, shards, drop_last=drop, pad=pad)

    def _warn_of_sharding(self, fault: str) -> None:
        self._runner.warn(
            "sharding",
            f"{fault}, so every rank reads the same samples, and epochs are not exact. "
            "Take a BuildContext, and pass on its shard_id and num_shards.",
        )

    def _warn_of_hidden_state(self, graph: Graph) -> None:
        externals, earlier = graph.external_sources, self._iterators
        self._iterators = [each.source for each in externals if isinstance(each.source, Iterator)]
        if any(new is old for new in self._iterators for old in earlier):
            self._runner.warn(
                "state",
                "reads the same iterator in every build, so a rebuild loses what was prefetched "
                "and samples vanish at a switch. Make the iterator inside the factory.",
            )
        if any(external.is_function and not external.takes_argument for external in externals):
            self._runner.warn(
                "state",
                "has an external_source callback without arguments, whose state cannot be "
                "restored, so samples may repeat or vanish at a switch. Compute each sample from "
                "a SampleInfo argument.",
            )
        if graph.has_fixed_seeds:
            self._runner.warn(
                "seeds",
                "uses a seeded operator that was made outside the factory, so every epoch repeats "
                "its draws. Make the operator inside the factory.",
            )

    def _warn_of_another_release(self, graph: Graph, cursor: Cursor) -> None:
        """Only `shuffle_after_epoch` is known to differ between releases. Others get a log line."""
        release = (cursor.bookmark or {}).get("dali")
        if not release or release == nvidia.dali.__version__:
            return
        replay = (
            f'Loader "{self._name}" resumes a state that was saved in mid-epoch under DALI '
            f"{release}, and reads the epoch again under {nvidia.dali.__version__}."
        )
        if graph.shuffles_after_epoch:
            self._runner.once.warn(
                "release",
                f"{replay} shuffle_after_epoch may give another order there, so samples may "
                "repeat or vanish in this epoch. Resume under the same DALI, "
                f"or start at an epoch's top with set_epoch({cursor.epoch}).",
            )
        else:
            self._runner.once.log("release", f"{replay} That is exact if both draw alike.")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterators": []}


class FactoryStream:
    """Meets the `Stream` protocol for one epoch of a built pipeline."""

    spans_epochs = False

    def __init__(
        self,
        runner: Runner,
        run: Run,
        placement: Placement,
        size: EpochSize,
        batch_format: BatchFormat,
        cursor: Cursor,
    ) -> None:
        self.size = size
        self._runner, self._run, self._format = runner, run, batch_format
        self._placement, self._cursor = placement, cursor
        self._position = self._built_at = 0 if run.began.checkpoint is None else cursor.position
        self._scheduled = False
        self._later_error: Exception | None = None
        """What a callback raised for a prefetched batch. The batches before that one are good."""
        self._copied: torch.cuda.Event | None = None

    @property
    def torch_bytes(self) -> int:
        return self._run.torch_bytes

    def busy_seconds(self) -> dict[str, float]:
        """By stage, for the video reader that has worked longest in it."""
        feeds = self._run.readers.feeds if self._run.readers else []
        stages = (stage for feed in feeds for stage in feed.busy_seconds().items())
        return dict(sorted(stages, key=lambda stage: stage[1]))

    def start(self) -> None:
        with self._failures():
            # Without a checkpoint, the way to a position leads through the batches before it.
            while self._position < self._cursor.position:
                self._take()
                self._finish()
            self._prefetch()
        match self._cursor.bookmark:
            case {"rank": self._placement.rank, "fed": [int(start), int(stop), int(earlier)]}:
                first = self._built_at
                self._runner.check_fed(self._run, start - first, stop - first, earlier)

    def read(self) -> tuple[Any, Bookmark | None]:
        with self._failures():
            batch = self._format.copy(self._take(), self.size.size_of_batch(self._position))
            if self._placement.device.type == "cuda":
                self._copied = torch.cuda.current_stream(self._placement.device).record_event()
            bookmark = self._bookmark()
            self._finish()
            return batch, bookmark

    def close(self, keep: SpareParts | None = None) -> None:
        self._later_error = None
        self._run.close(keep, self._copied.synchronize if self._copied else lambda: None)

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._run.pipeline.schedule_run()

    def _prefetch(self) -> None:
        if self._run.pipeline.exec_async and self._position < self.size.batches:
            self._schedule()

    def _take(self) -> Any:
        if self._later_error is not None and self._run.pipeline.empty():
            raise self._later_error
        self._schedule()
        outputs, wanted = self._run.share(), self.size.size_of_batch(self._position)
        if (found := min(map(len, outputs or ()), default=0)) < wanted:
            raise PipelineError(
                f'The pipeline of loader "{self._placement.name}" gave {found} samples for batch '
                f"{self._position}, where an epoch of {self.size.samples} needs {wanted}. Check "
                "epoch_size=, and that only the source's last batch is short."
            )
        return outputs

    def _finish(self) -> None:
        self._run.release()
        self._position += 1
        if self._later_error is None:
            self._scheduled = False
            try:
                self._prefetch()
            except Exception as error:
                self._later_error = error

    def _bookmark(self) -> Bookmark | None:
        run, following = self._run, self._position + 1
        if following == self.size.batches:
            return None
        bookmark: Bookmark = {"rank": self._placement.rank, "dali": nvidia.dali.__version__}
        bookmark["seeds"] = list(run.began.seeds)
        if run.began.files is not None:
            bookmark["files"] = run.began.files
        if run.checkpoints:
            bookmark["checkpoint"] = base64.b64encode(run.pipeline.checkpoint()).decode()
        # A rebuild is fed some batches again: the prefetched one or, in a replay, all so far.
        start, stop = (following, following + 1) if run.checkpoints else (0, following)
        if (fed := run.fed.of(start - self._built_at, stop - self._built_at)) is not None:
            bookmark["fed"] = [start, stop, fed]
        return bookmark

    def _failures(self) -> AbstractContextManager[None]:
        return translated(self._placement.name, f"failed at batch {self._position}", GOES_ON)


def _saved_in(bookmark: Bookmark, rank: int) -> Saved:
    """Another rank's bookmark does not serve, and neither does another release's checkpoint."""
    if bookmark.get("rank") != rank:
        return Saved()
    checkpoint, seeds = None, bookmark.get("seeds")
    if bookmark.get("dali") == nvidia.dali.__version__:
        with suppress(KeyError, TypeError, ValueError):
            checkpoint = base64.b64decode(bookmark["checkpoint"], validate=True)
    return Saved(
        checkpoint, seeds if isinstance(seeds, list | tuple) else (), bookmark.get("files")
    )


def _blueprint_of(name: str, pipeline: Pipeline) -> Blueprint:
    """A factory that makes copies of a pipeline object. If the object is built, it is freed."""
    require_settings(name, pipeline)
    with translated(name, "could not be serialised", "Correct the pipeline, or pass a factory."):
        if part := python_part(pipeline):
            raise ConfigurationError(
                f'Loader "{name}" was given a pipeline with {part}, which cannot be built again '
                "after a teardown. Pass a factory that makes it: "
                "partial(my_pipeline, batch_size=8, ...)."
            )
        blueprint = Blueprint.of(pipeline)
        retire(pipeline, blueprint.graph)
    return blueprint


def _epoch_reader(loader: str, meta: Mapping[str, Any], wanted: str | None) -> tuple[int, int, int]:
    """The size, shard and number of shards of the reader that defines an epoch.

    Readers that agree, as of images and their masks, count as one.
    """
    readers = {
        name: (reader["epoch_size"], reader["shard_id"], reader["number_of_shards"])
        for name, reader in meta.items()
    }
    chosen = {reader for name, reader in readers.items() if wanted in (None, name)}
    if len(chosen) == 1:
        return chosen.pop()
    sizes = ", ".join(f'"{name}" ({size} samples)' for name, (size, _, _) in readers.items())
    if wanted is not None:
        fault = f'no reader named "{wanted}"; it has {sizes or "none"}'
        fix = "Pass the reader's name= as reader_name"
    elif readers:
        fault = f"readers that disagree: {sizes}"
        fix = "Pass reader_name= to add() to say which one defines an epoch"
    else:
        fault = "no reader to tell how long an epoch is"
        fix = "Pass epoch_size=, this rank's number of samples, to add()"
    raise ConfigurationError(f'The pipeline of loader "{loader}" has {fault}. {fix}.')
