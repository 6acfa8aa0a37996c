"""A user's pipeline factory as a source: one new, reseeded pipeline for each epoch."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import nvidia.dali
from nvidia.dali import Pipeline

from .._core.arguments import whole_number
from .._core.cursor import Cursor
from .._core.interrupts import uninterrupted, unpin
from .._core.seeds import KeptSeeds, derive
from .._core.shards import EpochSize, epoch_size_of
from .._core.source import Identity, Placement, SpareParts
from .._dali import private
from .._dali.failures import lacks_checkpoint, translated
from ..errors import ConfigurationError, DeviceError, LifecycleWarning, PipelineError
from .batch_format import BatchFormat
from .calling import BuildContext, call_factory, factory_of, require_settings, takes_context
from .epoch_reader import BuildWatch, choose_reader
from .external_sources import bound
from .fingerprints import DIFFERENT_DATA, DIFFERENT_FILES, Fingerprints, fingerprint_of_files
from .stream import FactoryStream, checkpoint_in, other_release_in, seeds_in

log = logging.getLogger("dali_lifecycle")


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
                f"pipeline or a factory that returns one, not {type(factory).__name__}."
            )
        if epoch_size is not None and reader_name is not None:
            raise ConfigurationError("reader_name and epoch_size both define the epoch. Pass one.")
        self.identity: Identity = {}
        self._watch = BuildWatch()
        self._name = name
        self._format = BatchFormat.of(name, outputs, ragged)
        self._reader_name = reader_name
        self._epoch_size = None if epoch_size is None else whole_number("epoch_size", epoch_size, 1)
        made = factory_of(name, factory) if isinstance(factory, Pipeline) else factory
        self._factory = made
        self.takes_spares = isinstance(made, private.Blueprint) and bool(made.wirings)
        """Whether it has our video reader. Of a function's pipelines, only a build shows that."""
        self._takes_context = takes_context(self._factory)
        self._checkpoints = True
        """False once a build has shown that an operator has no checkpoint."""
        self._data_size: int | None = None
        self._iterators: list[Any] = []
        self._warned: set[str] = set()

    @property
    def ragged(self) -> Sequence[str]:
        return self._format.ragged

    def size(self, placement: Placement) -> None:
        return None

    def estimate(self, placement: Placement) -> None:
        return None

    def open(
        self, placement: Placement, cursor: Cursor, spares: SpareParts | None = None
    ) -> FactoryStream:
        stream = self._open_with_retries(placement, cursor, shards=0)
        self.takes_spares = stream.hands_over
        try:
            stream.open_readers(spares)
        except BaseException:
            with uninterrupted():
                stream.close()
            raise
        return stream

    def _open_with_retries(
        self, placement: Placement, cursor: Cursor, shards: int
    ) -> FactoryStream:
        """`shards=0` is one shard for each rank, or as many as the data allows."""
        try:
            return self._open(placement, cursor, shards)
        except (PipelineError, ConfigurationError) as error:
            if self._checkpoints and lacks_checkpoint(error):
                self._checkpoints = False
                return self._open_with_retries(placement, cursor, shards)
            unsharded = self._takes_context and self._data_size is None and not shards
            if unsharded and "requested number of shards" in str(error):
                # A reader refuses fewer samples than shards. Learn how many shards it can take.
                self._open_with_retries(placement, Cursor(cursor.epoch), shards=1).close()
                return self._open(placement, cursor, 0)
            raise

    def _open(self, placement: Placement, cursor: Cursor, shards: int) -> FactoryStream:
        shards = shards or min(placement.ranks, self._data_size or placement.ranks)
        epoch_seed = derive("epoch", placement.seed, cursor.epoch)
        context = BuildContext(
            placement.device.index, epoch_seed, placement.rank % shards, shards, cursor.epoch
        )

        seeds = KeptSeeds(seeds_in(cursor.bookmark, placement.rank))

        def reseed(argument: str, written: int | None) -> int:
            # Ranks must agree on the order that they split, and on nothing else.
            rank = None if argument == "shuffle_after_epoch_seed" else placement.rank
            return seeds.keep(derive(argument, epoch_seed, written, rank))

        factory = self._factory
        if isinstance(factory, private.Blueprint):
            factory = factory.with_seeds(reseed)
        pipeline = None
        try:
            with translated(self._name, "could not be built", "Correct the factory or its data."):
                with private.rewritten_seeds(reseed) as reseeded:
                    pipeline = call_factory(self._name, factory, context)
                    graph = private.Graph(pipeline)
                graph.set_epoch(
                    cursor.epoch,
                    reseed("seed", pipeline.seed),
                    reseed("shuffle_after_epoch_seed", None),
                )
                self._warn_of_hidden_state(graph, reseeded)
                self._warn_of_another_release(graph, cursor)
                return self._build(pipeline, graph, placement, cursor, context, seeds.used)
        except BaseException as error:
            if pipeline is not None:
                unpin(error)
                with uninterrupted():
                    private.destroy(pipeline)
            raise

    def _build(
        self,
        pipeline: Pipeline,
        graph: private.Graph,
        placement: Placement,
        cursor: Cursor,
        context: BuildContext,
        seeds: list[int],
    ) -> FactoryStream:
        self._format.check_count(graph.output_count)
        self._check_device(pipeline, graph, placement)
        require_settings(self._name, pipeline)
        size = None
        if self._epoch_size is not None:
            size = epoch_size_of(
                self._epoch_size, pipeline.max_batch_size, 0, 1,
                drop_last=placement.drop_last, pad=False,
            )  # fmt: skip
            for external in graph.external_sources():
                bound(external, size)
        checkpoints = self._checkpoints and graph.supports_checkpoints
        checkpoint = checkpoint_in(cursor.bookmark, placement.rank) if checkpoints else None
        graph.set_checkpoint(checkpoints, checkpoint)
        files = fingerprint_of_files(graph.listed_files())
        match cursor.bookmark:
            # Another rank may have a list of its own.
            case {"rank": placement.rank, "files": earlier} if files not in (None, earlier):
                self._warn("files", DIFFERENT_FILES)
        fed = Fingerprints()
        graph.watch_inputs(fed.record)
        private.avoid_fork_after_cuda(pipeline)
        self._watch.build(self._name, pipeline, graph)
        if size is None:
            size = self._size_from_reader(pipeline, placement, context)
        elif placement.ranks > 1 and not self._takes_context:
            self._warn_of_sharding("takes no BuildContext")
        return FactoryStream(
            pipeline, placement, size, self._format, cursor,
            restored=checkpoint is not None, checkpoints=checkpoints, seeds=seeds,
            files=files, fed=fed, on_different_data=partial(self._warn, "state", DIFFERENT_DATA),
        )  # fmt: skip

    def _check_device(self, pipeline: Pipeline, graph: private.Graph, placement: Placement) -> None:
        device = placement.device
        if device.type == "cpu":
            if graph.uses_gpu:
                raise DeviceError(
                    f'The pipeline of loader "{self._name}" has GPU operators, but the manager is '
                    'on the CPU, as it is when torch finds no GPU or driver. Use device="cpu" '
                    "operators, or find what is missing with `dali-lifecycle doctor`."
                )
            graph.set_device(None)
        elif pipeline.device_id not in (None, device.index):
            raise DeviceError(
                f'The pipeline of loader "{self._name}" has device_id={pipeline.device_id}, but '
                f"the manager is on {device}. Take a BuildContext and pass on its device_id."
            )
        elif graph.uses_gpu:
            graph.set_device(device.index)

    def _size_from_reader(
        self, pipeline: Pipeline, placement: Placement, context: BuildContext
    ) -> EpochSize:
        reader = choose_reader(self._name, pipeline.reader_meta(), self._reader_name)
        if self._data_size not in (None, reader.size):
            raise PipelineError(
                f'The reader of loader "{self._name}" has {reader.size} samples, but had '
                f"{self._data_size} before. Restore the data, or add a new loader for it."
            )
        self._data_size = reader.size
        shard, shards = reader.shard, reader.shards
        if shards == context.num_shards == reader.size < placement.ranks and self._takes_context:
            # More ranks than samples: the first ranks have one each, and the others repeat them.
            spare = placement.rank >= shards and not placement.pad_shards
            dropped = placement.drop_last and pipeline.max_batch_size > 1
            samples = 0 if spare or dropped else 1
            padding = samples if placement.rank >= shards else 0
            return EpochSize(reader.size, pipeline.max_batch_size, samples, padding=padding)
        if shards == 1 < context.num_shards:
            self._warn_of_sharding("does not shard its reader")
        pad = placement.pad_shards and placement.ranks > 1
        return epoch_size_of(
            reader.size, pipeline.max_batch_size, shard, shards,
            drop_last=placement.drop_last, pad=pad,
        )  # fmt: skip

    def _warn_of_sharding(self, fault: str) -> None:
        self._warn(
            "sharding",
            f"{fault}, so every rank reads the same samples, and epochs are not exact. "
            "Take a BuildContext, and pass on its shard_id and num_shards.",
        )

    def _warn_of_hidden_state(self, graph: private.Graph, reseeded: list[Any]) -> None:
        externals = graph.external_sources()
        iterators = [
            external.source for external in externals if isinstance(external.source, Iterator)
        ]
        if any(new is old for new in iterators for old in self._iterators):
            self._warn(
                "state",
                "reads the same iterator in every build, so a rebuild loses what was prefetched "
                "and samples vanish at a switch. Make the iterator inside the factory.",
            )
        self._iterators = iterators
        if any(external.is_function and not external.takes_argument for external in externals):
            self._warn(
                "state",
                "has an external_source callback without arguments, whose state cannot be "
                "restored, so samples may repeat or vanish at a switch. Compute each sample from "
                "a SampleInfo argument.",
            )
        if graph.has_fixed_seeds(reseeded):
            self._warn(
                "seeds",
                "uses a seeded operator that was made outside the factory, so every epoch repeats "
                "its draws. Make the operator inside the factory.",
            )

    def _warn_of_another_release(self, graph: private.Graph, cursor: Cursor) -> None:
        """Only `shuffle_after_epoch` is known to differ between releases. Others get a log line."""
        if not (release := other_release_in(cursor.bookmark)) or "release" in self._warned:
            return
        replay = (
            f"resumes a state that was saved in mid-epoch under DALI {release}, and reads the "
            f"epoch again under {nvidia.dali.__version__}"
        )
        if graph.shuffles_after_epoch:
            self._warn(
                "release",
                f"{replay}. shuffle_after_epoch may give another order there, so samples may "
                "repeat or vanish in this epoch. Resume under the same DALI, "
                f"or start at an epoch's top with set_epoch({cursor.epoch}).",
            )
        else:
            self._warned.add("release")
            log.warning('Loader "%s" %s. That is exact if both draw alike.', self._name, replay)

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f'Loader "{self._name}" {message}', LifecycleWarning, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterators": []}
