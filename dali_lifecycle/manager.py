"""The manager: named loaders that take turns on one device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ._core.arguments import whole_number
from ._core.classes import Numbering, check_classes
from ._core.devices import DataGroup, parse_device
from ._core.report import Reports
from ._core.sizes import parse_size
from ._core.source import Placement, Source, SourceRecipe
from ._core.state import VERSION, check_version
from ._runtime.gate import one_at_a_time
from ._runtime.residency import Residency
from ._runtime.samples import BatchLayout
from ._runtime.transform import Transform
from .callbacks import Callback
from .errors import ConfigurationError, StateError, UnknownLoaderError
from .loader import Loader
from .memory.usage import explain_out_of_memory
from .pipelines.loader_epochs import FactorySource
from .video.source import VideoSource
from .whole import WholeLoader, has_whole_videos

if TYPE_CHECKING:
    from nvidia.dali import Pipeline


class PipelineManager:
    """Makes loaders of video sources and DALI pipelines, which take turns on one GPU.

    Several threads may call it and its loaders; their calls take turns.

    Args:
        device: What torch accepts. None is the current CUDA device, or the CPU without one.
        seed: Decides every shuffle and random draw.
        memory_budget: The most that the pipelines may hold together, as bytes or "2GiB".
            Without it, one loader is live at a time.
        callbacks: `Callback` instances.
        empty_torch_cache: Empty torch's cache too at each teardown and switch.
        data_group: The ranks that read different data: a process group, or a function that
            returns one once it exists. None is all ranks. Ranks at the same place in their
            groups get the same batches, as tensor and context parallelism need.

    Raises:
        ConfigurationError: An argument cannot work.
        DeviceError: There is no such GPU.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        *,
        seed: int = 0,
        memory_budget: int | str | None = None,
        callbacks: Iterable[Callback] = (),
        empty_torch_cache: bool = True,
        data_group: Any = None,
    ) -> None:
        hooks = list(callbacks) if isinstance(callbacks, Iterable) else None
        if hooks is None or not all(isinstance(hook, Callback) for hook in hooks):
            raise ConfigurationError(
                f"callbacks must be a list of dali_lifecycle.Callback instances, not {callbacks!r}."
            )
        self._residency = Residency(
            parse_device(device),
            whole_number("seed", seed),
            None if memory_budget is None else parse_size("memory_budget", memory_budget),
            hooks,
            empty_torch_cache,
            DataGroup(data_group),
        )
        self.residency = self._residency
        """Internal: what the drop-in iterators share with the loaders."""
        self._loaders: dict[str, Loader] = {}
        self._numberings: dict[str, Sequence[Numbering]] = {}

    @one_at_a_time
    def add(
        self,
        name: str,
        source: "SourceRecipe | Pipeline | Callable[..., Any]",
        *,
        outputs: Sequence[str] | None = None,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        ragged: Sequence[str] = (),
        reader_name: str | None = None,
        epoch_size: int | None = None,
        pad_shards: bool = True,
        seed: int | None = None,
    ) -> Loader:
        """Register a source. Nothing is built.

        A source with `whole_videos=True` must be added on every rank, and waits for the others.

        Args:
            name: The loader's name in this manager.
            source: A `VideoSource`, `ClipSource` or `DatasetSource`, a DALI pipeline without Python
                callbacks, or a factory: a callable that returns a new, unbuilt pipeline.
            outputs: Names for a pipeline's outputs, which make each batch a dict.
            drop_last: Leave out the short last batch.
            transform: Applied to each batch; with a second parameter, it gets a seeded generator.
            ragged: Outputs whose samples differ in shape, and arrive as lists of tensors.
            reader_name: The reader that defines an epoch, where there are several.
            epoch_size: This rank's samples in an epoch, where there is no reader. A video source's
                epochs then walk through its samples, and none repeats before all (of its bucket)
                have come, unless it has `weights`.
            pad_shards: Give all ranks equally many batches. False gives each sample exactly once.
            seed: This loader's seed, in place of the manager's. Two loaders with one seed make
                the same draws.

        Returns:
            The source's loader.

        Raises:
            ConfigurationError: The name is taken, an argument does not fit the source, or it and
                another source label a class differently because one of them lacks some.
            BudgetError: A video source cannot run within `memory_budget`.
        """
        residency = self._residency
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f'A loader\'s name is text such as "train", not {name!r}.')
        if name in self._loaders:
            raise ConfigurationError(
                f'There is already a loader named "{name}". Choose another name, get that one '
                f'with manager["{name}"], or remove() it first.'
            )
        seed = residency.seed if seed is None else whole_number("seed", seed)
        mapping = None if transform is None else Transform(name, transform)
        feed: Source
        collate = None
        if isinstance(source, SourceRecipe) and not isinstance(source, type):
            if outputs is not None or ragged or reader_name:
                raise ConfigurationError(
                    "outputs, ragged and reader_name describe a factory. A "
                    f"{type(source).__name__} needs none of them; rename its keys with transform=."
                )
            samples = None if epoch_size is None else whole_number("epoch_size", epoch_size, 1)
            feed = source.as_source(name, residency.budget, samples)
            collate = None if source.collate is None else Transform(name, source.collate, "collate")
            collated = source.collate not in (None, torch.utils.data.default_collate)
            is_table = isinstance(source, VideoSource)
            layout = BatchLayout(lists_are_columns=is_table, collated=collated)
        else:
            feed = FactorySource(name, source, outputs, ragged, reader_name, epoch_size)
            layout = BatchLayout(ragged=feed.ragged)
        numberings = getattr(feed, "numberings", ())
        check_classes(name, numberings, self._numberings)
        # Device and rank are filled in at the first use: trainers choose them late.
        placement = Placement(
            name, torch.device("cpu"), 0, 1, seed, drop_last, pad_shards, residency.budget
        )
        kind = WholeLoader if has_whole_videos(feed) else Loader
        loader = kind(residency, feed, placement, collate, mapping, layout)
        self._loaders[name], self._numberings[name] = loader, numberings
        return loader

    def remove(self, name: str) -> None:
        """Tear a loader down and forget it. Its name is free again, and the loader unusable.

        Args:
            name: The loader's name.

        Raises:
            UnknownLoaderError: No loader has this name.
        """
        loader = self[name]

        def forget() -> None:
            if self._loaders.get(name) is loader:
                try:
                    self._residency.ensure_torn_down([name])
                finally:
                    del self._loaders[name], self._numberings[name]
                    loader.removed = True

        if self._residency.gate.closed:
            forget()
        else:
            self._residency.gate.run_when_safe(forget)

    def __getitem__(self, name: str) -> Loader:
        """The loader of that name."""
        if not isinstance(name, str) or name not in self._loaders:
            raise UnknownLoaderError(
                f"There is no loader named {name!r}; the manager has {list(self._loaders)}. "
                "Register it with add() first."
            )
        return self._loaders[name]

    def __contains__(self, name: object) -> bool:
        """Whether a loader has that name."""
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        """The loaders' names."""
        return iter(list(self._loaders))

    @property
    def device(self) -> torch.device | None:
        """The device that was asked for. None means the current one at a loader's first use."""
        return self._residency.device

    @property
    def memory_budget(self) -> int | None:
        """The budget in bytes, or None."""
        return self._residency.budget

    @property
    def data_group(self) -> Any:
        """The `data_group` as it was given. It may be set, and applies from the next batch."""
        return self._residency.data_group.given

    @data_group.setter
    def data_group(self, group: Any) -> None:
        self._residency.data_group = DataGroup(group)

    @property
    def data_rank(self) -> tuple[int, int]:
        """Internal: this process's rank in the data group, and the size of that group."""
        return self._residency.data_group.place() or (0, 1)

    @property
    def live(self) -> list[str]:
        """Names of the loaders that hold a pipeline now, the least recently used first."""
        return self._residency.live

    @property
    def reports(self) -> Reports:
        """A report for each of the last 1000 teardowns, oldest first."""
        return self._residency.reports

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks, as a list that may be changed."""
        return self._residency.callbacks

    @contextmanager
    def session(self, name: str) -> Iterator[Loader]:
        """Use a loader in a `with` block, and tear it down however the block ends.

        Args:
            name: The loader's name.

        Returns:
            A context manager that gives the loader.

        Raises:
            UnknownLoaderError: No loader has this name.
        """
        loader = self._residency.gate.run(lambda: self[name])
        try:
            yield loader
        except BaseException as error:
            explain_out_of_memory(error)
            raise
        finally:
            loader.teardown()

    def build(self, name: str) -> None:
        """Make a loader live now: see `Loader.build`.

        Args:
            name: The loader's name.
        """
        self[name].build()

    def run(self, name: str) -> Any:
        """Deliver one batch: see `Loader.run`.

        Args:
            name: The loader's name.

        Returns:
            The loader's next batch.

        Raises:
            StopIteration: Once at an epoch's end.
        """
        return self[name].run()

    def peek_sample(self, name: str) -> Any:
        """Look at a loader's next batch without consuming it: see `Loader.peek_sample`.

        Args:
            name: The loader's name.

        Returns:
            The first sample of that batch.
        """
        return self[name].peek_sample()

    def reset(self, name: str) -> None:
        """Take a loader back to its epoch's first batch: see `Loader.reset`.

        Args:
            name: The loader's name.
        """
        self[name].reset()

    def teardown(self, name: str | None = None) -> None:
        """Give memory back. The loaders keep their places, and go live again when needed.

        In a signal handler, this is done when the call that the signal interrupted ends.

        Args:
            name: The loader's name. None is all loaders, and the iterators that share the manager.

        Raises:
            UnknownLoaderError: No loader has this name.
        """
        if name is None:
            self._residency.request_teardown()
        else:
            self[name].teardown()

    def state_dict(self) -> dict[str, Any]:
        """Save every loader's position.

        Returns:
            Small plain data, which JSON and `torch.load(weights_only=True)` accept.
        """
        loaders = {name: loader.state_dict() for name, loader in list(self._loaders.items())}
        return {"version": VERSION, "loaders": loaders}

    @one_at_a_time
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore every loader that the state names.

        Args:
            state: What a manager's `state_dict` returned.

        Raises:
            StateError: A loader is missing, or its state does not fit. Then none is changed.
        """
        check_version("the manager", state)
        saved = state.get("loaders")
        if not isinstance(saved, Mapping):
            raise StateError(
                "This is not a manager's state. A loader's goes to loader.load_state_dict()."
            )
        if unknown := [name for name in saved if name not in self._loaders]:
            raise StateError(
                f"The state has loaders {unknown}, but the manager has {list(self._loaders)}. "
                "Add every loader before loading."
            )
        for name, entry in saved.items():
            self[name].check_state(entry)
        for name, entry in saved.items():
            self[name].load_state_dict(entry)

    def close(self) -> None:
        """Tear everything down for good. Repeatable.

        In a signal handler or a hook, this is done when the call that is under way ends.
        """
        self._residency.close()

    @one_at_a_time
    def __enter__(self) -> "PipelineManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = "closed" if self._residency.gate.closed else f"live: {self.live}"
        return f"<PipelineManager of {list(self._loaders)}, {status}>"
